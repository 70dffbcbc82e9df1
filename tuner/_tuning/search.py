"""Screens candidates until the budget runs out, recording them as it goes."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from tuner._core.errors import NoKernelError
from tuner._core.kernel import Kernel, Variant
from tuner._core.problem import Problem
from tuner._core.results import Status, Trial
from tuner._kernels.builder import core_count
from tuner._kernels.families import point_of
from tuner._kernels.families.config import Reason
from tuner._kernels.pruning import AnyConfig, Survey, survey, tiling_of
from tuner._measure.bench import Bench, Fault, Setup
from tuner._tuning.journal import Journal
from tuner._tuning.neighbours import neighbours
from tuner._tuning.options import Options, Recipe, time_limit_s
from tuner._tuning.pipeline import Pipeline, lead, require_candidates
from tuner._tuning.prior import PriorResults
from tuner._tuning.progress import Listener, Progress
from tuner._tuning.spreading import spread

_BATCH_TRIALS = 16
_BATCH_S = 1.0
_POLL_S = 0.05
# A search with no correct kernel yet outlasts its budget, unless this many have failed. Pruning is no failure.
_PERSISTENCE = 8
_PLACES_PER_TILING = 2
# A search has stalled when this many trials, and this share of its budget, have passed without this gain.
_STALL_TRIALS = 40
_STALL_BUDGET = 0.5
_GAIN = 1.005
_SHORT_LOOK = "short_look"
# How many times slower than the roofline a first attempt at a kernel may well be.
_OWN_SLOWNESS = 100


class _Gain(NamedTuple):
    """The last one, and the trials and the share of the budget that had been used by then."""

    time_us: float
    trials: int
    used: float


def prepare(bench: Bench, problem: Problem, options: Options, call_us: float) -> Setup:
    limit_s = time_limit_s(call_us * (_OWN_SLOWNESS if options.kernel else 1))
    return bench.prepare(problem, options.protocol, options.time_limit_s or limit_s)


def failed_trial(kernel: Kernel, fault: Fault) -> Trial:
    return Trial(kernel.variant, fault.status, fault.detail, kernel.resources)


class Search:
    """Making one prunes the space, takes up what an interrupted search left, and starts compiling."""

    def __init__(self, prior: PriorResults, recipe: Recipe, pool: Executor, found: Survey | None = None) -> None:
        """`found` is the pruned space, if the caller has it already."""
        problem, builder, options = prior.problem, recipe.builder(prior.gpu), recipe.options
        self._problem, self._builder, self._options = problem, builder, options
        found = found or survey(recipe.space, problem, builder.target)
        require_candidates(found, problem, prior.gpu, recipe)

        everything = {(candidate.config.family, candidate.config.knobs): candidate for candidate in found.candidates}

        def is_current(variant: Variant) -> bool:
            return point_of(variant) in everything and recipe.still_gives(variant, problem, prior.gpu)

        failed = {point_of(variant) for variant in prior.failed if is_current(variant)}
        self._candidates = {point: candidate for point, candidate in everything.items() if point not in failed}
        if not self._candidates:
            raise NoKernelError(f"Every config for {problem} has failed before. Fix the template, or widen --space.")
        if len(self._candidates) < len(everything):
            found.pruned[Reason.FAILED_BEFORE.value] = len(everything) - len(self._candidates)
        self.pruned = found.pruned
        self.estimate_us = min(candidate.estimate_us for candidate in self._candidates.values())

        earlier, spent_s = prior.unfinished
        usable = [t for t in earlier if t.status is not Status.COMPILE_ERROR and is_current(t.variant)]
        usable = [trial for trial in usable if point_of(trial.variant) in self._candidates]
        self.trials = list({trial.variant: trial for trial in usable}.values())
        self._best = min(self._passed(), key=_time_us, default=None)
        # An earlier search that found nothing leaves this one its whole allowance.
        self._spent_s, self._uncounted = (spent_s, 0) if self._best else (0.0, len(self.trials))
        indices = {point: index for index, point in enumerate(self._candidates)}
        proven = [point_of(kernel.variant) for kernel in (prior.previous, prior.incumbent) if kernel]
        self._pipeline = Pipeline(
            pool,
            builder,
            problem,
            list(self._candidates.values()),
            seed=options.seed,
            sampler=options.sampler_name,
            limit=options.trials and options.trials - self._count,
            ahead=lead(options.trials, core_count()),
            known={indices[point_of(trial.variant)]: trial.time_us for trial in self.trials},
            proven=[indices[point] for point in proven if point in indices],
        )

    def run(self, bench: Bench, journal: Journal, listener: Listener, budget_s: float, least: int = 0) -> None:
        """Screens the `least` number of candidates even if that overruns the budget."""
        start = saved_at = time.monotonic()
        saved = len(self.trials)
        gain = _Gain(_time_us(self._best), self._count, self._spent_s / budget_s)

        def save() -> None:
            nonlocal saved, saved_at
            journal.add_trials(self.trials[saved:], time.monotonic() - start)
            saved, saved_at = len(self.trials), time.monotonic()  # only now: an interrupted commit is tried again

        try:
            while self._pipeline:
                used = (self._spent_s + time.monotonic() - start) / budget_s
                if used >= 1 and self._count >= least and (self._best or self._failures >= _PERSISTENCE):
                    break
                if self._best and self._count - gain.trials >= _STALL_TRIALS and used - gain.used >= _STALL_BUDGET:
                    break
                listener(self._progress(used))
                if not self._pipeline.ready(_POLL_S):  # one slow compile must not stretch the budget
                    continue
                trial = self._screen(bench, self._pipeline.peek())
                self.trials.append(trial)
                if _time_us(trial) < _time_us(self._best):
                    self._best = trial
                if _time_us(trial) * _GAIN < gain.time_us:
                    gain = _Gain(_time_us(trial), self._count, used)
                self._pipeline.answer(trial.time_us)
                if not (self._pipeline or self._best or self._failures):
                    self._pipeline.allow(core_count())  # every one of its trials was pruned
                overdue = len(self.trials) - saved >= _BATCH_TRIALS or time.monotonic() - saved_at > _BATCH_S
                if overdue or trial.status.is_failure:
                    save()
        finally:
            save()
        self._pipeline.require_sound_templates()

    def leaders(self, count: int, bench: Bench, journal: Journal) -> Sequence[Kernel]:
        """Returns the fastest kernels. A table also runs a kernel at Ms near its own, so a user's is verified there."""
        kernels = self._fastest(count)
        while self._options.kernel and kernels:
            if right := self._right_at_neighbours(list(kernels), bench, journal):
                return right
            kernels = self._fastest(count)
        return spread(kernels, self._problem, self._builder, bench)

    def screening_us(self, leader: Kernel) -> float:
        return min(_time_us(trial) for trial in self.trials if point_of(trial.variant) == point_of(leader.variant))

    def _right_at_neighbours(self, kernels: list[Kernel], bench: Bench, journal: Journal) -> list[Kernel]:
        checks: dict[Problem, list[Kernel]] = {}
        for kernel in kernels:
            for problem in neighbours(kernel.plan, self._problem, self._builder.target.gpu):
                checks.setdefault(problem, []).append(kernel)
        for problem, own in checks.items():
            prepare(bench, problem, self._options, self.estimate_us)
            for kernel in filter(kernels.__contains__, own):
                try:
                    bench.screen(kernel)
                except Fault as fault:
                    failure = failed_trial(kernel, Fault(fault.status, f"at M={problem.m}, {fault.detail}"))
                    journal.disqualify(kernel.digest, failure)
                    self.trials = [failure if trial.variant == kernel.variant else trial for trial in self.trials]
                    kernels.remove(kernel)
        prepare(bench, self._problem, self._options, self.estimate_us)
        return kernels

    def _fastest(self, count: int) -> Sequence[Kernel]:
        """The kernels with the best screening times, rebuilt from the cache.

        Tilings differ in the power they draw, which a short window does not show, so none may fill the list.
        """
        seen: Counter[Hashable] = Counter()
        leading: list[AnyConfig] = []
        surplus: list[AnyConfig] = []
        for trial in sorted(self._passed(), key=_time_us):
            config = self._candidates[point_of(trial.variant)].config
            tiling = tiling_of(config)
            seen[tiling] += 1
            (leading if seen[tiling] <= _PLACES_PER_TILING else surplus).append(config)
        built = [self._builder.build(config, self._problem) for config in (leading + surplus)[:count]]
        return [kernel for kernel in built if isinstance(kernel, Kernel)]

    @property
    def _count(self) -> int:
        return len(self.trials) - self._uncounted

    @property
    def _failures(self) -> int:
        return sum(trial.status.is_failure for trial in self.trials[self._uncounted :])

    def _passed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status is Status.OK]

    def _progress(self, budget_used: float) -> Progress:
        fraction = max(budget_used, self._count / min(self._options.trials or math.inf, len(self._candidates)))
        failures = sum(trial.status.is_failure for trial in self.trials)
        return Progress(self._problem, "searching", min(1.0, fraction), len(self.trials), failures, self._best)

    def _screen(self, bench: Bench, built: Kernel | Trial) -> Trial:
        if isinstance(built, Trial):
            return built
        try:
            time_us, error, cut_short = bench.screen(built, _time_us(self._best))
        except Fault as fault:
            return failed_trial(built, fault)
        return Trial(built.variant, Status.OK, _SHORT_LOOK * cut_short, built.resources, time_us, error)


def _time_us(trial: Trial | None) -> float:
    return trial.time_us if trial and trial.time_us else math.inf
