"""Answers a problem from the database, or searches and stores the answer."""

import contextlib
import importlib
import random
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Pick, Result
from tuner._core.support import require_supported
from tuner._gpu import device
from tuner._kernels.compiler import nvrtc
from tuner._measure.arena import require_room
from tuner._measure.bench import Bench
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._store.writer import Writer
from tuner._tuning.contest import Contest, make_run, prepare
from tuner._tuning.finals import Finals
from tuner._tuning.journal import StoredJournal
from tuner._tuning.options import Recipe
from tuner._tuning.prior import PriorResults, read_prior_results
from tuner._tuning.progress import Listener, Progress


class Outcome(NamedTuple):
    result: Result
    searched: bool


def require_feasible(problem: Problem, gpu: Gpu) -> None:
    require_supported(problem, gpu)
    require_room(problem, gpu.memory_bytes, f"all that {gpu.name} has")


def _discard(readied: Future[Contest]) -> None:
    if not readied.exception():
        readied.result().close()


class Tuner:
    """The database is opened for writing, and the bench started, only when there is something to measure."""

    def __init__(self, gpu: Gpu, bench: Bench, database: Path, recipe: Recipe, listener: Listener) -> None:
        self.gpu = gpu
        self._bench, self._database, self._recipe, self._listener = bench, database, recipe, listener
        self._finalist_picks: dict[Problem, list[Pick]] = {}
        self._readied: dict[Problem, Future[Contest]] = {}

    def close(self) -> None:
        while self._readied:
            self._readied.popitem()[1].add_done_callback(_discard)

    def tune(self, problem: Problem, *, retune: bool = False) -> Outcome:
        require_feasible(problem, self.gpu)
        if not retune:
            with connection.reading(self._database, missing_ok=True) as db:
                if stored := Reader(db).answer(self.gpu, problem, self._recipe.scope):
                    return Outcome(stored, searched=False)
        return Outcome(self.search(problem)[0], searched=True)

    def search(
        self, problem: Problem, budget_s: float | None = None, upcoming: Problem | None = None
    ) -> tuple[Result, float]:
        """Also returns the seconds spent screening. The cores are idle in the races, so they start on `upcoming`."""
        with connection.writing(self._database) as db:
            self._listener(Progress(problem, "pruning"))
            self._bench.start()
            readied = self._readied.pop(problem, None)
            contest = readied.result() if readied else Contest(self._prior_results(db, problem), self._recipe)
            journal = StoredJournal(Writer(db))
            self._finalist_picks[problem] = contest.run(
                self._bench, journal, self._listener, budget_s, lambda: self._ready(db, upcoming)
            )
        assert journal.result
        return journal.result, journal.search_s

    def retime(self, result: Result) -> Result | None:
        """Races a stored kernel against cuBLASLt afresh. None means that it failed, and is no longer an answer."""
        problem, options = result.problem, self._recipe.options
        with connection.writing(self._database) as db:
            store = Writer(db)
            kernel, journal = store.kernel(result.best.digest), StoredJournal(store)
            setup = prepare(self._bench, problem, options, result.best.timing.time_us)
            journal.begin(make_run(self.gpu, problem, self._recipe, setup, {}, result.search.run_id))
            finals = Finals(self._bench, journal, problem, options, random.Random(options.seed), self._listener)
            if problem not in self._finalist_picks:
                self._finalist_picks[problem] = finals.best_picks(setup.picks)
            standings, baseline = finals.final([kernel], self._finalist_picks[problem])
            if standings:
                journal.finish(standings, baseline)
            return journal.result

    def _prior_results(self, db: Database, problem: Problem) -> PriorResults:
        return read_prior_results(db, self.gpu, problem, self._recipe, nvrtc.version())

    def _ready(self, db: Database, problem: Problem | None) -> None:
        if problem:
            thread = ThreadPoolExecutor(1, "pruning")
            self._readied[problem] = thread.submit(Contest, self._prior_results(db, problem), self._recipe)
            thread.shutdown(wait=False)


@contextlib.contextmanager
def open_tuner(
    device_index: int, database: Path, recipe: Recipe, listener: Listener, first: Problem | None = None
) -> Iterator[Tuner]:
    """If the `first` problem is sure to need a search, the worker and the search load while the driver does."""
    with contextlib.closing(RemoteBench(lambda: gpu_worker(device_index))) as bench:
        with connection.reading(database, missing_ok=True) as db:
            will_search = first and not Reader(db).is_tuned_anywhere(first)
        if will_search:
            bench.start()
        with ThreadPoolExecutor(1, "driver") as thread:
            # After the database, whose faults are the user's to hear of first.
            described = thread.submit(device.describe, device_index)
            if will_search:
                importlib.import_module("tuner._tuning.sampler")
                nvrtc.version()
        gpu = described.result()
        device.require_usable(gpu)
        with contextlib.closing(Tuner(gpu, bench, database, recipe, listener)) as tuner:
            yield tuner
