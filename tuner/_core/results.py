"""What tuning finds out: trials, timings and the result for a problem."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

from tuner._core.formats import FP8
from tuner._core.hardware import Gpu
from tuner._core.kernel import Knob, Resources, Variant
from tuner._core.problem import Problem

# Two times that differ by less than this cannot be told apart.
TIE = 0.02
# Below this many operations for each byte of 16-bit operands, a product leaves the card far from its power cap.
_LIGHT_INTENSITY = 36
_LIGHT_TURN = 1 / 6

Backend: TypeAlias = Literal["kernel", "cublaslt"]


class Status(StrEnum):
    OK = "ok"
    PRUNED = "pruned"
    COMPILE_ERROR = "compile_error"
    LAUNCH_ERROR = "launch_error"
    WRONG_RESULT = "wrong_result"
    NO_OUTPUT = "no_output"
    OUT_OF_BOUNDS = "out_of_bounds"
    TRAPPED = "trapped"
    TIMEOUT = "timeout"
    CRASHED = "crashed"

    @property
    def is_failure(self) -> bool:
        return self not in (Status.OK, Status.PRUNED)


@dataclass(frozen=True)
class Trial:
    """One candidate's fate. `detail` is the reason if it was pruned, and the symptom if it failed."""

    variant: Variant
    status: Status
    detail: str = ""
    resources: Resources | None = None
    time_us: float | None = None
    error: float | None = None


@dataclass(frozen=True)
class Protocol:
    """How the reported times are taken.

    `rounds` is the most that a race takes. If `interleaved`, another kernel runs between any two calls, as in a model.
    """

    l2: str = "cold"
    rounds: int = 7
    settle_ms: float = 60
    measure_ms: float = 60
    rotation_bytes: int = 2 << 30
    max_operand_sets: int = 256
    cublaslt_workspace_bytes: int = 64 << 20
    interleaved: bool = True

    def shortened(self, share: float, rounds: int) -> "Protocol":
        """Returns a protocol with turns of this share of the length, and at most these rounds."""
        rounds = min(rounds, self.rounds)
        return replace(self, rounds=rounds, settle_ms=self.settle_ms * share, measure_ms=self.measure_ms * share)

    def suited_to(self, problem: Problem) -> "Protocol":
        """Long turns only serve to let the clock settle, and under a light load it does not move."""
        is_light = problem.flops * problem.element_bytes / 2 < _LIGHT_INTENSITY * problem.moved_bytes
        return self.shortened(_LIGHT_TURN, self.rounds) if is_light else self


@dataclass(frozen=True)
class Toolchain:
    driver_version: str
    nvrtc_version: str
    cublaslt_version: str | None
    tuner_version: str


@dataclass(frozen=True)
class Timing:
    """The median of a race's rounds. `spread` is their range over that median.

    `back_to_back_us` is the time with nothing between the calls, where the rounds had something.
    """

    time_us: float
    spread: float
    sm_clock_mhz: int | None
    throttle_reasons: tuple[str, ...]
    back_to_back_us: float | None = None


@dataclass(frozen=True)
class Pick:
    """One of the algorithms that cuBLASLt's heuristic offers; `rank` 0 is its first choice.

    With `separate_pass` cuBLASLt does only part of the problem, and an elementwise kernel does the rest.
    """

    rank: int
    algorithm: bytes
    workspace_bytes: int
    separate_pass: bool = False

    def is_deployable(self, problem: Problem) -> bool:
        """Whether one call of the library does all that our kernel does. It keeps no running maximum for fp8."""
        return not (self.separate_pass or problem.out_dtype in FP8 or problem.has_stand_in)

    def serves_any_m(self, problem: Problem) -> bool:
        """Whether the library can be deployed at other Ms too. With block scales it takes only multiples of four."""
        return self.is_deployable(problem) and problem.scaling != "block"


@dataclass(frozen=True)
class Baseline:
    """cuBLASLt's time in a final.

    For an fp8 output, `conversion_us` is the time of a kernel that only converts to it.
    """

    pick: Pick
    timing: Timing
    conversion_us: float | None = None


@dataclass(frozen=True)
class Finalist:
    """`error` is the norm of the output's error over the norm of the reference.

    `margin` is half the width of the 90% interval of the logarithm of its speed-up. Only a race that was not used to
    choose it gives one.
    """

    variant: Variant
    resources: Resources
    nvrtc_version: str
    digest: str
    timing: Timing
    error: float
    margin: float | None = None


