"""The rules of TMA and wgmma, for the families that use them."""

import math
from functools import lru_cache
from typing import NamedTuple

from tuner._families.config import Reason
from tuner._families.launch import stored_shape
from tuner._families.repack import LINE, Repack, Source
from tuner._hardware import HOPPER, Gpu
from tuner._plan import Expr, TensorMap
from tuner._problem import Problem

SWIZZLE_BYTES = {"32B": 32, "64B": 64, "128B": 128}
BARRIER_BYTES = 16  # for each stage
MAX_CLUSTER = 8
_MAX_BOX = 256
_SIDES = {"a": "m", "b": "n"}
_REPACK_MEMORY_SHARE = 1 / 32
_MERGED_READS = 1.5  # neighbouring SMs that read a line at the same time often share one request
_STRADDLING_COST = 2.5  # of a row of a box that lies across two cache lines


def unsuited(problem: Problem, gpu: Gpu) -> Reason | None:
    return None if gpu.arch == HOPPER else Reason.ARCHITECTURE


def too_large(repack: Repack, gpu: Gpu) -> bool:
    return repack.copied_bytes > gpu.memory_bytes * _REPACK_MEMORY_SHARE


class PanelTile(NamedTuple):
    """An operand's share of a stage, as `PanelTile` in common/tma.cuh lays it out."""

    side: int
    depth: int
    mn_major: bool
    width_bytes: int
    sharers: int

    @property
    def bytes(self) -> int:
        return 2 * self.side * self.depth

    @property
    def rows(self) -> int:
        return self.depth if self.mn_major else self.side

    def tensor_map(self, repack: Repack, operand: str) -> TensorMap:
        rows: Expr = self.rows // self.sharers
        if not self.mn_major:
            rows = "min", rows, _SIDES[operand]
        return panel_map(repack.problem, operand, repack.source(operand), self.width_bytes, rows)

    def fetch_cost(self, repack: Repack, operand: str, peers: int, readers: int) -> float:
        """What 16 of K ask of L2, in bytes, when `readers` blocks want them and groups of `peers` multicast."""
        straddles = operand not in repack.operands and getattr(repack.problem, f"ld{operand}") % LINE
        narrow = 1 + (128 / self.width_bytes - 1) / 3
        side: int = self.side if self.mn_major else min(self.side, getattr(repack.problem, _SIDES[operand]))
        return 32 * side * narrow * (_STRADDLING_COST if straddles else 1) / max(peers, min(readers, _MERGED_READS))


@lru_cache(maxsize=4096)
def panel_tile(side: int, depth: int, mn_major: bool, swizzle: str, sharers: int = 1) -> PanelTile:
    """With the widest panels, up to `swizzle`, that fit its contiguous dimension."""
    width_bytes = math.gcd(SWIZZLE_BYTES[swizzle], 2 * (side if mn_major else depth))
    return PanelTile(side, depth, mn_major, width_bytes, sharers)


def share_a_stage(*tiles: PanelTile) -> bool:
    """Whether each is whole panels that start on a swizzle pattern, and each sharer fetches whole eights of rows."""
    pattern_bytes = 8 * max(tile.width_bytes for tile in tiles)
    return all(
        tile.depth % 16 == 0
        and tile.width_bytes >= 32
        and tile.bytes % pattern_bytes == 0
        and tile.rows % (8 * tile.sharers) == 0
        and tile.rows // tile.sharers <= _MAX_BOX
        for tile in tiles
    )


def panel_map(problem: Problem, operand: str, source: Source, width_bytes: int, rows: Expr) -> TensorMap:
    return TensorMap(
        dtype=problem.out_dtype if operand == "c" else problem.dtype,
        address=source.address,
        shape=(source.columns, stored_shape(problem, operand)[1]),
        stride_bytes=(("mul", source.ld, 2),),
        box=(width_bytes // 2, rows),
        swizzle_bytes=width_bytes,
    )


def step_cycles(slabs: int, width: int, loaded_rows: int) -> float:
    """For 16 of K: the tensor cores' time, or that of shared memory, which moves four such rows a cycle."""
    return max(slabs * width / 2, (slabs * (64 + width) + 0.75 * loaded_rows) / 4)
