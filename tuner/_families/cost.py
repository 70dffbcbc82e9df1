"""A rough time for a config, from counts alone. It orders the search and is never reported."""

from typing import NamedTuple

from tuner._hardware import Gpu, ceil_div
from tuner._problem import Problem

_LAUNCH_US = 1.3
_CROWDED_LAUNCH_US = 1.6  # when an SM has no room for the next launch to set up beside this one
_MEMORY_LATENCY_US = 0.55
_MEMORY_EFFICIENCY = 0.92
_LOADED_CLOCK = 0.87  # the share of the boost clock that busy tensor cores keep
_FEED_BYTES_PER_CYCLE = 56  # from L2 into one SM
_FETCH_CYCLES_PER_BYTE = 0.002  # bytes from L2 cost power, and so clock, even when they arrive in time
_WIDE_CLUSTER_SMS = 0.91  # clusters cannot span GPCs, so those above two blocks leave SMs idle
_SHARPNESS = 5  # of the norm that blends the limits: near a tie, both cost time


class Work(NamedTuple):
    """What one block asks of an SM."""

    blocks: int
    # A step is 16 of K.
    steps: int
    step_cycles: float
    step_bytes: float
    steps_in_flight: float
    tile_cycles: float
    cluster: int = 1
    persistent: bool = False
    # Scales the estimate for effects that are not counted.
    handicap: float = 1.0
    # The plan's other steps, and all that they add to the traffic.
    other_launches: int = 0
    other_bytes: int = 0


def usable_sms(gpu: Gpu, cluster: int) -> int:
    return int(gpu.sm_count * _WIDE_CLUSTER_SMS) if cluster > 2 else gpu.sm_count


def estimate_us(work: Work, resident_blocks: int, problem: Problem, gpu: Gpu) -> float:
    turns = ceil_div(work.blocks, max(1, usable_sms(gpu, work.cluster)))
    together = 1 if work.persistent else max(1, min(resident_blocks, turns))
    waves = ceil_div(turns, together)
    cycles_per_us = gpu.clock_mhz * _LOADED_CLOCK

    step_cycles = max(work.step_cycles, work.step_bytes / _FEED_BYTES_PER_CYCLE)
    busy = turns * work.steps * (step_cycles + work.step_bytes * _FETCH_CYCLES_PER_BYTE) / cycles_per_us
    waiting = waves * work.steps / work.steps_in_flight * _MEMORY_LATENCY_US
    streaming = sum(problem.operand_bytes) / (gpu.memory_gbps * 1e3 * _MEMORY_EFFICIENCY)
    limit: float = (busy**_SHARPNESS + waiting**_SHARPNESS + streaming**_SHARPNESS) ** (1 / _SHARPNESS)
    launch_us = _LAUNCH_US if resident_blocks > together else _CROWDED_LAUNCH_US
    others_us = work.other_launches * _CROWDED_LAUNCH_US + work.other_bytes / (gpu.memory_gbps * 1e3)
    return (launch_us + others_us + limit + waves * work.tile_cycles / cycles_per_us) * work.handicap
