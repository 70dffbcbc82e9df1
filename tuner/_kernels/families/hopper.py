"""The rules of TMA and wgmma, for the families that use them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tuner._core.formats import ELEMENT_BYTES
from tuner._core.hardware import HOPPER, Gpu, ceil_div
from tuner._core.kernel import Knob
from tuner._core.plan import Expr, TensorMap
from tuner._core.problem import Problem
from tuner._kernels.families import packed
from tuner._kernels.families.config import Reason, scales_fit, without_tensor_cores
from tuner._kernels.families.launch import MAX_BOX, STEP_BYTES, stored_shape
from tuner._kernels.families.packed_parts import CODES, row_length
from tuner._kernels.families.repack import LINE_BYTES, Repack, Source, as_multiplied

SWIZZLE_BYTES = {"32B": 32, "64B": 64, "128B": 128}
BARRIER_BYTES = 16  # for each stage
MAX_CLUSTER = 8
_SIDES = {"a": "m", "b": "n"}
_PATTERN_BYTES = 1024  # of the widest swizzle
_GATED_ROWS = 16  # eight of the gate, then eight of up
_MERGED_READS = 1.5  # neighbouring SMs that read a line at the same time often share one request
_STRADDLING_COST = 2.5  # of a row of a box that lies across two cache lines


def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
    return without_tensor_cores(problem, gpu) if gpu.arch == HOPPER else Reason.ARCHITECTURE


def takes(problem: Problem, bk: int, columns: int, swap: int) -> bool:
    """Whether wgmma has this many columns for the type, and they fit any block scales."""
    exists = problem.dtype != "int8" or columns <= 24 or columns % 16 == 0
    return exists and scales_fit(problem, bk, None if swap else columns)


def loop_registers(problem: Problem, slabs: int, columns: int, swap: int, bk: int) -> int:
    """Counts the registers for the tensor cores' short sums, the block scales in hand and on their way, and a packed
    weight's operands.
    """
    scales = 2 * slabs + (columns // 4 if swap else 1)
    operands = packed.registers(problem, slabs, columns, bk) if problem.is_packed and swap else 0
    return problem.promotes * columns // 2 + (problem.scaling == "block") * (2 * scales + 2) + operands


class PanelTile(NamedTuple):
    """An operand's share of a stage, as `PanelTile` in common/ptx/tma.cuh lays it out.

    A packed weight's has its codes, counted in A's elements, and then `side_bytes` of its side table.
    """

    side: int
    depth: int
    element_bytes: int
    mn_major: bool
    gated: bool
    width_bytes: int
    sharers: int
    is_packed: bool = False
    side_bytes: int = 0

    @property
    def bytes(self) -> int:
        panels = self.element_bytes * self.side * self.depth
        return ceil_div(panels + self.side_bytes, _PATTERN_BYTES) * _PATTERN_BYTES if self.is_packed else panels

    @property
    def rows(self) -> int:
        return self.depth if self.mn_major else self.side

    def tensor_maps(self, repack: Repack, operand: str) -> list[TensorMap]:
        problem = repack.seen
        if not self.is_packed:
            return [self._panels(problem, operand, repack.source(operand))]
        row = row_length(problem, self.element_bytes)
        codes = self._panels(problem, operand, Source(CODES, row, row, ("mul", row, "n")))
        bk = self.depth * 8 * self.element_bytes // problem.packing.code_bits
        return [codes, packed.side_map(problem, self.side, bk)] if self.side_bytes else [codes]

    def _panels(self, problem: Problem, operand: str, source: Source) -> TensorMap:
        rows: Expr = self.rows // self.sharers
        if not self.mn_major:
            rows = "min", rows, _SIDES[operand]
        outer = [Dimension(stored_shape(problem, operand)[1], source.ld, rows)]
        if self.gated:
            outer = [
                Dimension(8, source.ld, 8),
                Dimension(2, ("mul", source.ld, ("div", "n", 2)), 2),
                Dimension(("div", "n", _GATED_ROWS), ("mul", source.ld, 8), ("div", rows, _GATED_ROWS)),
            ]
        outer += batch_dimension(problem, source.stride)
        if problem.experts and operand == "b":
            outer.append(Dimension(problem.experts, source.stride, 1))
        return panel_map(problem.dtype, source.address, source.columns, self.width_bytes, outer, self.element_bytes)

    def fetch_cost(self, repack: Repack, operand: str, peers: int, readers: int) -> float:
        """What a step asks of L2, in bytes, when `readers` blocks want them and groups of `peers` multicast."""
        row_bytes = getattr(repack.problem, f"ld{operand}") * self.element_bytes
        straddles = operand not in repack.operands and row_bytes % LINE_BYTES
        narrow = 1 + (128 / self.width_bytes - 1) / 3
        side: int = self.side if self.mn_major else min(self.side, getattr(repack.problem, _SIDES[operand]))
        step_bytes = packed.shrunk(repack.problem, 32) if self.is_packed else 32
        return (
            step_bytes
            * side
            * narrow
            * (_STRADDLING_COST if straddles else 1)
            / max(peers, min(readers, _MERGED_READS))
        )


@lru_cache(maxsize=4096)
def panel_tile(problem: Problem, operand: str, side: int, depth: int, swizzle: str, sharers: int = 1) -> PanelTile:
    """Lays an operand's tile out in the widest panels, up to `swizzle`, that fit its contiguous dimension."""
    mn_major, width = getattr(as_multiplied(problem), f"{operand}_mn_major"), problem.element_bytes
    side_bytes, is_packed = 0, operand == "b" and problem.is_packed
    if is_packed:
        side_bytes, depth = 2 * side * packed.side_lines(problem, depth), max(1, packed.shrunk(problem, depth))
    width_bytes = math.gcd(SWIZZLE_BYTES[swizzle], width * (side if mn_major else depth))
    gated = operand == "b" and problem.is_gated
    return PanelTile(side, depth, width, mn_major, gated, width_bytes, sharers, is_packed, side_bytes)


