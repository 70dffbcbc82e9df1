"""Answers a problem from the database, or searches and stores the answer."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tuner._build.builder import compile_threads
from tuner._errors import NoKernelError
from tuner._gpu import device
from tuner._hardware import Gpu
from tuner._kernel import Kernel
from tuner._measure.arena import require_room
from tuner._measure.bench import Bench, Setup
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._problem import Problem, require_supported
from tuner._results import Pick, Result
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._store.writer import Recorder, Run, Writer
from tuner._tuning.finals import HEAT_KERNELS, Finals, contending_picks
from tuner._tuning.options import Recipe, time_limit_s
from tuner._tuning.pipeline import nothing_survived
from tuner._tuning.progress import Listener, Progress
from tuner._tuning.search import Search


class Outcome(NamedTuple):
    result: Result
    searched: bool


class Tuner:
    """The database is opened for writing, and the bench started, only when there is something to measure."""

    def __init__(self, gpu: Gpu, bench: Bench, database: Path, recipe: Recipe, listener: Listener) -> None:
        self.gpu = gpu
        self._bench, self._database, self._recipe, self._listener = bench, database, recipe, listener
        self._options = recipe.options
        self._rng = random.Random(recipe.options.seed)
        self._finalist_picks: dict[Problem, list[Pick]] = {}

    def require_feasible(self, problem: Problem) -> None:
        require_supported(problem)
        require_room(problem, self.gpu.memory_bytes, f"all that {self.gpu.name} has")

    def tune(self, problem: Problem, *, retune: bool = False) -> Outcome:
        self.require_feasible(problem)
        if not retune:
            with connection.reading(self._database, missing_ok=True) as db:
                if stored := Reader(db).answer(self.gpu, problem, self._recipe.scope):
                    return Outcome(stored, searched=False)
        with connection.writing(self._database) as db:
            return Outcome(self._search(problem, Writer(db)), searched=True)

    def retime(self, result: Result) -> Result | None:
        """Races a stored kernel against cuBLASLt afresh. None means that it failed, and is no longer an answer."""
        problem = result.problem
        with connection.writing(self._database) as db:
            store = Writer(db)
            kernel = store.kernel(result.best.digest)
            setup = self._prepare(problem, result.best.timing.time_us)
            recorder = store.begin(self._run(problem, setup, {}, result.search.run_id))
            finals = self._finals(problem, recorder)
            if problem not in self._finalist_picks:
                _, self._finalist_picks[problem] = finals.heats([], contending_picks(self._bench, setup.picks))
            standings, baseline = finals.final([kernel], self._finalist_picks[problem])
            return recorder.finish(standings, baseline) if standings else None

    def _search(self, problem: Problem, store: Writer) -> Result:
        self._listener(Progress(problem, "pruning"))
        self._bench.start()
        with compile_threads() as pool:
            search = Search(problem, self._recipe, self._recipe.builder(self.gpu), store, pool)
            setup = self._prepare(problem, search.estimate_us)
            picks = contending_picks(self._bench, setup.picks)
            recorder = store.begin(self._run(problem, setup, search.pruned))
            search.run(self._bench, recorder, self._listener)

        previous, defender = self._incumbents(problem, store)
        challengers = search.fastest(HEAT_KERNELS)
        if not challengers and not previous:
            raise nothing_survived(problem, search.trials)
        finals = self._finals(problem, recorder)
        kernels, picks = finals.heats(challengers, picks)
        self._finalist_picks[problem] = picks
        standings, baseline = finals.final([*kernels, *filter(None, [previous])], picks, defender)
        if not any(standing.in_scope for standing in standings):
            raise NoKernelError(
                f"Every finalist for {problem} failed under sustained load. Run again to try the next best."
            )
        return recorder.finish(standings, baseline)

    def _incumbents(self, problem: Problem, store: Reader) -> tuple[Kernel | None, Kernel | None]:
        """This scope's last answer, and the overall winner. A plain search has every kernel in scope."""
        winner = store.winner(self.gpu, problem)
        answer = store.answer(self.gpu, problem, self._recipe.scope) if self._recipe.scope else winner
        previous, defender = (store.kernel(found.best.digest) if found else None for found in (answer, winner))
        return previous, defender

    def _prepare(self, problem: Problem, call_us: float) -> Setup:
        return self._bench.prepare(problem, self._options.protocol, self._options.time_limit_s or time_limit_s(call_us))

    def _run(self, problem: Problem, setup: Setup, pruned: Mapping[str, int], search_id: int | None = None) -> Run:
        options = self._options
        conditions = setup.toolchain, options.protocol, setup.operand_sets
        return Run(self.gpu, problem, self._recipe.scope, options.seed, *conditions, pruned, search_id)

    def _finals(self, problem: Problem, recorder: Recorder) -> Finals:
        return Finals(self._bench, recorder, problem, self._options.protocol, self._rng, self._listener)


@contextlib.contextmanager
def open_tuner(
    device_index: int, database: Path, recipe: Recipe, listener: Listener, first: Problem | None = None
) -> Iterator[Tuner]:
    """If the `first` problem is sure to need a search, the worker loads the driver while this process does."""
    with contextlib.closing(RemoteBench(lambda: gpu_worker(device_index))) as bench:
        with connection.reading(database, missing_ok=True) as db:
            if first and not Reader(db).is_tuned_anywhere(first):
                bench.start()
        gpu = device.describe(device_index)  # after the database, whose faults are the user's to hear of first
        device.require_usable(gpu)
        yield Tuner(gpu, bench, database, recipe, listener)
