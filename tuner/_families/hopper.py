"""The rules of TMA and wgmma, for the families that use them."""

from typing import NamedTuple

from tuner._families.config import Reason
from tuner._families.launch import aligned, stored_shape
from tuner._hardware import HOPPER, Gpu
from tuner._plan import Precondition, TensorMap
from tuner._problem import Problem

SWIZZLE_BYTES = {"32B": 32, "64B": 64, "128B": 128}
TMA_ALIGNMENT = 8  # in elements
BARRIER_BYTES = 16  # for each stage
MAX_CLUSTER = 8
_MAX_BOX = 256


def unsuited(problem: Problem, gpu: Gpu) -> Reason | None:
    if gpu.arch != HOPPER:
        return Reason.ARCHITECTURE
    return Reason.ALIGNMENT if problem.lda % TMA_ALIGNMENT or problem.ldb % TMA_ALIGNMENT else None


def operands_aligned(problem: Problem) -> tuple[Precondition, ...]:
    return *aligned(problem, "a", TMA_ALIGNMENT), *aligned(problem, "b", TMA_ALIGNMENT)


class PanelTile(NamedTuple):
    """An operand's share of a stage, as `PanelTile` in common/tma.cuh lays it out."""

    side: int
    depth: int
    mn_major: bool
    width_bytes: int
    sharers: int = 1

    @property
    def divides(self) -> bool:
        """Whole panels, of which each sharer fetches whole groups of eight rows."""
        contiguous, rows = (self.side, self.depth) if self.mn_major else (self.depth, self.side)
        return (
            self.depth % 16 == 0
            and 2 * contiguous % self.width_bytes == 0
            and rows % (8 * self.sharers) == 0
            and rows // self.sharers <= _MAX_BOX
        )

    def tensor_map(self, problem: Problem, operand: str) -> TensorMap:
        rows = (self.depth if self.mn_major else self.side) // self.sharers
        return panel_map(problem, operand, self.width_bytes, rows)


def panel_map(problem: Problem, operand: str, width_bytes: int, rows: int) -> TensorMap:
    return TensorMap(
        dtype=problem.out_dtype if operand == "c" else problem.dtype,
        address=operand,
        shape=stored_shape(problem, operand),
        stride_bytes=(("mul", f"ld{operand}", 2),),
        box=(width_bytes // 2, rows),
        swizzle_bytes=width_bytes,
    )


def step_cycles(slabs: int, width: int, loaded_rows: int) -> float:
    """For 16 of K: the tensor cores' time, or that of shared memory, which moves four such rows a cycle."""
    return max(slabs * width / 2, (slabs * (64 + width) + 0.75 * loaded_rows) / 4)
