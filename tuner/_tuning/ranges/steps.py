"""Where a kernel's time steps up as M grows: at another wave, or at another of its first rows of tiles."""

import bisect
import functools

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Variant
from tuner._core.ranges import Range
from tuner._kernels.families import config_of
from tuner._kernels.families.cost import usable_sms
from tuner._tuning.ranges.ladder import stride

# The busiest SM's work may grow by this factor within one step.
_TOLERANCE = 1.035
# With few rows of tiles each one reads B again, which costs time even if it adds no wave.
_COSTLY_ROWS = 3


class Steps:
    """Experts have no steps, since their groups' sizes vary from call to call."""

    def __init__(self, tuned: Range, gpu: Gpu) -> None:
        self._tuned, self._gpu, self._stride = tuned, gpu, stride(tuned)
        self._level = functools.cache(self._work_at)

    def is_flat(self, variant: Variant, smaller_m: int, larger_m: int) -> bool:
        if self._tuned.largest.experts:
            return True
        (load, rows), (larger_load, larger_rows) = self._level(variant, smaller_m), self._level(variant, larger_m)
        return rows == larger_rows and larger_load <= _TOLERANCE * load

    def start(self, variant: Variant, m: int, lowest: int) -> int:
        """Returns the first M, from `lowest` on, of the step that has `m`."""
        ms = range(lowest, m + 1, self._stride)
        return ms[bisect.bisect_left(ms, True, key=lambda smaller: self.is_flat(variant, smaller, m))]

    def end(self, variant: Variant, m: int, highest: int) -> int:
        """Returns the last M, up to `highest`, of the step that has `m`."""
        ms = range(m, highest + 1, self._stride)
        return ms[bisect.bisect_left(ms, True, key=lambda larger: not self.is_flat(variant, m, larger)) - 1]

    def _work_at(self, variant: Variant, m: int) -> tuple[int, int]:
        config, problem = config_of(variant), self._tuned.at(m)
        if config is None:  # the steps of a user's kernel are not known, so none is taken to be wide
            return m, 0
        work = config.work(problem, self._gpu)
        turns = ceil_div(work.blocks, max(1, usable_sms(self._gpu, work.cluster)))
        return turns * work.steps, min(ceil_div(m, int(variant.config["bm"])), _COSTLY_ROWS + 1)
