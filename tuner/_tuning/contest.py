"""One problem on one card, from pruning to the verdict. It touches no database."""

import contextlib
import random
from collections.abc import Callable

from tuner._build.builder import compile_threads
from tuner._errors import NoKernelError
from tuner._measure.bench import Bench
from tuner._results import Pick
from tuner._store.writer import Run
from tuner._tuning.briefing import Briefing
from tuner._tuning.finals import Finals, contending_picks
from tuner._tuning.journal import Journal
from tuner._tuning.options import Recipe, time_limit_s
from tuner._tuning.pipeline import nothing_survived
from tuner._tuning.progress import Listener
from tuner._tuning.search import Search


class Contest:
    """Making one starts compiling, and needs no GPU."""

    def __init__(self, briefing: Briefing, recipe: Recipe) -> None:
        self._briefing, self._recipe = briefing, recipe
        with contextlib.ExitStack() as stack:
            self._search = Search(briefing, recipe, stack.enter_context(compile_threads()))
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
        briefing, options, search = self._briefing, self._recipe.options, self._search
        problem = briefing.problem
        with self._compiling:
            setup = bench.prepare(problem, options.protocol, options.time_limit_s or time_limit_s(search.estimate_us))
            picks = contending_picks(bench, setup.picks)
            conditions = setup.toolchain, options.protocol, setup.operand_sets
            journal.begin(Run(briefing.gpu, problem, self._recipe.scope, options.seed, *conditions, search.pruned))
            search.run(bench, journal, listener, budget_s or options.search_s)

        challengers = search.fastest(options.places.heats)
        if not challengers and not briefing.previous:
            raise nothing_survived(problem, search.trials)
        before_races()
        finals = Finals(bench, journal, problem, options, random.Random(options.seed), listener)
        kernels, picks = finals.heats(challengers, picks)
        standings, baseline = finals.final([*kernels, *filter(None, [briefing.previous])], picks, briefing.defender)
        if not any(standing.in_scope for standing in standings):
            raise NoKernelError(
                f"Every finalist for {problem} failed under sustained load. Run again to try the next best."
            )
        journal.finish(standings, baseline)
        return picks
