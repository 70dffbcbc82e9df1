"""Turns the counts of a program's products into a workload."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace

from tuner._core.problem import Problem
from tuner._core.ranges import MAX_RANGE_M
from tuner._core.results import describe_span
from tuner._workloads.workload import UNGROUPED, Demand

# A layer that ran at more Ms than this is taken to run at any between them.
_MOST_POINTS = 4


def demands_of(counts: Mapping[Problem, int]) -> list[Demand]:
    """Returns those with most arithmetic first."""
    layers: dict[Problem, dict[int, int]] = {}
    for problem, calls in counts.items():
        layers.setdefault(replace(problem, m=0), {})[problem.m] = calls
    weighed = []
    for layer, calls_at in layers.items():
        varies = len(calls_at) > _MOST_POINTS and max(calls_at) <= MAX_RANGE_M
        for ms in [sorted(calls_at)] if varies else [[m] for m in calls_at]:
            groups = Counter({UNGROUPED: sum(calls_at[m] for m in ms)})
            demand = Demand(replace(layer, m=ms[-1]), groups, first_m=ms[0] if varies else None)
            weighed.append((sum(calls_at[m] * replace(layer, m=m).flops for m in ms), demand))
    return [demand for _, demand in sorted(weighed, key=lambda pair: -pair[0])]


def workload_csv(demands: Sequence[Demand]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, [*(field.name for field in fields(Problem)), "count"])
    writer.writeheader()
    for demand in demands:
        m = describe_span(demand.first_m or demand.problem.m, demand.problem.m)
        writer.writerow(asdict(demand.problem) | {"m": m, "count": demand.calls})
    return text.getvalue()
