"""Which Ms of a layer a table does not cover."""

from collections.abc import Iterable
from dataclasses import replace

from tuner._core.entry import Entry
from tuner._core.problem import MAX_DIMENSION, Problem
from tuner._core.results import describe_span
from tuner._deploy.reach import reach


def uncovered(entries: Iterable[Entry]) -> dict[Problem, list[tuple[int, int]]]:
    """Returns the gaps of each layer, which is a problem with an M of 0, among one card's entries.

    An M is covered if it was raced, or if one of our kernels should win there all the same.
    """
    layers: dict[Problem, list[tuple[int, int]]] = {}
    for entry in entries:
        spans = layers.setdefault(replace(entry.problem, m=0), [])
        spans.append(entry.span or (entry.problem.m, entry.problem.m))
        if entry.backend == "kernel" and entry.vendor and entry.vendor.pick.serves_any_m(entry.problem):
            spans.append(reach(entry))
    return {layer: _gaps(spans) for layer, spans in layers.items()}


def describe_gaps(gaps: Iterable[tuple[int, int]]) -> str:
    return ", ".join(f"{first} and up" if last == MAX_DIMENSION else describe_span(first, last) for first, last in gaps)


def _gaps(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, next_m = [], 1
    for first_m, last_m in [*sorted(spans), (MAX_DIMENSION + 1, 0)]:
        if first_m > next_m:
            gaps.append((next_m, first_m - 1))
        next_m = max(next_m, last_m + 1)
    return gaps
