"""Which products can be checked by checksums, and how a checked kernel reports the rows that are off."""

import struct
from typing import NamedTuple

from tuner._core.plan import Expr, evaluate
from tuner._core.problem import Problem

# The term of the epilogue. It is no part of a stored problem: a winner is built again with it.
CHECKSUM = "checksum"
REPORT_BYTES = 256
# A pair of floats for each row, in whole runs of 32.
PAIRS_BYTES: Expr = "mul", ("ceil_div", "m", 32), 32 * 8
_ALARM = struct.Struct("If")
_SHOWN_ROWS = 8


class Alarms(NamedTuple):
    """`rows` has the first few, each with how many times its allowance it was off by."""

    total: int
    rows: list[tuple[int, float]]

    @staticmethod
    def of(report: bytes) -> "Alarms":
        (total, _), *rows = _ALARM.iter_unpack(report)
        return Alarms(total, rows[:total])

    @property
    def distinct_rows(self) -> list[int]:
        return sorted({row for row, _ in self.rows})

    def __str__(self) -> str:
        rows = self.distinct_rows
        listed = ", ".join(map(str, rows[:_SHOWN_ROWS])) + " and others" * (len(rows) > _SHOWN_ROWS)
        count = f"{self.total:,} checksums were" if self.total > 1 else "1 checksum was"
        return f"{count} off, in row{'s' * (len(rows) > 1)} {listed}"


def cleared_bytes(problem: Problem) -> int:
    """The workspace ends with the rows' checksums, what those should be, and the report. Its owner clears these once.

    A call only adds to the report, and leaves the others clear.
    """
    return 2 * evaluate(PAIRS_BYTES, {"m": problem.m}) + REPORT_BYTES


def why_uncheckable(problem: Problem) -> str | None:
    faults = {
        f"{problem.dtype} operands": problem.element_bytes != 2,
        f"{problem.weights} weights": problem.is_packed,
        "experts": problem.experts,
        "a batch": problem.batch > 1,
        "a prologue": problem.has_prologue,
        "an fp8 output": problem.out_bytes == 1,
    }
    return next((f"Checksums do not cover {name}." for name, applies in faults.items() if applies), None)
