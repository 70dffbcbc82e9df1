"""How a stored kernel fills the card."""

import math
from typing import NamedTuple

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Kernel, dense_symbols
from tuner._core.plan import evaluate
from tuner._core.problem import Problem
from tuner._kernels.families import FAMILIES
from tuner._kernels.families.schedule import tile_rows


class Occupancy(NamedTuple):
    """`limiters` are what stops an SM from holding more than `resident_blocks`.

    `waves` is the tiles over what the blocks can work on at once. `wasted_area` is the share of the tiles' area that
    lies beyond the product's edges, or is made twice there. A user's kernel has a tile for each block, of unknown area.
    """

    threads: int
    resident_blocks: int
    limiters: list[str]
    occupancy: float
    blocks: int
    tiles: int
    waves: float
    wasted_area: float | None
    launches: list[str]
    workspace_bytes: int


def occupancy(kernel: Kernel, problem: Problem, gpu: Gpu) -> Occupancy:
    config, resources, symbols = kernel.variant.config, kernel.resources, dense_symbols(problem, gpu.sm_count)
    step = kernel.plan.main_step
    threads, blocks = math.prod(step.block), math.prod(evaluate(side, symbols) for side in step.grid)
    limits = gpu.block_limits(threads, resources.registers, resources.shared_bytes)
    resident, tiles, wasted_area = min(limits.values()), blocks, None
    if kernel.variant.family in FAMILIES:
        bm, bn = int(config["bm"]), int(config["bn"])
        tiles = tile_rows(problem, bm) * ceil_div(problem.n, bn)
        wasted_area = 1 - problem.batch * problem.m * problem.n / (tiles * bm * bn)
    persistent = kernel.variant.family == "wgmma" and config.get("cluster_k", 1) == 1
    return Occupancy(
        threads=threads,
        resident_blocks=resident,
        limiters=[name for name, limit in limits.items() if limit == resident],
        occupancy=resident * threads / gpu.threads_per_sm,
        blocks=blocks,
        tiles=tiles,
        waves=tiles / gpu.sm_count if persistent else blocks / (gpu.sm_count * resident),
        wasted_area=wasted_area,
        launches=[step.entry for step in kernel.plan.steps],
        workspace_bytes=evaluate(kernel.plan.workspace_bytes, symbols),
    )
