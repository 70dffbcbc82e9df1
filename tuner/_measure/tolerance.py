"""The test data's scale, and how far a correct kernel's output can be from the exact product."""

import math
from typing import NamedTuple

from tuner._problem import Problem

_ROUNDING = {"bf16": 2.0**-8, "fp16": 2.0**-11}  # half a unit in the last place, at its largest
_LARGEST_OUTPUT_DEVIATION = 2048  # keeps every output far inside fp16's range


class Tolerance(NamedTuple):
    """An element passes if it is within `relative * abs(exact) + absolute`."""

    relative: float
    absolute: float


def input_deviation(problem: Problem) -> float:
    """Operands are standard normal unless K is so deep that the output could overflow."""
    return math.sqrt(min(1.0, _LARGEST_OUTPUT_DEVIATION / math.sqrt(problem.k)))


def tolerance(problem: Problem) -> Tolerance:
    """Rounding of the output, plus the error of the sum.

    Tensor cores truncate once for every 16 of K, so that error grows with the count of steps, not its
    root. Each step loses up to 2^-23 of a partial sum, which stays within about four deviations.
    """
    output_deviation = math.sqrt(problem.k) * input_deviation(problem) ** 2
    return Tolerance(_ROUNDING[problem.out_dtype], 4 * output_deviation * (problem.k / 16 + 16) * 2.0**-23)
