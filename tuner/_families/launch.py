"""Pieces of plans that every family uses."""

import math
from collections.abc import Iterable

from tuner._hardware import Gpu
from tuner._plan import Expr, Plan, Precondition, Scalar, Step, TensorMap
from tuner._problem import ELEMENT_BYTES, MAX_DIMENSION, Problem

CHUNK = 8  # elements in 16 bytes
MAX_COUNT = 2**31 - 1
SIZES = (Scalar("i32", "m"), Scalar("i32", "n"), Scalar("i32", "k"))
OUTPUT = (Scalar("pointer", "c"), Scalar("i64", "ldc"))
_PLAIN_ARGUMENTS = (*(Scalar("pointer", x) for x in "abc"), *SIZES, *(Scalar("i64", f"ld{x}") for x in "abc"))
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


def vector(ld: int) -> int:
    """The widest access, in elements, that every row's alignment allows."""
    return math.gcd(ld, CHUNK)


def aligned(problem: Problem, operand: str, elements: int) -> tuple[Precondition, ...]:
    """Every row of the operand starts on a multiple of this many elements, and no two rows overlap."""
    width = ELEMENT_BYTES[problem.out_dtype if operand == "c" else problem.dtype]
    return (
        Precondition(operand, multiple_of=elements * width),
        Precondition(f"ld{operand}", multiple_of=elements, maximum=_MAX_STRIDE),
        Precondition(("sub", f"ld{operand}", stored_shape(problem, operand)[0])),
    )


def output_aligned(problem: Problem) -> tuple[Precondition, ...]:
    """C's rows start and end on whole vectors."""
    return *aligned(problem, "c", vector(problem.n)), Precondition("n", multiple_of=vector(problem.n))


def step(
    entry: str,
    gpu: Gpu,
    *,
    blocks: Expr,
    threads: int,
    arguments: Iterable[Scalar | TensorMap],
    cluster: int = 1,
    shared_bytes: int = 0,
) -> Step:
    return Step(
        entry=entry,
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        cluster=(cluster, 1, 1),
        shared_bytes=shared_bytes,
        arguments=tuple(arguments),
        dependent_launch=gpu.capability >= 90,
    )


def make_plan(steps: Iterable[Step], preconditions: Iterable[Precondition], workspace_bytes: Expr = 0) -> Plan:
    steps = tuple(steps)
    sizes = (
        *(Precondition(size, minimum=1, maximum=MAX_DIMENSION) for size in "mnk"),
        Precondition("batch", minimum=1, maximum=1),
    )
    grids = (Precondition(launch.grid[0], minimum=1, maximum=MAX_COUNT) for launch in steps)
    return Plan(steps, (*sizes, *preconditions, *grids), workspace_bytes)


def plain_plan(
    problem: Problem, gpu: Gpu, *, blocks: Expr, threads: int, shared_bytes: int, rules: Iterable[Precondition]
) -> Plan:
    """One launch, which takes pointers, sizes and strides. `rules` are those of A and B."""
    gemm = step("gemm", gpu, blocks=blocks, threads=threads, shared_bytes=shared_bytes, arguments=_PLAIN_ARGUMENTS)
    return make_plan([gemm], (*rules, *output_aligned(problem)))
