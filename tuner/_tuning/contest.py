"""One problem on one card, from pruning to the verdict. It touches no database."""

import contextlib
import random
from collections.abc import Callable, Mapping

from tuner._core.errors import NoKernelError
from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Pick
from tuner._kernels.builder import compile_threads
from tuner._measure.bench import Bench, Setup
from tuner._store.writer import Run
from tuner._tuning.finals import Finals
from tuner._tuning.journal import Journal
from tuner._tuning.options import Options, Recipe, time_limit_s
from tuner._tuning.pipeline import nothing_survived
from tuner._tuning.prior import PriorResults
from tuner._tuning.progress import Listener
from tuner._tuning.search import Search


def prepare(bench: Bench, problem: Problem, options: Options, call_us: float) -> Setup:
    return bench.prepare(problem, options.protocol, options.time_limit_s or time_limit_s(call_us))


def make_run(
    gpu: Gpu, problem: Problem, recipe: Recipe, setup: Setup, pruned: Mapping[str, int], search_id: int | None = None
) -> Run:
    conditions = setup.toolchain, recipe.options.protocol, setup.operand_sets
    return Run(gpu, problem, recipe.scope, recipe.options.seed, *conditions, pruned, search_id)


class Contest:
    """Making one starts compiling, and needs no GPU."""

    def __init__(self, prior: PriorResults, recipe: Recipe) -> None:
        self._prior, self._recipe = prior, recipe
        with contextlib.ExitStack() as stack:
            self._search = Search(prior, recipe, stack.enter_context(compile_threads()))
            self._compiling = stack.pop_all()

    def close(self) -> None:
        self._compiling.close()

    def run(
        self,
        bench: Bench,
        journal: Journal,
        listener: Listener,
        budget_s: float | None = None,
        before_races: Callable[[], None] = lambda: None,
    ) -> list[Pick]:
        """`budget_s` replaces the recipe's. Returns the picks of cuBLASLt's that reached the final."""
        prior, options, search = self._prior, self._recipe.options, self._search
        problem = prior.problem
        finals = Finals(bench, journal, problem, options, random.Random(options.seed), listener)
        with self._compiling:
            setup = prepare(bench, problem, options, search.estimate_us)
            journal.begin(make_run(prior.gpu, problem, self._recipe, setup, search.pruned))
            picks = finals.best_picks(setup.picks)  # the GPU would be idle, for the first candidates are compiling
            search.run(bench, journal, listener, budget_s or options.search_s)

        challengers = search.fastest(options.places.heats)
        if not challengers and not prior.previous:
            raise nothing_survived(problem, search.trials)
        before_races()
        kernels = finals.best_kernels(challengers)
        standings, baseline = finals.final([*kernels, *filter(None, [prior.previous])], picks, prior.incumbent)
        if not any(standing.in_scope for standing in standings):
            raise NoKernelError(
                f"Every finalist for {problem} failed under sustained load. Run again to try the next best."
            )
        journal.finish(standings, baseline)
        return picks
