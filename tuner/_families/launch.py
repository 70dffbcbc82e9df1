"""Pieces of plans that every family uses."""

from collections.abc import Iterable

from tuner._hardware import Gpu
from tuner._plan import Expr, Plan, Precondition, Scalar, Step, TensorMap
from tuner._problem import ELEMENT_BYTES, MAX_DIMENSION, Problem

SIZES = (Scalar("i32", "m"), Scalar("i32", "n"), Scalar("i32", "k"))
_MAX_BLOCKS = 2**31 - 1
_MAX_STRIDE = 2**38  # in elements, inside TMA's 2^40 bytes


def stored_shape(problem: Problem, operand: str) -> tuple[str, str]:
    """The symbols of an operand's dimensions, contiguous one first."""
    if operand == "a":
        return ("m", "k") if problem.a_mn_major else ("k", "m")
    if operand == "b":
        return ("n", "k") if problem.b_mn_major else ("k", "n")
    return "n", "m"


def tile_count(rows: int, columns: int) -> Expr:
    return "mul", ("ceil_div", "m", rows), ("ceil_div", "n", columns)


def aligned(problem: Problem, operand: str, elements: int) -> tuple[Precondition, ...]:
    """Every row of the operand starts on a multiple of this many elements, and no two rows overlap."""
    width = ELEMENT_BYTES[problem.out_dtype if operand == "c" else problem.dtype]
    return (
        Precondition(operand, multiple_of=elements * width),
        Precondition(f"ld{operand}", multiple_of=elements, maximum=_MAX_STRIDE),
        Precondition(("sub", f"ld{operand}", stored_shape(problem, operand)[0])),
    )


def stores_pairs(problem: Problem) -> bool:
    """Whether a kernel that writes C from registers can write four bytes at a time."""
    return problem.ldc % 2 == 0


def single_launch(
    gpu: Gpu,
    *,
    blocks: Expr,
    threads: int,
    cluster: int,
    shared_bytes: int,
    arguments: Iterable[Scalar | TensorMap],
    preconditions: Iterable[Precondition],
) -> Plan:
    step = Step(
        entry="gemm",
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        cluster=(cluster, 1, 1),
        shared_bytes=shared_bytes,
        arguments=tuple(arguments),
        dependent_launch=gpu.capability >= 90,
    )
    in_range = (
        *(Precondition(size, minimum=1, maximum=MAX_DIMENSION) for size in "mnk"),
        Precondition("batch", minimum=1, maximum=1),
        Precondition(blocks, minimum=1, maximum=_MAX_BLOCKS),
    )
    return Plan((step,), (*in_range, *preconditions))