@dataclass(frozen=True)
class Profile:
    """One launch's hardware counters. Shares run from 0 to 1, and a counter that the card lacks is None."""

    ncu_version: str
    driver_version: str
    time_us: float | None
    tensor_pipe: float | None
    occupancy: float | None
    dram_share: float | None
    dram_gbps: float | None
    l2_share: float | None
    l2_gbps: float | None
    bank_conflicts: float | None
    shared_wavefronts: float | None


@dataclass(frozen=True)
class SearchSummary:
    """`pruned` counts both steps of pruning by reason; `trials` counts compiled candidates by status.

    `incumbent` is the stored winner from outside a restricted search, which was in its final too.
    """

    run_id: int
    pruned: Mapping[str, int]
    trials: Mapping[str, int]
    runners_up: tuple[Finalist, ...]
    incumbent: Finalist | None = None


class Interval(NamedTuple):
    """The Ms, both ends included, for which a tuned range deploys one kernel, or cuBLASLt."""

    first_m: int
    last_m: int
    backend: Backend

    def __str__(self) -> str:
        return describe_span(self.first_m, self.last_m)


@dataclass(frozen=True)
class Result:
    """Our best kernel beside cuBLASLt, from one race, and the search that found that kernel.

    With an `interval` it stands for all of those Ms, and `problem` has the one at which these figures were taken.
    """

    gpu: Gpu
    problem: Problem
    best: Finalist
    baseline: Baseline | None
    toolchain: Toolchain
    protocol: Protocol
    operand_sets: int
    measured_at: str
    run_id: int
    search: SearchSummary
    interval: Interval | None = None
    is_invariant: bool = False

    @property
    def shape(self) -> str:
        return f"{self.interval or self.problem.m}x{self.problem.n}x{self.problem.k}"

    @property
    def label(self) -> str:
        return f"{self.shape} {self.problem.kind}"

    @property
    def speedup_bounds(self) -> tuple[float, float] | None:
        if self.speedup is None or self.best.margin is None:
            return None
        return self.speedup / math.exp(self.best.margin), self.speedup * math.exp(self.best.margin)

    @property
    def speedup(self) -> float | None:
        return self.baseline.timing.time_us / self.best.timing.time_us if self.baseline else None

    @property
    def baseline_kind(self) -> str | None:
        """What the baseline's time is of."""
        if self.baseline is None:
            return None
        stand_in = " even batch" if self.problem.experts else " dense" * self.problem.is_packed
        stand_in += " without prologue" * self.problem.has_prologue
        return f"cublaslt{stand_in}{'+elementwise' * self.baseline.pick.separate_pass}"

    @property
    def baseline_marks(self) -> str:
        """The marks that tables put before the baseline: ~ if cuBLASLt ran a stand-in for the problem, and + if another
        kernel followed it.
        """
        return "~ " * self.problem.has_stand_in + "+ " * self.baseline.pick.separate_pass if self.baseline else ""

    @property
    def backend(self) -> Backend:
        if self.interval:
            return self.interval.backend
        return backend_for(self.problem, self.best.timing, self.best.margin, self.baseline)

    def back_to_back_us(self, timing: Timing) -> float | None:
        return timing.back_to_back_us if self.protocol.interleaved else timing.time_us

    def tflops(self, timing: Timing) -> float:
        return self.problem.flops / timing.time_us / 1e6

    def gbps(self, timing: Timing) -> float:
        return self.problem.moved_bytes / timing.time_us / 1e3


def backend_for(problem: Problem, ours: Timing, margin: float | None, baseline: Baseline | None) -> Backend:
    """Which to deploy: cuBLASLt wherever it can stand in, unless ours is ahead beyond noise."""
    if not (baseline and baseline.pick.is_deployable(problem)):
        return "kernel"
    return "kernel" if is_ahead(baseline.timing.time_us / ours.time_us, margin) else "cublaslt"


def is_ahead(speedup: float, margin: float | None) -> bool:
    """A result from before margins were measured has none, and is taken at its word."""
    return speedup >= 1 if margin is None else math.log(speedup) > margin


def describe_span(first_m: int, last_m: int) -> str:
    return str(first_m) if first_m == last_m else f"{first_m}..{last_m}"


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in Counter(counts).most_common())


def describe_failures(trials: Iterable[Trial]) -> list[str]:
    """Returns a line for each kind of failure, with the first config that failed so."""
    first = {trial.status: trial for trial in reversed(list(trials)) if trial.status.is_failure}
    return [
        f"{status}, with {describe_knobs(trial.variant.config) or 'no knobs'}: {trial.detail.rstrip('.')}."
        for status, trial in first.items()
    ]


def describe_knobs(config: Mapping[str, Knob]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
