"""One range on one card, from the first search to its intervals. It touches no database."""

import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor

from tuner._core.kernel import Kernel, Variant
from tuner._core.problem import Problem
from tuner._core.ranges import Choice
from tuner._kernels.builder import compile_threads
from tuner._kernels.pruning import can_run
from tuner._measure.bench import Bench
from tuner._tuning.journal import RangeJournal
from tuner._tuning.options import Recipe
from tuner._tuning.pipeline import nothing_survived
from tuner._tuning.progress import Listener, Phase, Progress
from tuner._tuning.ranges import ladder
from tuner._tuning.ranges.cover import cover
from tuner._tuning.ranges.invariance import choose_order, dissenters
from tuner._tuning.ranges.pool import Pool
from tuner._tuning.ranges.prior import RangePrior
from tuner._tuning.ranges.probing import Probe, next_probe
from tuner._tuning.ranges.readying import readied_searches
from tuner._tuning.ranges.sampling import Sampling
from tuner._tuning.search import Search

_TRIALS_PER_RUNG = 48
_LEAST_TRIALS_PER_RUNG = 12
_KEPT_PER_RUNG = 4
# The share of the budget for screening at the rungs, and the share that the default leaves for the Ms between them.
_SEARCHING_SHARE = 0.25
_PROBING_SHARE = 0.35


def sweep_range(
    prior: RangePrior, recipe: Recipe, bench: Bench, journal: RangeJournal, listener: Listener, budget_s: float | None
) -> None:
    """Choosing an invariant range's order comes out of its budget."""
    started, given_s = time.monotonic(), budget_s or recipe.options.budget_s
    if recipe.options.invariant:
        with compile_threads() as threads:
            recipe = recipe.with_order(choose_order(prior, recipe, bench, threads))
    Sweep(prior, recipe, bench, journal, listener).run(given_s, started)


class Sweep:
    def __init__(
        self, prior: RangePrior, recipe: Recipe, bench: Bench, journal: RangeJournal, listener: Listener
    ) -> None:
        self._prior, self._range, self._recipe = prior, prior.range, recipe
        self._bench, self._journal, self._listener = bench, journal, listener
        self._builder = recipe.builder(prior.gpu)
        self._pool = Pool(self._builder.target)
        self._sampling = Sampling(prior, recipe, self._pool, bench, journal, self._report)
        self._phase: Phase = "searching"

    def run(self, given_s: float | None, started: float) -> None:
        """Every rung is searched and raced, whatever the budget. What is left of it goes on the Ms between them."""
        options, sampling = self._recipe.options, self._sampling
        self._started, self._budget_s = started, given_s or ladder.default_budget_s(self._range)
        search_s = _SEARCHING_SHARE * self._budget_s / len(ladder.rungs(self._range))
        recipe = self._recipe.with_trials(options.trials or _TRIALS_PER_RUNG)
        with (
            compile_threads() as threads,
            contextlib.closing(readied_searches(self._prior.searches, recipe, threads)) as searches,
        ):
            self._take_up_earlier_work(threads)
            for problem, search in searches:
                self._search(problem, search, math.inf if options.trials and not given_s else search_s)
        deadline = self._started + self._budget_s
        self._probe_until(deadline if given_s else max(deadline, time.monotonic() + _PROBING_SHARE * self._budget_s))
        if not sampling.has_begun:  # an interruption left nothing to do but this
            sampling.prepare(self._range.at(ladder.ends(self._range)[0]))
        choices = cover(self._range, sampling.landscape)
        while options.invariant and self._drop_dissenters(choices):
            self._probe_until(0)
            choices = cover(self._range, sampling.landscape)
        digests = dict.fromkeys(choice.sample.digest for choice in choices)
        self._journal.finish_range(choices, [self._pool.kernels[digest] for digest in digests])

    def _drop_dissenters(self, choices: Sequence[Choice]) -> bool:
        ms = {self._pool.kernels[choice.sample.digest]: choice.sample.m for choice in choices}
        faults = dissenters(self._prior, ms, self._recipe, self._bench, max(x.sample.time_us for x in choices))
        for kernel, fault in faults.items():
            self._sampling.begin(self._range.at(ms[kernel]))
            self._sampling.on_fault(kernel, fault)
        return bool(faults)

    def _take_up_earlier_work(self, threads: Executor) -> None:
        """Builds again, mostly from the cache, the kernels of an interrupted run and of other layers' ranges."""
        prior = self._prior
        samples = prior.progress.samples if prior.progress else []
        self._pool.ban(prior.progress.failed if prior.progress else ())
        for search in prior.searches:
            problems = search.problem, *map(self._range.at, ladder.ends(self._range))
            self._pool.ban(x for x in search.failed if any(self._recipe.still_gives(x, p, prior.gpu) for p in problems))
        for kernel in threads.map(
            self._rebuild, dict.fromkeys([*(sample.variant for sample in samples), *prior.proven])
        ):
            if kernel:
                self._pool.add(kernel)
        for sample in samples:
            if kernel := self._pool.kernels.get(sample.digest):
                self._pool.observe(kernel, self._range.at(sample.m), sample.time_us)

    def _rebuild(self, variant: Variant) -> Kernel | None:
        """A config's code may depend a little on the M that it is built for, so this looks for the same code."""
        config, builder = self._recipe.config_of(variant), self._builder
        if config is None:
            return None
        problems = [x for x in map(self._range.at, ladder.ends(self._range)) if can_run(config, x, builder.target)]
        same = (x for x in problems if self._recipe.still_gives(variant, x, self._prior.gpu))
        built = builder.build(config, next(same, problems[0])) if problems else None
        return built if isinstance(built, Kernel) else None

    def _search(self, problem: Problem, search: Search, budget_s: float) -> None:
        setup = self._sampling.begin(problem)
        search.run(self._bench, self._journal, lambda _: self._report(), budget_s, _LEAST_TRIALS_PER_RUNG)
        leaders = search.leaders(_KEPT_PER_RUNG, self._bench, self._journal)
        self._pool.ban(trial.variant for trial in search.trials if trial.status.is_failure)
        for kernel in leaders:
            self._pool.add(kernel)
            self._pool.observe(kernel, problem, search.screening_us(kernel))
        if not self._pool.able(problem):
            raise nothing_survived(problem, search.trials, self._recipe)
        self._sampling.race(problem, setup)

    def _probe_until(self, deadline: float) -> None:
        """The ends and the rungs are raced even after it. A rung has no samples if its kernels failed at another M."""
        self._phase = "sampling"
        required, stride = [*ladder.ends(self._range), *ladder.rungs(self._range)], ladder.stride(self._range)
        done: set[Probe] = set()
        while True:
            landscape = self._sampling.landscape
            probe = next((Probe(m) for m in required if m not in landscape.samples), None)
            if probe is None and time.monotonic() < deadline:
                probe = next_probe(landscape, stride, done)
            if probe is None:
                return
            done.add(probe)
            problem = self._range.at(probe.m)
            self._sampling.race(problem, self._sampling.begin(problem), probe.digest)

    def _report(self) -> None:
        used = (time.monotonic() - self._started) / self._budget_s
        self._listener(Progress(self._range, self._phase, min(1.0, used)))
