"""The Ms of a range at which kernels are searched for, and the time that a range gets."""

from tuner._core.hardware import ceil_div
from tuner._core.ranges import Range
from tuner._kernels.families.launch import CHUNK_BYTES

_DEFAULT_S_PER_RUNG = 2.7
_LEAST_S_PER_RUNG = 1.2
# One row, the powers of two from 8, and from 48 the numbers half-way between them.
_RUNGS = sorted({1, *(2**power for power in range(3, 31)), *(3 * 2**power for power in range(4, 30))})
# A packed weight cannot leave to cuBLASLt the Ms that suit no rung's tiles, so its rungs are closer.
_PACKED_RUNGS = sorted({*_RUNGS, *(5 * 2**power for power in range(4, 29))})


def stride(tuned: Range) -> int:
    """Every M that is raced is a multiple of this.

    Where M is A's row length, an odd one is another problem: it needs other kernels, and slows cuBLASLt several times.
    """
    return CHUNK_BYTES // tuned.largest.element_bytes if tuned.largest.a_mn_major else 1


def ends(tuned: Range) -> tuple[int, int]:
    """Returns the smallest and the largest M that are raced."""
    unit = stride(tuned)
    return ceil_div(tuned.first_m, unit) * unit, ceil_div(tuned.last_m, unit) * unit


def rungs(tuned: Range) -> list[int]:
    first, last = ends(tuned)
    ladder = _PACKED_RUNGS if tuned.largest.is_packed else _RUNGS
    return [*(m for m in ladder if first <= m < last and m % stride(tuned) == 0), last]


def default_budget_s(tuned: Range) -> float:
    return _DEFAULT_S_PER_RUNG * (len(rungs(tuned)) + 1)


def least_time_s(tuned: Range) -> float:
    """Estimates the time to search and race once at each rung, which is done whatever the budget."""
    return _LEAST_S_PER_RUNG * len(rungs(tuned))