def share_a_stage(*tiles: PanelTile) -> bool:
    """Whether each is whole panels that start on a swizzle pattern, and each sharer fetches whole groups of rows."""
    pattern_bytes = 8 * max(tile.width_bytes for tile in tiles)
    return all(
        tile.depth * tile.element_bytes % STEP_BYTES == 0
        and tile.width_bytes >= 32
        and tile.bytes % pattern_bytes == 0
        and tile.rows % ((_GATED_ROWS if tile.gated else 8) * tile.sharers) == 0
        and tile.rows // tile.sharers <= MAX_BOX
        for tile in tiles
    )


class Dimension(NamedTuple):
    """One of a tensor map's, other than the contiguous one."""

    size: Expr
    stride: Expr
    box: Expr


def batch_dimension(problem: Problem, stride: Expr) -> list[Dimension]:
    return [Dimension("batch", stride, 1)] if problem.batch > 1 else []


def panel_map(
    dtype: str, address: Expr, columns: Expr, width_bytes: int, outer: Sequence[Dimension], stride_unit_bytes: int
) -> TensorMap:
    return TensorMap(
        dtype=dtype,
        address=address,
        shape=(columns, *(dimension.size for dimension in outer)),
        stride_bytes=tuple(("mul", dimension.stride, stride_unit_bytes) for dimension in outer),
        box=(width_bytes // ELEMENT_BYTES[dtype], *(dimension.box for dimension in outer)),
        swizzle_bytes=width_bytes,
    )


def loaded_rows(problem: Problem, rows: int, columns: int) -> int:
    """Counts the rows of 32 bytes that one step loads. A packed weight is on the side of the `rows`."""
    return (packed.shrunk(problem, rows) if problem.is_packed else rows) + columns


def step_cycles(problem: Problem, slabs: int, rows: int, columns: int, warpgroups: int) -> float:
    """Estimates one step: the tensor cores' time, or that of shared memory, which moves four rows of it a cycle."""
    loaded = loaded_rows(problem, rows, columns)
    if problem.is_packed:
        return packed.step_cycles(problem, slabs, columns, loaded, warpgroups)
    return max(slabs * columns / 2, (slabs * (64 + columns) + 0.75 * loaded) / 4)


def tile_constants(a: PanelTile, b: PanelTile, bk: int, slabs: int, columns: int) -> dict[str, Knob]:
    """Returns the constants that common/operands.cuh reads."""
    batch_k = packed.batch_k(bk, slabs * columns // 2)
    return {"wgmma_n": columns, "a_width": a.width_bytes, "b_width": b.width_bytes, "batch_k": batch_k}
