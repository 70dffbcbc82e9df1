"""Where a plan finds the parts of a packed weight."""

import math

from tuner._core.packing import HEADER_BYTES, SIDE_ROWS
from tuner._core.plan import Expr
from tuner._core.problem import Problem

CODES: Expr = "add", "b", HEADER_BYTES


def row_length(problem: Problem, unit_bytes: int) -> Expr:
    """Returns the length of a row of codes, in units of this many bytes."""
    common = math.gcd(bits := problem.packing.code_bits, 8 * unit_bytes)
    parts: Expr = "div", "k", 8 * unit_bytes // common
    return parts if bits == common else ("mul", parts, bits // common)


def side_table(problem: Problem) -> tuple[Expr, Expr, Expr]:
    """Returns its address, the words in a line, and the count of lines."""
    packing = problem.packing
    rows: Expr = ("mul", "n", problem.experts) if problem.experts else "n"
    return (
        ("add", CODES, ("mul", rows, row_length(problem, 1))),
        ("mul", ("ceil_div", rows, SIDE_ROWS), SIDE_ROWS),
        ("mul", ("div", "k", packing.span), packing.lines_per_span),
    )


def row_factors(problem: Problem) -> Expr:
    address, pitch, lines = side_table(problem)
    return "add", address, ("mul", ("mul", pitch, 2), lines)
