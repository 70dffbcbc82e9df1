"""The published rates of arithmetic of the cards whose rates are known.

They go by model, since cards of one architecture differ: an H20 has a quarter of an H100's rate on each SM.
"""

import re
from typing import NamedTuple

from tuner._core.formats import FP8, SPARSE
from tuner._core.hardware import TENSOR_CORE_CAPABILITY, Gpu
from tuner._core.problem import Problem


class _Rates(NamedTuple):
    """Dense operations in one cycle of an SM. The first is on the CUDA cores, and sums of floats are in fp32."""

    fp32: int
    sixteen_bit: int
    tf32: int
    int8: int
    fp8: int | None = None


# By architecture, and by the word or words in a card's name that give its model.
_MODELS: dict[tuple[int, str], _Rates] = {
    (75, "T4"): _Rates(128, 1024, 0, 2048),
    (80, "A100|A800|A30"): _Rates(128, 2048, 1024, 4096),
    (86, "A40|A10|RTX A6000"): _Rates(256, 1024, 512, 2048),
    (86, "RTX 30[6-9]0"): _Rates(256, 512, 256, 2048),
    (89, "L40S|L4|RTX 6000 Ada"): _Rates(256, 1024, 512, 2048, 2048),
    (89, "RTX 40[6-9]0"): _Rates(256, 512, 256, 2048, 1024),
    (90, "H100|H800|H200|GH200"): _Rates(256, 4096, 2048, 8192, 8192),
    (90, "H20"): _Rates(256, 1024, 512, 2048, 2048),
    (100, "B200|GB200"): _Rates(256, 8192, 4096, 16384, 16384),
    (120, "RTX 50[6-9]0"): _Rates(256, 512, 256, 2048, 1024),
}


def operations_per_cycle(problem: Problem, gpu: Gpu) -> int | None:
    """Returns one SM's rate in the arithmetic that kernels use for the problem, or None if that is unknown."""
    rates = next(
        (
            rates
            for (capability, model), rates in _MODELS.items()
            if capability == gpu.capability and re.search(rf"\b({model})\b", gpu.name)
        ),
        None,
    )
    if rates is None:
        return None
    if problem.dtype == "fp32" or gpu.capability < TENSOR_CORE_CAPABILITY:
        return rates.fp32
    if problem.weights == SPARSE:  # the zeros count as operations
        return 2 * rates.sixteen_bit
    return {"tf32": rates.tf32, "int8": rates.int8, **dict.fromkeys(FP8, rates.fp8)}.get(
        problem.dtype, rates.sixteen_bit
    )
