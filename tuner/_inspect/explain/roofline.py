"""The least time that a problem's arithmetic and its bytes allow on a card."""

from typing import Literal, NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._inspect.explain.peaks import operations_per_cycle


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
    """Works out the problem's roofline. Returns None for a card whose rate is not known."""
    if (per_cycle := operations_per_cycle(problem, gpu)) is None:
        return None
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
