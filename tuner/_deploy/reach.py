"""The Ms at which an entry's kernel should still beat cuBLASLt, though it was not raced there.

The rule assumes the worst of both. Our kernel gets no quicker with fewer rows, and slower with every further row of
tiles or wave. cuBLASLt gets quicker with fewer rows as fast as a roofline does, and no slower with more.
"""

import bisect

from tuner._core.entry import Entry
from tuner._core.hardware import ceil_div
from tuner._core.problem import Problem
from tuner._core.results import TIE

# An entry says nothing about an M that is more than this many times larger or smaller.
MAX_M_RATIO = 2
# The multiplications that a card does in the time of reading one element, erring low. It is 150 on an H200.
_BALANCE = 128
_FP32_BALANCE = 16
# About what our kernels gain on cuBLASLt by being timed behind themselves, and lose in a model.
_BACK_TO_BACK_US = 0.7
_ALIGNED_BYTES = 16


def reach(entry: Entry) -> tuple[int, int]:
    """Returns the first and last M. Where cuBLASLt is no alternative, that is every M that is near enough."""
    problem, vendor, tuned_m = entry.problem, entry.vendor, entry.problem.m
    lowest, highest = ceil_div(tuned_m, MAX_M_RATIO), tuned_m * MAX_M_RATIO
    if entry.forced or vendor is None or not vendor.pick.serves_any_m(problem):
        return lowest, highest
    lead = vendor.time_us / (entry.time_us + _BACK_TO_BACK_US * (not entry.interleaved)) / (1 + TIE)
    # Where M is A's row length, an odd one slows cuBLASLt several times over, and the lead belongs to that M alone.
    if lead < 1 or (problem.a_mn_major and tuned_m * problem.element_bytes % _ALIGNED_BYTES):
        return tuned_m, tuned_m
    tiling, tuned = entry.tiling, _roofline(problem, tuned_m)
    smaller, larger = range(lowest, tuned_m), range(tuned_m + 1, highest + 1)
    first = lowest + bisect.bisect_left(smaller, True, key=lambda m: lead * _roofline(problem, m) >= tuned)
    return first, tuned_m + bisect.bisect_left(larger, True, key=lambda m: tiling.growth(tuned_m, m) > lead)


def _roofline(problem: Problem, m: int) -> float:
    """Returns a time in the unit of one element read. Near the roof's corner, both limits cost time."""
    n, k = problem.n, problem.k
    multiplying = m * n * k / (_FP32_BALANCE if problem.dtype == "fp32" else _BALANCE)
    return float((float(n * k + m * k + m * n) ** 4 + multiplying**4) ** 0.25)
