"""The test data's scale, and how far a correct kernel's output can be from the exact result."""

import math
from typing import NamedTuple

from tuner._core.arguments import ARGUMENTS
from tuner._core.formats import FAST, FP8
from tuner._core.plan import float_bits
from tuner._core.problem import Problem

# Half a unit in the last place: at its largest over the value, and among the subnormals.
_ROUNDING = {
    "bf16": (2.0**-8, 0.0),
    "fp16": (2.0**-11, 2.0**-25),
    "fp32": (2.0**-23, 0.0),  # the reference is rounded too
    "e4m3": (2.0**-4, 2.0**-10),
    "e5m2": (2.0**-3, 2.0**-17),
    "int32": (0.0, 0.0),
}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}
_LARGEST_OUTPUT_DEVIATION = 2048  # keeps every output far inside fp16's range
_FUSED_DEVIATION = 2  # where a bias of about 1 counts, and activations bend
_INT8_DEVIATION = 40
# Of a quantised weight's codes. Integer ones are uniform, as are any zero points.
CODE_DEVIATIONS = {"int4": 4.7, "int8": 74, "e4m3": 8, "mxfp4": 2.9, "nvfp4": 2.9}


class Data(NamedTuple):
    """Operands are normal with this `deviation`. Each scale is drawn between half of its figure here and the whole."""

    deviation: float
    scale: float
    out_scale: float
    alpha: float = 0.7
    beta: float = -1.3

    @property
    def norm_epsilon(self) -> float:
        """It is large enough for a kernel that left it out to be wrong."""
        return self.deviation**2 / 16

    @property
    def numbers(self) -> dict[str, int]:
        """The bits of each argument of a call that is a number."""
        return {name: float_bits(getattr(self, name)) for name, row in ARGUMENTS.items() if not row.is_address}


class Tolerance(NamedTuple):
    """The scaled sum may be off by `absolute`, and rounding may add `relative` of the output, or `floor`."""

    relative: float
    absolute: float
    floor: float


def make_data(problem: Problem) -> Data:
    root_k = math.sqrt(problem.k)
    shrink = math.sqrt(min(1.0, (_FUSED_DEVIATION if problem.is_fused else _LARGEST_OUTPUT_DEVIATION) / root_k))
    out_scale = LARGEST.get(problem.out_dtype, 1) / 4  # so that some outputs saturate
    if problem.element_bytes > 1:
        return Data(shrink, 1.0, out_scale)
    deviation = _INT8_DEVIATION if problem.dtype == "int8" else 1
    return Data(deviation, 1.0 if problem.scaling == "none" else 1.3 * shrink / deviation, out_scale)


def weight_scale(problem: Problem) -> float:
    """The largest of a quantised weight's. With it the weight deviates as a dense operand does once scaled."""
    data = make_data(problem)
    return data.deviation * data.scale / CODE_DEVIATIONS[problem.weights] / math.sqrt(1 + problem.zero_points)


def tolerance(problem: Problem) -> Tolerance:
    data, (relative, floor) = make_data(problem), _ROUNDING[problem.out_dtype]
    sum_deviation = math.sqrt(problem.k) * (data.deviation * data.scale) ** 2
    return Tolerance(relative, 4 * sum_deviation * _loss(problem), floor)


def _loss(problem: Problem) -> float:
    """The share of a partial sum, which stays within about four deviations, that adding up can lose.

    Tensor cores truncate once for every step of 32 bytes, so that error grows with the count of steps. Errors of
    either sign grow with the root of their count.
    """
    k = problem.k
    if problem.acc_dtype == "int32":
        return 0.0
    if problem.dtype == "fp32":
        return (4 * math.sqrt(k) + 16) * 2.0**-24
    steps = (k * problem.element_bytes / 32 + 16) * 2.0**-23
    if problem.has_prologue:  # it rounds each element of A again, with errors that deviate by under half their bound
        return steps + 1.5 * _ROUNDING[problem.dtype][0]
    if problem.dtype not in FP8:
        return steps
    # They keep 14 bits of an fp8 sum, and cut each product to match. A promoted sum restarts every 128 of K.
    run = k if problem.acc_dtype == FAST else min(k, 128)
    return steps + (run / 32 + math.sqrt(run) + 4) * 2.0**-13


def could_hide_a_step(problem: Problem) -> bool:
    """Whether the tolerance is over a quarter of what 32 bytes of K usually add to a sum."""
    return 16 * math.sqrt(problem.k) * _loss(problem) > math.sqrt(32 / problem.element_bytes)
