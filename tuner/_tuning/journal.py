"""Where a run writes what it finds."""

import typing
from collections.abc import Sequence

from tuner._core.results import Baseline, Result, Trial
from tuner._store.writer import Run, Standing, Writer


class Journal(typing.Protocol):
    """Records one run. Once a call has returned, the death of the caller does not undo it."""

    def begin(self, run: Run) -> None: ...

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None: ...

    def disqualify(self, digest: str, trial: Trial) -> None: ...

    def finish(self, standings: Sequence[Standing], baseline: Baseline | None) -> None: ...


class StoredJournal:
    def __init__(self, store: Writer) -> None:
        self._store = store
        self.search_s = 0.0
        self.result: Result | None = None

    def begin(self, run: Run) -> None:
        self._recorder = self._store.begin(run)

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None:
        self._recorder.add_trials(trials, search_s)
        self.search_s = search_s

    def disqualify(self, digest: str, trial: Trial) -> None:
        self._recorder.disqualify(digest, trial)

    def finish(self, standings: Sequence[Standing], baseline: Baseline | None) -> None:
        self.result = self._recorder.finish(standings, baseline)
