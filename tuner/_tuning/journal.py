"""Where a run writes what it finds."""

import typing
from collections.abc import Sequence
from dataclasses import replace

from sqlite_utils import Database

from tuner._core.kernel import Kernel
from tuner._core.ranges import Choice, RangeResult
from tuner._core.results import Baseline, Result, Trial
from tuner._store.ranges import RangeReader
from tuner._store.writer import Confirmation, Run, Standing, Writer


class Journal(typing.Protocol):
    """Records one run. Once a call has returned, the death of the caller does not undo it."""

    def begin(self, run: Run) -> None: ...

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None: ...

    def disqualify(self, digest: str, trial: Trial) -> None: ...

    def finish(
        self, standings: Sequence[Standing], baseline: Baseline | None, confirmation: Confirmation | None = None
    ) -> None: ...


class RangeJournal(Journal, typing.Protocol):
    """Records a range. Between its beginning and its end, each run is one of its races."""

    def begin_range(self, run: Run, resumed_uid: str | None) -> None: ...

    def finish_range(self, choices: Sequence[Choice], kernels: Sequence[Kernel]) -> None: ...


class StoredJournal:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.search_s = 0.0
        self.result: Result | None = None

    def begin(self, run: Run) -> None:
        self._recorder = Writer(self._db).begin(run)

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None:
        self._recorder.add_trials(trials, search_s)
        self.search_s = search_s

    def disqualify(self, digest: str, trial: Trial) -> None:
        self._recorder.disqualify(digest, trial)

    def finish(
        self, standings: Sequence[Standing], baseline: Baseline | None, confirmation: Confirmation | None = None
    ) -> None:
        self.result = self._recorder.finish(standings, baseline, confirmation)


class StoredRangeJournal(StoredJournal):
    def __init__(self, db: Database) -> None:
        super().__init__(db)
        self.range_result: RangeResult | None = None

    def begin_range(self, run: Run, resumed_uid: str | None) -> None:
        self._whole = Writer(self._db).begin(run, resumed_uid)

    def begin(self, run: Run) -> None:
        super().begin(replace(run, search_id=self._whole.id))

    def finish(
        self, standings: Sequence[Standing], baseline: Baseline | None, confirmation: Confirmation | None = None
    ) -> None:
        self._recorder.finish_sample(standings, baseline)

    def finish_range(self, choices: Sequence[Choice], kernels: Sequence[Kernel]) -> None:
        self._whole.finish_range(choices, kernels)
        self.range_result = RangeReader(self._db).range_result(self._whole.id)
