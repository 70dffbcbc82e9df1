"""Pieces of plans that every family uses."""

import math
from collections.abc import Iterable

from tuner._core.arguments import ARGUMENTS, EXTRAS
from tuner._core.checksums import CHECKSUM
from tuner._core.hardware import Gpu
from tuner._core.packing import SIDE_ROWS
from tuner._core.plan import STRIDES, Expr, Plan, Precondition, Scalar, Step, TensorMap
from tuner._core.problem import MAX_BATCH, MAX_DIMENSION, Problem
from tuner._kernels.families.normalising import after_pass
from tuner._kernels.families.packed_parts import row_factors, side_table

CHUNK_BYTES = 16  # the widest access
STEP_BYTES = 32  # of K, in one instruction of the tensor cores
MAX_BOX = 256  # along any side of what TMA moves at once
MAX_COUNT = 2**31 - 1
SIZES = (Scalar("i32", "m"), Scalar("i32", "n"), Scalar("i32", "k"))
OUTPUT = (Scalar("pointer", "c"), Scalar("i64", "ldc"))
_MAX_STRIDE_BYTES = 2**39  # inside TMA's 2^40


def stored_shape(problem: Problem, operand: str) -> tuple[Expr, Expr]:
    """An operand's dimensions, contiguous one first."""
    if operand == "a":
        return ("m", "k") if problem.a_mn_major else ("k", "m")
    if operand == "b":
        return ("n", "k") if problem.b_mn_major else ("k", "n")
    return ("div", "n", 2) if problem.is_gated else "n", "m"


def tile_count(rows: int, columns: int) -> Expr:
    return "mul", ("ceil_div", "m", rows), ("ceil_div", "n", columns)


def vector(ld: int, element_bytes: int) -> int:
    """The widest access, in elements, that every row's alignment allows."""
    return math.gcd(ld, CHUNK_BYTES // element_bytes)


def aligned(problem: Problem, operand: str, elements: int) -> list[Precondition]:
    """Every row of the operand starts on a multiple of this many elements, and no two rows overlap."""
    if operand == "b" and problem.is_packed:
        whole_rows = [Precondition("n", multiple_of=SIDE_ROWS)] * bool(problem.experts)
        return [Precondition("b", multiple_of=CHUNK_BYTES), Precondition("k", problem.packing.span), *whole_rows]
    width = problem.out_bytes if operand == "c" else problem.element_bytes
    rules = [
        Precondition(operand, multiple_of=elements * width),
        Precondition(f"ld{operand}", multiple_of=elements, maximum=_MAX_STRIDE_BYTES // width),
        Precondition(("sub", f"ld{operand}", stored_shape(problem, operand)[0])),
    ]
    if problem.batch > 1 or (problem.experts and operand == "b"):
        rules.append(Precondition(f"stride_{operand}", elements, minimum=1, maximum=_MAX_STRIDE_BYTES // width))
    return rules


def whole_vectors(problem: Problem, operand: str, elements: int) -> list[Precondition]:
    """Its rows end on a multiple of this many elements too."""
    return [*aligned(problem, operand, elements), Precondition(stored_shape(problem, operand)[0], multiple_of=elements)]


def extra_arguments(problem: Problem, strides: Iterable[Expr] = STRIDES) -> list[Scalar]:
    """Returns the arguments for EXTRA_PARAMETERS in common/extras.cuh.

    Those that the kernel will not read are zeros.
    """
    if not problem.takes_extras:
        return []
    used: dict[str, Expr] = {name: name for name in (*problem.extra_bytes, *problem.terms)}
    if problem.has_row_factors:
        used["b_scale"] = row_factors(problem)
    if problem.is_bf12:
        used["b_scale"] = side_table(problem)[0]
    if CHECKSUM in problem.terms:  # only an fp8 output has another use for it
        used["amax"] = "amax"
    return [
        *(Scalar("pointer" if ARGUMENTS[name].is_address else "i32", used.get(name, 0)) for name in EXTRAS),
        Scalar("i32", "batch"),
        *(Scalar("i64", stride) for stride in strides),
    ]


def step(
    entry: str,
    problem: Problem,
    gpu: Gpu,
    *,
    blocks: Expr,
    threads: int,
    arguments: Iterable[Scalar | TensorMap],
    cluster: int = 1,
    shared_bytes: int = 0,
    persistent: bool = False,
    strides: Iterable[Expr] = STRIDES,
) -> Step:
    """The extra arguments follow those given. `blocks` is for each product of a batch, unless `persistent`."""
    return Step(
        entry=entry,
        grid=(blocks, "batch" if problem.batch > 1 and not persistent else 1, 1),
        block=(threads, 1, 1),
        cluster=(cluster, 1, 1),
        shared_bytes=shared_bytes,
        arguments=(*arguments, *extra_arguments(problem, strides)),
        dependent_launch=gpu.capability >= 90,
    )


def make_plan(
    problem: Problem, steps: Iterable[Step], preconditions: Iterable[Precondition], workspace_bytes: Expr = 0
) -> Plan:
    """The rules for the sizes and for C are added to those given, and so is a pass for any prologue."""
    steps = tuple(steps)
    sizes = [
        *(Precondition(size, minimum=1, maximum=MAX_DIMENSION) for size in "mnk"),
        Precondition("batch", minimum=1, maximum=MAX_BATCH if problem.batch > 1 else 1),
    ]
    if problem.is_gated:
        sizes.append(Precondition("n", multiple_of=problem.gated_multiple))
    output = whole_vectors(problem, "c", vector(problem.out_n, problem.out_bytes))
    grids = (Precondition(launch.grid[0], minimum=1, maximum=MAX_COUNT) for launch in steps)
    plan = Plan(steps, (*sizes, *preconditions, *output, *grids), workspace_bytes)
    return after_pass(plan) if problem.has_prologue else plan
