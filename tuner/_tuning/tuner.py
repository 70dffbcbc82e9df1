"""Answers a problem from the database, or searches and stores the answer."""

import contextlib
import importlib
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.chains import Chain
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.ranges import Range, RangeResult, Task, largest
from tuner._core.results import Pick, Result, backend_for
from tuner._core.support import require_supported
from tuner._gpu import device
from tuner._kernels.compiler import nvrtc
from tuner._measure.arena import require_room
from tuner._measure.bench import Bench
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._store import connection
from tuner._store.ranges import RangeReader
from tuner._store.reader import Reader
from tuner._tuning.chains import Mending, mend
from tuner._tuning.contest import Contest, make_run
from tuner._tuning.dry_run import dry_run
from tuner._tuning.finals import Finals
from tuner._tuning.journal import StoredJournal, StoredRangeJournal
from tuner._tuning.options import Options, Recipe
from tuner._tuning.pipeline import CONDEMNING_ERRORS
from tuner._tuning.prior import PriorResults, read_prior_results
from tuner._tuning.progress import Listener, Progress
from tuner._tuning.ranges.prior import read_range_prior
from tuner._tuning.ranges.sweep import sweep_range
from tuner._tuning.search import prepare


class Outcome(NamedTuple):
    result: Result
    searched: bool


def require_feasible(task: Task, gpu: Gpu) -> None:
    problem = largest(task)
    require_supported(problem, gpu)
    require_room(problem, gpu.memory_bytes, f"all that {gpu.name} has")


def _may_be_stored(store: Reader, task: Task) -> bool:
    """The GPU is not known yet, so a result on any counts."""
    if isinstance(task, Range):
        return any(x.span and task.at(x.problem.m) == x.problem for x in store.listings([task.largest]))
    return any(not x.span and x.problem == task for x in store.listings([task]))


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
        if self._recipe.own:
            self._find_a_rival(problem)
        return Outcome(self.search(problem)[0], searched=True)

    def _find_a_rival(self, problem: Problem) -> None:
        """A user's kernel races the stored winner, so there must be one. One that cannot compile is refused first."""
        dry_run(problem, self.gpu, self._recipe.with_trials(CONDEMNING_ERRORS), self._listener)
        plain = Recipe(Options(protocol=self._recipe.options.protocol))
        Tuner(self.gpu, self._bench, self._database, plain, self._listener).tune(problem)

    def search(
        self, problem: Problem, budget_s: float | None = None, upcoming: Problem | None = None
    ) -> tuple[Result, float]:
        """Also returns the seconds spent screening. The cores are idle in the races, so they start on `upcoming`."""
        with connection.writing(self._database) as db:
            self._listener(Progress(problem, "pruning"))
            self._bench.start()
            readied = self._readied.pop(problem, None)
            contest = readied.result() if readied else Contest(self._prior_results(db, problem), self._recipe)
            journal = StoredJournal(db)
            self._finalist_picks[problem] = contest.run(
                self._bench, journal, self._listener, budget_s, lambda: self._ready(db, upcoming)
            )
        assert journal.result
        return journal.result, journal.search_s

    def tune_range(self, tuned: Range, *, retune: bool = False) -> tuple[RangeResult, bool]:
        """Also returns whether it searched."""
        require_feasible(tuned, self.gpu)
        if not retune:
            with connection.reading(self._database, missing_ok=True) as db:
                if stored := RangeReader(db).range_answer(self.gpu, tuned, self._recipe.scope):
                    return stored, False
        return self.sweep(tuned), True

    def sweep(self, tuned: Range, budget_s: float | None = None) -> RangeResult:
        with connection.writing(self._database) as db:
            self._listener(Progress(tuned, "pruning"))
            self._bench.start()
            prior, journal = (
                read_range_prior(db, self.gpu, tuned, self._recipe, nvrtc.version()),
                StoredRangeJournal(db),
            )
            sweep_range(prior, self._recipe, self._bench, journal, self._listener, budget_s)
        assert journal.range_result
        return journal.range_result

    def check_order(self, chain: Chain, results: Sequence[Result]) -> Mending:
        """Times these results' kernels in the chain's order. It stores nothing."""
        with connection.reading(self._database) as db:
            winners = {result.problem: Reader(db).kernel(result.best.digest) for result in results}
        return mend(chain, winners, self._recipe, self.gpu, self._bench)

    def retime(self, result: Result, successor: Kernel | None = None) -> Result | None:
        """Races a stored kernel against cuBLASLt afresh. None means that it failed, and is no longer an answer.

        A `successor` races in its place and replaces it, unless it fails or would hand the problem to cuBLASLt.
        """
        problem, options = result.problem, self._recipe.options
        with connection.writing(self._database) as db:
            kernel, journal = successor or Reader(db).kernel(result.best.digest), StoredJournal(db)
            setup = prepare(self._bench, problem, options, result.best.timing.time_us)
            journal.begin(make_run(self.gpu, problem, self._recipe, setup, {}, result.search.run_id))
            finals = Finals(self._bench, journal, problem, options, random.Random(options.seed), self._listener)
            if problem not in self._finalist_picks:
                self._finalist_picks[problem] = finals.best_picks(setup.picks, places=1)
            if confirmation := finals.confirm(kernel, self._finalist_picks[problem]):
                _, standing, baseline = confirmation
                if successor is None or backend_for(problem, standing.timing, standing.margin, baseline) == "kernel":
                    journal.finish([standing], baseline)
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
    device_index: int, database: Path, recipe: Recipe, listener: Listener, first: Task | None = None
) -> Iterator[Tuner]:
    """If the `first` problem is sure to need a search, the worker and the search load while the driver does."""
    with contextlib.closing(RemoteBench(lambda: gpu_worker(device_index))) as bench:
        with connection.reading(database, missing_ok=True) as db:
            will_search = first and not _may_be_stored(Reader(db), first)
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
