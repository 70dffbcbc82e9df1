"""The least time that a problem's arithmetic and its bytes allow on a card."""

from typing import Literal, NamedTuple

from tuner._formats import SPARSE
from tuner._hardware import TENSOR_CORE_CAPABILITY, Gpu
from tuner._problem import Problem

# Operations in one cycle of an SM, from NVIDIA's figures for the card that typifies each architecture: on the tensor
# cores with dense 16-bit operands and fp32 sums, and on the CUDA cores in fp32.
_RATES = {
    75: (1024, 128),
    80: (2048, 128),
    86: (1024, 256),
    89: (1024, 256),
    90: (4096, 256),
    100: (8192, 256),
    120: (512, 256),
}


class Roofline(NamedTuple):
    """Intensities are operations for each byte. The peaks are at the card's top clocks, which it may not keep up."""

    intensity: float
    balance: float
    bound: Literal["memory", "arithmetic"]
    per_cycle: int
    peak_tflops: float
    peak_gbps: int
    least_us: float


def roofline(problem: Problem, gpu: Gpu) -> Roofline | None:
    """None for an architecture whose rate is not known."""
    if gpu.capability not in _RATES:
        return None
    tensor, scalar = _RATES[gpu.capability]
    on_cuda_cores = problem.dtype == "fp32" or gpu.capability < TENSOR_CORE_CAPABILITY
    per_cycle = scalar if on_cuda_cores else 2 * tensor // problem.element_bytes
    per_cycle *= 2 if problem.weights == SPARSE else 1  # the zeros count as operations
    peak_tflops = per_cycle * gpu.sm_count * gpu.clock_mhz / 1e6
    arithmetic_us, memory_us = problem.flops / peak_tflops / 1e6, problem.moved_bytes / gpu.memory_gbps / 1e3
    return Roofline(
        intensity=problem.flops / problem.moved_bytes,
        balance=1e3 * peak_tflops / gpu.memory_gbps,
        bound="memory" if memory_us > arithmetic_us else "arithmetic",
        per_cycle=per_cycle,
        peak_tflops=peak_tflops,
        peak_gbps=gpu.memory_gbps,
        least_us=max(arithmetic_us, memory_us),
    )
