"""A result in the form in which it is deployed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tuner._core.card import Card
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Pick, Result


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
    backend: Literal["kernel", "cublaslt"]
    kernel: Kernel
    time_us: float
    vendor: Vendor | None
    l2: str
    forced: bool = False  # exported to run its kernel, whatever cuBLASLt could do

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
            forced=kernels_only,
        )


class Listing(NamedTuple):
    """An entry's key, and the means to read the rest. A large table has far more kernels than a program runs."""

    card: Card
    problem: Problem
    open: Callable[[], Entry]
