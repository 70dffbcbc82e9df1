"""Any workload as a benchmark suite: a row for each problem of each group."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner._core.errors import InputError
from tuner._core.problem import Problem
from tuner._workloads.workload import Workload


class SuiteRow(NamedTuple):
    """The problem is well-formed, but there may be no kernel for it."""

    group: str
    problem: Problem


def suite_rows(workload: Workload, groups: Sequence[str] = ()) -> list[SuiteRow]:
    """The rows of the named groups, or all of them, in the file's order."""
    present = {group.casefold() for group in workload.groups}
    for group in groups:
        if group.casefold() not in present:
            raise InputError(f"The suite has no group {group!r}. Its groups: {', '.join(workload.groups)}.")
    wanted = {group.casefold() for group in groups} or present
    return [SuiteRow(group, problem) for group, problem in workload.rows if group.casefold() in wanted]
