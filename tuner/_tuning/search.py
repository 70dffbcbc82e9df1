"""Screens candidates until the budget runs out, recording them as it goes."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor

from tuner._build.builder import Builder, core_count
from tuner._build.pruning import survey
from tuner._compiler import nvrtc
from tuner._errors import NoKernelError
from tuner._families.config import Config, Reason
from tuner._kernel import Kernel
from tuner._measure.bench import Bench, Fault
from tuner._problem import Problem
from tuner._results import Status, Trial
from tuner._store.reader import Reader
from tuner._store.writer import Recorder
from tuner._tuning.options import DEFAULT_BUDGET_S, Recipe
from tuner._tuning.pipeline import Pipeline, require_candidates
from tuner._tuning.progress import Listener, Progress

_BATCH_TRIALS = 16
_BATCH_S = 1.0
_POLL_S = 0.05
# A search with no correct kernel yet outlasts its budget, up to this many trials.
_PERSISTENCE = 8
_PLACES_PER_TILING = 2


def failed_trial(kernel: Kernel, fault: Fault) -> Trial:
    return Trial(kernel.variant, fault.status, fault.detail, kernel.resources)


class Search:
    """Making one prunes the space, takes up what an interrupted search left, and starts compiling."""

    def __init__(self, problem: Problem, recipe: Recipe, builder: Builder, store: Reader, pool: Executor) -> None:
        self._problem, self._builder, self._options = problem, builder, recipe.options
        gpu, options = builder.target.gpu, recipe.options
        found = survey(recipe.space, problem, builder.target)
        require_candidates(found, problem, builder)

        failed = store.failures(gpu, problem, nvrtc.version())
        everything = {builder.variant(candidate.config): candidate for candidate in found.candidates}
        self._candidates = {variant: candidate for variant, candidate in everything.items() if variant not in failed}
        if not self._candidates:
            raise NoKernelError(f"Every config for {problem} has failed before. Fix the template, or widen --space.")
        if len(self._candidates) < len(everything):
            found.pruned[Reason.FAILED_BEFORE.value] = len(everything) - len(self._candidates)
        self.pruned = found.pruned
        self.estimate_us = min(candidate.estimate_us for candidate in self._candidates.values())

        earlier, spent_s = store.unfinished(gpu, problem, recipe.scope, nvrtc.version())
        usable = [t for t in earlier if t.variant in self._candidates and t.status is not Status.COMPILE_ERROR]
        self.trials = list({trial.variant: trial for trial in usable}.values())
        self._best = min(self._passed(), key=_time_us, default=None)
        # An earlier search that found nothing leaves this one its whole allowance.
        self._spent_s, self._uncounted = (spent_s, 0) if self._best else (0.0, len(self.trials))
        self._budget_s = options.budget_s or (math.inf if options.trials else DEFAULT_BUDGET_S)
        indices = {variant: index for index, variant in enumerate(self._candidates)}
        self._pipeline = Pipeline(
            pool,
            builder,
            problem,
            list(self._candidates.values()),
            seed=options.seed,
            limit=options.trials and options.trials - self._count,
            ahead=2 * core_count(),
            known={indices[trial.variant]: trial.time_us for trial in self.trials},
        )

    def run(self, bench: Bench, recorder: Recorder, listener: Listener) -> None:
        start = saved_at = time.monotonic()
        saved = len(self.trials)

        def save() -> None:
            nonlocal saved, saved_at
            recorder.add_trials(self.trials[saved:], time.monotonic() - start)
            saved, saved_at = len(self.trials), time.monotonic()  # only now: an interrupted commit is tried again

        try:
            while self._pipeline:
                used = (self._spent_s + time.monotonic() - start) / self._budget_s
                if used >= 1 and (self._best or self._count >= _PERSISTENCE):
                    break
                listener(self._progress(used))
                if not self._pipeline.ready(_POLL_S):  # one slow compile must not stretch the budget
                    continue
                trial = self._screen(bench, self._pipeline.peek())
                self.trials.append(trial)
                if _time_us(trial) < _time_us(self._best):
                    self._best = trial
                self._pipeline.answer(trial.time_us)
                overdue = len(self.trials) - saved >= _BATCH_TRIALS or time.monotonic() - saved_at > _BATCH_S
                if overdue or trial.status.is_failure:
                    save()
        finally:
            save()
        self._pipeline.require_sound_templates()

    def fastest(self, count: int) -> Sequence[Kernel]:
        """The kernels with the best screening times, rebuilt from the cache.

        Tilings differ in the power they draw, which a short window does not show, so none may fill the list.
        """
        seen: Counter[Hashable] = Counter()
        leading: list[Config] = []
        surplus: list[Config] = []
        for trial in sorted(self._passed(), key=_time_us):
            config = self._candidates[trial.variant].config
            tiling = config.family, *(value for knob, value in config.knobs if knob in config.tiling)
            seen[tiling] += 1
            (leading if seen[tiling] <= _PLACES_PER_TILING else surplus).append(config)
        built = [self._builder.build(config, self._problem) for config in (leading + surplus)[:count]]
        return [kernel for kernel in built if isinstance(kernel, Kernel)]

    @property
    def _count(self) -> int:
        return len(self.trials) - self._uncounted

    def _passed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status is Status.OK]

    def _progress(self, budget_used: float) -> Progress:
        fraction = max(budget_used, self._count / (self._options.trials or len(self._candidates)))
        failures = sum(trial.status.is_failure for trial in self.trials)
        return Progress(self._problem, "searching", min(1.0, fraction), len(self.trials), failures, self._best)

    @staticmethod
    def _screen(bench: Bench, built: Kernel | Trial) -> Trial:
        if isinstance(built, Trial):
            return built
        try:
            time_us, error = bench.screen(built)
        except Fault as fault:
            return failed_trial(built, fault)
        return Trial(built.variant, Status.OK, "", built.resources, time_us, error)


def _time_us(trial: Trial | None) -> float:
    return trial.time_us if trial and trial.time_us else math.inf
