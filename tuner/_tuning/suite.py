"""Benchmarks a suite: tunes what is missing, then times every winner beside cuBLASLt in a race of its own."""

import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tuner._core.errors import NoKernelError, UnsupportedError
from tuner._core.results import Result
from tuner._tuning.tuner import Tuner
from tuner._workloads.suite import SuiteRow


class BenchRow(NamedTuple):
    """`reason` says why there is no result."""

    row: SuiteRow
    status: Literal["ok", "unsupported", "failed"]
    result: Result | None = None
    reason: str | None = None


class GroupSummary(NamedTuple):
    """The speed-ups are None if no row of the group has one."""

    group: str
    rows: int
    measured: int
    geomean: float | None
    worst: float | None
    best: float | None


def bench_row(tuner: Tuner, row: SuiteRow, *, retune: bool = False) -> BenchRow:
    """The final that chose a winner flatters it a little, so even a fresh one is timed again."""
    try:
        result = tuner.retime(tuner.tune(row.problem, retune=retune).result)
        # A stored winner that has gone wrong is disqualified by now, so asking again searches.
        result = result or tuner.retime(tuner.tune(row.problem).result)
    except UnsupportedError as error:
        return BenchRow(row, "unsupported", reason=str(error))
    except NoKernelError as error:
        return BenchRow(row, "failed", reason=str(error))
    return (
        BenchRow(row, "ok", result) if result else BenchRow(row, "failed", reason="Its winner failed when timed again.")
    )


def summarise_groups(rows: Sequence[BenchRow]) -> list[GroupSummary]:
    summaries = []
    for group in dict.fromkeys(row.row.group for row in rows):
        members = [row.result for row in rows if row.row.group == group]
        speedups = [result.speedup for result in members if result and result.speedup]
        figures = (
            (statistics.geometric_mean(speedups), min(speedups), max(speedups)) if speedups else (None, None, None)
        )
        summaries.append(GroupSummary(group, len(members), len(speedups), *figures))
    return summaries
