"""A result in the form in which it is deployed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tuner._core.card import Card
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Backend, Pick, Result
from tuner._core.summation import Arithmetic
from tuner._core.tiling import Tiling


@dataclass(frozen=True)
class Vendor:
    """Tuned cuBLASLt. Its algorithm means something only to the library version that offered it."""

    version: str
    pick: Pick
    time_us: float


@dataclass(frozen=True)
class Entry:
    card: Card
    arch: str
    problem: Problem
    backend: Backend
    kernel: Kernel
    time_us: float
    vendor: Vendor | None
    l2: str
    forced: bool = False  # exported to run its kernel, whatever cuBLASLt could do
    span: tuple[int, int] | None = None  # the first and last M of a range's interval
    interleaved: bool = False  # as in the protocol that timed it
    arithmetic: Arithmetic | None = None  # of its kernel's instruction
    is_invariant: bool = False  # its layer's entries give a row the same bits, and nothing may stand in for them
    checked: Kernel | None = None  # its kernel with checksums

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.kernel.plan, self.problem, self.card.sm_count)

    @property
    def deployed_vendor(self) -> Vendor | None:
        """cuBLASLt's result, if that is what runs rather than the kernel."""
        return self.vendor if self.backend == "cublaslt" else None

    @staticmethod
    def of(result: Result, kernel: Kernel, *, kernels_only: bool = False) -> "Entry":
        baseline, version = result.baseline, result.toolchain.cublaslt_version
        return Entry(
            card=Card.of(result.gpu),
            arch=result.gpu.arch,
            problem=result.problem,
            backend="kernel" if kernels_only else result.backend,
            kernel=kernel,
            time_us=result.best.timing.time_us,
            vendor=Vendor(version, baseline.pick, baseline.timing.time_us) if baseline and version else None,
            l2=result.protocol.l2,
            forced=kernels_only or result.is_invariant,
            span=(result.interval.first_m, result.interval.last_m) if result.interval else None,
            interleaved=result.protocol.interleaved,
            is_invariant=result.is_invariant,
        )


class Listing(NamedTuple):
    """An entry's key, and the means to read the rest. A large table has far more kernels than a program runs."""

    card: Card
    problem: Problem
    open: Callable[[], Entry]
    span: tuple[int, int] | None = None
    is_invariant: bool = False

    def is_measured_at(self, m: int) -> bool:
        first_m, last_m = self.span or (self.problem.m,) * 2
        return first_m <= m <= last_m

    @staticmethod
    def of(entry: Entry) -> "Listing":
        return Listing(entry.card, entry.problem, lambda: entry, entry.span, entry.is_invariant)
