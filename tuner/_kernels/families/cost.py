"""A rough time for a config, from counts alone. It orders the search and is never reported.

The constants here and in each family's `work` were fitted to screening times on an H200.
"""

from typing import NamedTuple

from tuner._core.formats import SPARSE
from tuner._core.hardware import Gpu, ceil_div
from tuner._core.problem import Problem

_LAUNCH_US = 0.7
_FURTHER_LAUNCH_US = 1.0
_CROWDED_LAUNCH_US = 1.0  # when an SM has no room for the next launch to set up beside this one
_CLUSTER_US = 0.2  # wide clusters wait longer for room, and then for their slowest block
_LATENCY_US = 0.6
_QUEUEING_US = 0.25  # added to a load's latency when memory is fully busy
_MEMORY_EFFICIENCY = 0.92
_LOADED_CLOCK = 0.87  # the share of the boost clock that busy tensor cores keep
_FEED_BYTES_PER_CYCLE = 72  # from L2 into one SM
_REREAD_BYTES_PER_CYCLE = 110  # for each SM; second reads of a line get in the way of first ones
_FETCH_CYCLES_PER_BYTE = 0.0033  # bytes from L2 cost power, and so clock, even when they arrive in time
# The share of the SMs that clusters of each size can fill, since none can span GPCs.
_CLUSTER_SMS = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.91}
_SHARPNESS = 4  # of the norm that blends the limits: near a tie, both cost time

# The handicap of a config that can at best match a simpler one.
NO_BETTER = 1.2


class Work(NamedTuple):
    """What one block asks of an SM."""

    blocks: int
    # A step is 32 bytes of K.
    steps: int
    step_cycles: float
    step_bytes: int
    # Its part of what is read from L2, which multicast makes less than what it receives.
    step_l2_bytes: float
    steps_in_flight: float
    tile_cycles: float
    cluster: int = 1
    persistent: bool = False
    # Scales the estimate for effects that are not counted.
    handicap: float = 1.0
    # The plan's other steps, and all that they add to the traffic.
    other_launches: int = 0
    other_bytes: int = 0
    # Whether it does the prologue itself, which otherwise is one more step.
    normalises: bool = False


def usable_sms(gpu: Gpu, cluster: int) -> int:
    return int(gpu.sm_count * _CLUSTER_SMS[cluster])


def roofline_us(problem: Problem, gpu: Gpu) -> float:
    """Estimates the time with no config in mind, which is enough to say which of two problems takes the longer."""
    per_cycle = 256 if problem.dtype == "fp32" else (8192 if gpu.capability >= 90 else 4096) // problem.element_bytes
    per_cycle *= 2 if problem.weights == SPARSE else 1
    flops_per_us = per_cycle * gpu.sm_count * gpu.clock_mhz * _LOADED_CLOCK
    bytes_per_us = gpu.memory_gbps * 1e3 * _MEMORY_EFFICIENCY
    return _LAUNCH_US + _LATENCY_US + max(problem.flops / flops_per_us, sum(problem.touched_bytes) / bytes_per_us)


def estimate_us(work: Work, resident_blocks: int, problem: Problem, gpu: Gpu) -> float:
    turns = ceil_div(work.blocks, max(1, usable_sms(gpu, work.cluster)))
    together = 1 if work.persistent else max(1, min(resident_blocks, turns))
    waves = ceil_div(turns, together)
    cycles_per_us = gpu.clock_mhz * _LOADED_CLOCK

    step_cycles = max(work.step_cycles, work.step_bytes / _FEED_BYTES_PER_CYCLE)
    busy = turns * work.steps * (step_cycles + work.step_l2_bytes * _FETCH_CYCLES_PER_BYTE) / cycles_per_us
    a_bytes, b_bytes, c_bytes = problem.touched_bytes
    reread_bytes = max(0, work.blocks * work.steps * work.step_l2_bytes - a_bytes - b_bytes)
    streaming = (a_bytes + b_bytes + c_bytes) / (gpu.memory_gbps * 1e3 * _MEMORY_EFFICIENCY)
    latency_us = _LATENCY_US + _QUEUEING_US * min(1, streaming / busy)
    waiting = waves * work.steps / work.steps_in_flight * latency_us
    streaming += reread_bytes / (gpu.sm_count * _REREAD_BYTES_PER_CYCLE * cycles_per_us)
    limit: float = (busy**_SHARPNESS + waiting**_SHARPNESS + streaming**_SHARPNESS) ** (1 / _SHARPNESS)
    launch_us = _LAUNCH_US if resident_blocks > together else _CROWDED_LAUNCH_US
    others_us = work.other_launches * _FURTHER_LAUNCH_US + work.other_bytes / (gpu.memory_gbps * 1e3)
    if problem.has_prologue and not work.normalises:
        others_us += _FURTHER_LAUNCH_US + _LATENCY_US + 2 * a_bytes / (gpu.memory_gbps * 1e3)
    launch_us += _CLUSTER_US * (work.cluster > 2)
    return (launch_us + others_us + limit + waves * work.tile_cycles / cycles_per_us) * work.handicap
