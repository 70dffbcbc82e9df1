"""Keeps every core compiling what the sampler proposes, and hands the kernels on in the order proposed."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, wait

from tuner._core.errors import InputError, NoKernelError, TunerError, UnsupportedError
from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Status, Trial, describe_counts, describe_failures
from tuner._kernels.builder import Builder
from tuner._kernels.families import FAMILIES
from tuner._kernels.pruning import Candidate, Survey
from tuner._tuning.options import Recipe

# A template that fails to compile this often, and has never compiled, is broken.
CONDEMNING_ERRORS = 3


def lead(trials: int | None, cores: int) -> int:
    """How far proposals run ahead of the times: enough to keep the cores busy, unless few would then be informed."""
    busy = ceil_div(3 * cores, 2)
    return min(busy, max(4, trials // 3)) if trials else busy


def require_candidates(found: Survey, problem: Problem, gpu: Gpu, recipe: Recipe) -> None:
    if not found.candidates:
        raise UnsupportedError(
            f"Every config for {problem} on {gpu.arch} was pruned ({describe_counts(found.pruned)}). "
            f"Widen {recipe.own.path if recipe.own else '--space or --family'}, or raise --max-registers or --max-smem."
        )


def nothing_survived(problem: Problem, trials: Sequence[Trial], recipe: Recipe) -> TunerError:
    fates = Counter(trial.detail if trial.status is Status.PRUNED else trial.status.value for trial in trials)
    failures = [trial for trial in trials if trial.status.is_failure]
    start = f"No correct kernel was found for {problem} ({describe_counts(fates)})."
    if not failures:
        return UnsupportedError(
            f"{start} Raise --max-registers or --max-smem, or widen {recipe.own.path if recipe.own else '--space'}."
        )
    if recipe.own:
        return NoKernelError("\n".join([start, *describe_failures(failures)]))
    return NoKernelError(f"{start}\nThe last failure: {failures[-1].detail}. Check the templates, or raise --trials.")


class Pipeline:
    """Proposals run `ahead` of the answers by a fixed number, so the same seed and times give the same search."""

    def __init__(
        self,
        pool: Executor,
        builder: Builder,
        problem: Problem,
        candidates: Sequence[Candidate],
        *,
        seed: int,
        sampler: str,
        limit: int | None,
        ahead: int,
        known: Mapping[int, float | None] | None = None,
        proven: Sequence[int] = (),
    ) -> None:
        # NumPy and Optuna are slow to import. A stored answer needs neither, and by now the worker is starting too.
        from tuner._tuning.model import Point
        from tuner._tuning.sampler import Study

        self._pool, self._builder, self._problem, self._candidates = pool, builder, problem, candidates
        self._study = Study([Point.of(candidate, problem) for candidate in candidates], seed, known, proven, sampler)
        self._left = self._study.remaining if limit is None else min(limit, self._study.remaining)
        self._ahead = ahead
        self._queue: deque[tuple[int, Future[Kernel | Trial]]] = deque()
        self._compiled: set[str] = set()
        self._compile_errors: dict[str, list[str]] = {}
        self._refill()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def ready(self, within_s: float) -> bool:
        return bool(wait([self._queue[0][1]], within_s).done)

    def peek(self) -> Kernel | Trial:
        """Waits for the oldest proposal."""
        return self._queue[0][1].result()

    def answer(self, time_us: float | None) -> None:
        """Tells the sampler about the oldest proposal, and queues another."""
        index, future = self._queue.popleft()
        self._study.tell(index, time_us)
        self._note(future.result())
        self._refill()

    def allow(self, count: int) -> None:
        """Proposes up to this many more than the limit, once that has been reached."""
        self._left = min(count, self._study.remaining)
        self._refill()

    def require_sound_templates(self, errors: int = 1) -> None:
        """A template that has never compiled is broken, and carrying on with the other families would hide that."""
        for family, messages in self._compile_errors.items():
            if family not in self._compiled and len(messages) >= errors:
                raise InputError(
                    f"The template {family}.cu.j2 does not compile: {messages[0]}\nFix it, or leave out --templates."
                    if family in FAMILIES
                    else f"{family} does not compile.\n{messages[0]}"
                )

    def _note(self, built: Kernel | Trial) -> None:
        if isinstance(built, Trial) and built.status is Status.COMPILE_ERROR:
            self._compile_errors.setdefault(built.variant.family, []).append(built.detail)
            self.require_sound_templates(CONDEMNING_ERRORS)
        else:
            self._compiled.add(built.variant.family)

    def _refill(self) -> None:
        while self._left > 0 and len(self._queue) < self._ahead:
            index = self._study.ask()
            self._left -= 1
            self._queue.append(
                (index, self._pool.submit(self._builder.build, self._candidates[index].config, self._problem))
            )
