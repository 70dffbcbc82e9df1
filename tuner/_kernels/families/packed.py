"""The rules of a packed weight on wgmma's 64-row side. common/weights/packed_tile.cuh is the other half."""

from tuner._core.formats import SPARSE
from tuner._core.hardware import ceil_div
from tuner._core.plan import Expr, TensorMap
from tuner._core.problem import Problem
from tuner._kernels.families.launch import MAX_BOX
from tuner._kernels.families.packed_parts import side_table

_LEAST_BATCH_K = 32
_BF12_REGISTERS = 22  # for a slab: 64 of K in codes, and each of two rows' scale and next correction
_EXPOSED_CYCLES = 4  # of a slab's dequantising, even beside the widest products


def shrunk(problem: Problem, size: int) -> int:
    """Scales a size of A's down to that of as many codes."""
    return size * problem.packing.code_bits // (8 * problem.element_bytes)


def side_lines(problem: Problem, bk: int) -> int:
    return ceil_div(bk, problem.packing.span) * problem.packing.lines_per_span


def side_map(problem: Problem, rows: int, bk: int) -> TensorMap:
    """A gated tile's lines have its gate rows, then its up rows."""
    address, pitch, lines = side_table(problem)
    line_bytes: Expr = "mul", pitch, 2
    shape: list[Expr] = ["n" if problem.experts else pitch, lines]
    strides: list[Expr] = [line_bytes]
    box: list[Expr] = [rows, side_lines(problem, bk)]
    if problem.is_gated:
        shape[:1], strides[:0], box[:1] = [("div", "n", 2), 2], ["n"], [rows // 2, 2]
    if problem.experts:
        shape, strides, box = [*shape, problem.experts], [*strides, ("mul", "n", 2)], [*box, 1]
    return TensorMap("bf16", address, tuple(shape), tuple(strides), tuple(box), 0)


def fits(problem: Problem, rows: int, bk: int, a_width_bytes: int) -> bool:
    """A stage is an even number of batches, and whole groups or a whole part of one. Promoted sums need whole ones."""
    span = problem.packing.span
    whole_groups = bk % span == 0 or (span % bk == 0 and not problem.promotes)
    # A sparse instruction reads 64 bytes of each row of A.
    wide_enough = problem.weights != SPARSE or a_width_bytes >= 64
    return rows <= MAX_BOX and bk % (2 * _LEAST_BATCH_K) == 0 and whole_groups and wide_enough


def batch_k(bk: int, sums: int) -> int:
    """The K that is dequantised at a time, where a thread has this many sums. Longer batches have fewer waits."""
    return 2 * _LEAST_BATCH_K if bk % (4 * _LEAST_BATCH_K) == 0 and sums <= 64 else _LEAST_BATCH_K


def registers(problem: Problem, slabs: int, columns: int, bk: int) -> int:
    """Counts the registers that a packed weight takes on its way to the tensor cores."""
    if problem.weights == SPARSE:
        return 4 * slabs
    if problem.promotes:
        return problem.group_size // 8 * (1 + (bk * slabs > problem.group_size)) + 8
    return slabs * (batch_k(bk, slabs * columns // 2) // 2 + (_BF12_REGISTERS if problem.is_bf12 else 6))


def step_cycles(problem: Problem, slabs: int, columns: int, loaded_rows: float, warpgroups: int) -> float:
    """Estimates 32 bytes of A's K: the time of the tensor cores, of shared memory, or of the dequantising.

    The fewer `warpgroups` share an SM, the less of their latency is hidden.
    """
    if problem.weights == SPARSE:
        return max(slabs * columns / 4, (slabs * (40 + columns) + 0.75 * loaded_rows) / 4, 10 * slabs)
    one_instruction = problem.dtype == "bf16" and not (problem.zero_points or problem.is_fp4 or problem.is_bf12)
    dequantising = 25 + 0.58 * columns if problem.promotes else (20 if one_instruction else 28) + 0.28 * columns
    return slabs * max(columns / 2 + _EXPOSED_CYCLES, dequantising + 11 / warpgroups**2)
