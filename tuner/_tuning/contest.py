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
from tuner._tuning.finals import Finals, final_protocol
from tuner._tuning.journal import Journal
from tuner._tuning.options import Recipe
from tuner._tuning.pipeline import nothing_survived
from tuner._tuning.prior import PriorResults
from tuner._tuning.progress import Listener
from tuner._tuning.search import Search, prepare


def make_run(
    gpu: Gpu, problem: Problem, recipe: Recipe, setup: Setup, pruned: Mapping[str, int], search_id: int | None = None
) -> Run:
    """A run has the protocol of the race whose times it stores: a search its final's, and a timing the full one."""
    protocol = recipe.options.protocol.suited_to(problem)
    conditions = setup.toolchain, protocol if search_id else final_protocol(protocol), setup.operand_sets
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
        """`budget_s` replaces the recipe's. Returns the best of cuBLASLt's picks, if it has one."""
        prior, options, search = self._prior, self._recipe.options, self._search
        problem = prior.problem
        finals = Finals(bench, journal, problem, options, random.Random(options.seed), listener)
        with self._compiling:
            setup = prepare(bench, problem, options, search.estimate_us)
            journal.begin(make_run(prior.gpu, problem, self._recipe, setup, search.pruned))
            picks = finals.best_picks(setup.picks)  # the GPU would be idle, for the first candidates are compiling
            search.run(bench, journal, listener, budget_s or options.search_s)

        challengers = search.leaders(options.places.heats, bench, journal)
        if not challengers and not prior.previous:
            raise nothing_survived(problem, search.trials, self._recipe)
        before_races()
        kernels = finals.best_kernels(challengers)
        standings, baseline = finals.final([*kernels, *filter(None, [prior.previous])], picks, prior.incumbent)
        picks = [baseline.pick] if baseline else []
        while winner := next((standing for standing in standings if standing.in_scope), None):
            if confirmation := finals.confirm(winner.kernel, picks):
                journal.finish(standings, baseline, confirmation)
                return picks
            standings.remove(winner)
        raise NoKernelError(
            f"Every finalist for {problem} failed under sustained load. Run again to try the next best."
        )
