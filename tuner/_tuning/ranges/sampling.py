"""Races a range's kernels beside cuBLASLt, one M at a time, and records each race."""

import itertools
import math
import random
from collections.abc import Callable, Iterator

from tuner._core.errors import NoKernelError
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.ranges import Sample
from tuner._core.results import Protocol
from tuner._kernels.families.cost import roofline_us
from tuner._measure.bench import Bench, Entrant, Fault, Setup
from tuner._measure.race import race
from tuner._measure.stopping import order_is_known
from tuner._store.ranges import range_scope
from tuner._store.writer import Run
from tuner._tuning.finals import contending_picks, judge
from tuner._tuning.journal import RangeJournal
from tuner._tuning.options import Recipe
from tuner._tuning.ranges.landscape import Landscape
from tuner._tuning.ranges.pool import Pool
from tuner._tuning.ranges.prior import RangePrior
from tuner._tuning.ranges.probing import leaders
from tuner._tuning.ranges.steps import Steps
from tuner._tuning.search import failed_trial, prepare

# A kernel is raced if it screens this close to the best, or within the second if it leads at a neighbouring M.
_CLOSE = 1.02
_WORTH_KEEPING = 1.08
# A generous guess of the best kernel's time, in rooflines, from which the time limit follows.
_ROOFLINES = 4


class Sampling:
    def __init__(
        self,
        prior: RangePrior,
        recipe: Recipe,
        pool: Pool,
        bench: Bench,
        journal: RangeJournal,
        tick: Callable[[], None],
    ) -> None:
        self._prior, self._recipe, self._pool = prior, recipe, pool
        self._bench, self._journal, self._tick = bench, journal, tick
        self._steps, self._rng = Steps(prior.range, prior.gpu), random.Random(recipe.options.seed)
        self._samples = list(prior.progress.samples) if prior.progress else []
        self.has_begun = False

    @property
    def landscape(self) -> Landscape:
        """Leaves out the samples of kernels that have failed, or that would differ today."""
        return Landscape((sample for sample in self._samples if sample.digest in self._pool.kernels), self._steps)

    def prepare(self, problem: Problem) -> Setup:
        """The first of these also begins the range's own run, since it gives the versions that a run records."""
        prior = self._prior
        setup = prepare(self._bench, problem, self._recipe.options, _ROOFLINES * roofline_us(problem, prior.gpu))
        if not self.has_begun:
            whole = self._run(prior.range.largest, setup, prior.range.first_m)
            self._journal.begin_range(whole, prior.progress.uid if prior.progress else None)
            self.has_begun = True
        return setup

    def begin(self, problem: Problem) -> Setup:
        setup = self.prepare(problem)
        self._journal.begin(self._run(problem, setup))
        return setup

    def race(self, problem: Problem, setup: Setup, wanted: str | None = None) -> None:
        """Ends the run that `begin` started. Frameworks run the library's first pick, so that races too."""
        contenders = contending_picks(self._bench, setup.picks)
        picks = [pick for pick in contenders if pick == contenders[0] or pick.rank == 0]
        while kernels := self._entrants(problem, wanted):
            field: list[Entrant] = [*kernels, *picks]
            protocol = self._protocol(problem)
            placings = race(
                self._bench, field, protocol, self._rng, self.on_fault, lambda _: self._tick(), order_is_known
            )
            standings, baseline = judge(placings)
            if standings:
                self._journal.finish(standings, baseline)
                theirs_us = baseline.timing.time_us if baseline else None
                is_optional = (
                    bool(baseline and baseline.pick.serves_any_m(problem)) and not self._recipe.options.invariant
                )
                for kernel, timing, *_, margin in standings:
                    figures = timing.time_us, theirs_us, margin
                    self._samples.append(Sample(problem.m, kernel.variant, kernel.digest, *figures, is_optional))
                return
        raise NoKernelError(f"Every kernel that was found failed at {problem}. Run again to look for others.")

    def _protocol(self, problem: Problem) -> Protocol:
        return self._recipe.options.protocol.suited_to(problem).shortened(1 / 3, rounds=5)

    def _run(self, problem: Problem, setup: Setup, first_m: int | None = None) -> Run:
        scope, seed = range_scope(self._recipe.scope), self._recipe.options.seed
        conditions = setup.toolchain, self._protocol(problem), setup.operand_sets
        return Run(self._prior.gpu, problem, scope, seed, *conditions, {}, first_m=first_m)

    def _entrants(self, problem: Problem, wanted: str | None) -> list[Kernel]:
        """Returns the wanted kernel, and at a new M also the pool's best and the neighbours' leaders."""
        able, landscape = self._pool.able(problem), self.landscape
        if wanted in able and problem.m in landscape.samples:
            return [able[wanted]]
        neighbours = list(self._flat_leaders(landscape, problem.m))
        times: dict[str, float] = {}
        while not times and (shortlist := self._pool.shortlist(problem)):
            for digest in dict.fromkeys([*shortlist, *neighbours, wanted]):
                if digest in able and digest in self._pool.kernels:
                    times |= self._screen(able[digest], problem, min(times.values(), default=math.inf))
        ranked = sorted(times, key=times.__getitem__)
        chosen = [*ranked[:1], *(digest for digest in ranked if digest == wanted)]
        chosen += (x for x in ranked if x in neighbours and times[x] <= _WORTH_KEEPING * times[ranked[0]])
        if len(set(chosen)) == 1:
            chosen += (digest for digest in ranked[1:2] if times[digest] <= _CLOSE * times[ranked[0]])
        return [able[digest] for digest in dict.fromkeys(chosen)]

    def _flat_leaders(self, landscape: Landscape, m: int) -> Iterator[str]:
        """Yields a leader of the next raced M on each side, if it has no step on the way here."""
        for other in (*[x for x in landscape.ms if x < m][-1:], *[x for x in landscape.ms if x > m][:1]):
            flat = (
                x for x in leaders(landscape, other) if self._steps.is_flat(x.variant, min(m, other), max(m, other))
            )
            yield from (sample.digest for sample in itertools.islice(flat, 1))

    def _screen(self, kernel: Kernel, problem: Problem, best_us: float) -> dict[str, float]:
        try:
            time_us = self._bench.screen(kernel, best_us).time_us
        except Fault as fault:
            self.on_fault(kernel, fault)
            return {}
        self._pool.observe(kernel, problem, time_us)
        return {kernel.digest: time_us}

    def on_fault(self, entrant: Entrant, fault: Fault) -> None:
        if isinstance(entrant, Kernel):
            self._journal.disqualify(entrant.digest, failed_trial(entrant, fault))
            self._pool.ban([entrant.variant])
