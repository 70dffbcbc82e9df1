"""Decides whether a checked product sums its operands while it runs, by common/schedule/checksum_beside.cuh."""

from tuner._core.checksums import CHECKSUM
from tuner._core.hardware import ceil_div
from tuner._core.problem import Problem
from tuner._kernels.families.repack import Repack

_FEWEST_SMS = 128
_PRODUCTS_PER_SUMMED_LINE = 3_000_000  # on an H200, separate passes are quicker at 2.1 million, and slower at 3.6


def sums_beside(problem: Problem, repack: Repack, tiles: int) -> bool:
    """True if it has checksums, and the idle warps can read both operands before the product ends."""
    if CHECKSUM not in problem.terms or problem.a_mn_major or problem.b_mn_major or problem.k % 4 or repack.operands:
        return False
    lines = ceil_div(problem.k, 32 * min(tiles, _FEWEST_SMS)) * (problem.m + problem.n)
    return lines * _PRODUCTS_PER_SUMMED_LINE < problem.m * problem.n * problem.k
