"""What tuning asks of whatever measures for it."""

import math
import typing
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Pick, Protocol, Status, Toolchain

Entrant: TypeAlias = Kernel | Pick
# A chain's calls. None is a kernel that is not ours.
Links: TypeAlias = Sequence[tuple[Problem, Kernel] | None]


class Fault(Exception):
    """An entrant misbehaved. The bench is fit for the next one."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail


class Setup(NamedTuple):
    toolchain: Toolchain
    operand_sets: int
    picks: tuple[Pick, ...]


class Screening(NamedTuple):
    time_us: float
    error: float
    cut_short: bool = False


class Turn(NamedTuple):
    time_us: float
    sm_clock_mhz: int | None = None
    throttle_reasons: tuple[str, ...] = ()


class ChainTime(NamedTuple):
    """One pass over a chain, as it is given and with another kernel after each of ours."""

    tight_us: float
    spaced_us: float


class Bench(typing.Protocol):
    """Each method that takes an entrant may raise `Fault`."""

    def start(self) -> None:
        """Begins any slow set-up, and returns at once."""

    def prepare(self, problem: Problem, protocol: Protocol, time_limit_s: float) -> Setup: ...

    def screen(self, entrant: Entrant, best_us: float = math.inf) -> Screening:
        """Verifies, then times in a short window. One far behind `best_us` may get only a rough time."""

    def check(self, entrant: Entrant) -> float:
        """Verifies the very graphs that are timed, and returns the relative error."""

    def output_checksum(self, kernel: Kernel) -> bytes:
        """Verifies one call, and sums up the bits of its output."""

    def turn(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> Turn:
        """Times under sustained load."""

    def back_to_back_us(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> float:
        """Times like `turn`, with nothing between the calls whatever the protocol."""

    def conversion_us(self, settle_ms: float, measure_ms: float) -> float:
        """Times a kernel that only converts to the fp8 output. Its input stays in L2 if it fits, as after a product."""

    def prepare_chain(self, problems: Sequence[Problem], protocol: Protocol, time_limit_s: float) -> None:
        """Takes the place of `prepare`, for `time_chain` alone."""

    def time_chain(self, links: Links) -> ChainTime:
        """Verifies the kernels as they run in this order, and times them in a short window."""
