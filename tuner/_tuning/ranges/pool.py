"""The kernels that a range has found, and which of them are worth timing at an M."""

import math
import statistics
from collections.abc import Hashable, Iterable

from tuner._core.hardware import Target
from tuner._core.kernel import Kernel, Variant, ideal_symbols
from tuner._core.problem import Problem
from tuner._kernels.families import config_of, point_of
from tuner._kernels.families.cost import roofline_us
from tuner._kernels.pruning import estimate_config_us

_SHORTLIST = 6
_HOPELESS = 1.3


class Pool:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.kernels: dict[str, Kernel] = {}
        self._banned: set[Hashable] = set()
        # Each kernel's measured time over its estimate, by M.
        self._corrections: dict[str, dict[int, float]] = {}

    def add(self, kernel: Kernel) -> None:
        if point_of(kernel.variant) not in self._banned:
            self.kernels[kernel.digest] = kernel

    def ban(self, failed: Iterable[Variant]) -> None:
        """A kernel that fails at one M is trusted at none, however it is started."""
        self._banned.update(map(point_of, failed))
        self.kernels = {key: x for key, x in self.kernels.items() if point_of(x.variant) not in self._banned}

    def observe(self, kernel: Kernel, problem: Problem, time_us: float) -> None:
        self._corrections.setdefault(kernel.digest, {})[problem.m] = time_us / self._estimate_us(kernel, problem)

    def able(self, problem: Problem) -> dict[str, Kernel]:
        symbols = ideal_symbols(problem, self._target.gpu.sm_count)
        return {digest: kernel for digest, kernel in self.kernels.items() if not kernel.plan.unmet(symbols)}

    def shortlist(self, problem: Problem) -> list[str]:
        """Returns digests. Each estimate is corrected by how wrong it was at the nearest M, or else by the median."""
        able = self.able(problem)
        nearest = {
            digest: known[min(known, key=lambda m: abs(math.log(m / problem.m)))]
            for digest, known in self._corrections.items()
        }
        usual = statistics.median(nearest.values() or [1.0])
        times = {key: self._estimate_us(kernel, problem) * nearest.get(key, usual) for key, kernel in able.items()}
        ranked = sorted(times, key=times.__getitem__)[:_SHORTLIST]
        return [digest for digest in ranked if times[digest] <= _HOPELESS * times[ranked[0]]]

    def _estimate_us(self, kernel: Kernel, problem: Problem) -> float:
        """A user's kernel has no estimate of its own."""
        config = config_of(kernel.variant)
        return estimate_config_us(config, problem, self._target) if config else roofline_us(problem, self._target.gpu)
