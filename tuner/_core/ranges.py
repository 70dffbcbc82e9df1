"""A product at every M in a range, how people spell one, and what tuning it finds."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tuner._core.errors import InputError
from tuner._core.hardware import Gpu
from tuner._core.kernel import Variant
from tuner._core.problem import Problem, parse_dimension, split_shape
from tuner._core.results import Interval, Result, is_ahead

MAX_RANGE_M = 2**24
_DOTS = ".."
_SLICES_PER_DOUBLING = 16


@dataclass(frozen=True)
class Range:
    """`largest` is the problem at the last M."""

    first_m: int
    largest: Problem

    @property
    def last_m(self) -> int:
        return self.largest.m

    def at(self, m: int) -> Problem:
        return replace(self.largest, m=m)

    def __str__(self) -> str:
        return f"{self.first_m}{_DOTS}{self.largest}"


# What is tuned as one piece of work.
Task: TypeAlias = Problem | Range


def largest(task: Task) -> Problem:
    return task.largest if isinstance(task, Range) else task


def invariant_ranges(tasks: Iterable[Task]) -> dict[Problem, Range]:
    """Returns one range for each layer, whose M is zero, that has all of its tasks' Ms. A single M counts from one."""
    spans: dict[Problem, list[int]] = {}
    for task in tasks:
        first_m = task.first_m if isinstance(task, Range) else 1
        spans.setdefault(replace(largest(task), m=0), []).extend((first_m, largest(task).m))
    if (last_m := max((max(ms) for ms in spans.values()), default=0)) > MAX_RANGE_M:
        raise InputError(f"M={last_m} is too large to be invariant. A range may end at {MAX_RANGE_M:,} at the most.")
    return {layer: Range(min(ms), replace(layer, m=max(ms))) for layer, ms in spans.items()}


class Sample(NamedTuple):
    """A kernel's time at one M of a range, beside cuBLASLt's in the same race.

    `is_optional` says that one call of cuBLASLt could be deployed in its place.
    """

    m: int
    variant: Variant
    digest: str
    time_us: float
    cublaslt_us: float | None
    margin: float | None
    is_optional: bool

    @property
    def speedup(self) -> float | None:
        return self.cublaslt_us / self.time_us if self.cublaslt_us else None

    @property
    def is_deployable(self) -> bool:
        return not (self.is_optional and self.speedup) or is_ahead(self.speedup or 1, self.margin)


class Choice(NamedTuple):
    """An interval, and the sample that gives it its kernel and its figures."""

    interval: Interval
    sample: Sample


@dataclass(frozen=True)
class RangeResult:
    """`intervals` are in order of M, and each result among them has its `interval`."""

    gpu: Gpu
    range: Range
    intervals: Sequence[Result]
    samples: Sequence[Sample]
    run_id: int

    def deployed_speedups(self, result: Result) -> dict[int, float]:
        """Returns the speed-up of what one of the intervals deploys, at each M in it that was raced."""
        assert result.interval
        first_m, last_m, backend = result.interval
        inside = [sample for sample in self.samples if first_m <= sample.m <= last_m]
        if backend == "cublaslt":
            return {sample.m: 1.0 for sample in inside} or {first_m: 1.0}
        own = {sample.m: sample.speedup for sample in inside if sample.digest == result.best.digest}
        return {m: speedup for m, speedup in (own or {first_m: result.speedup}).items() if speedup}

    @property
    def entry_bounds(self) -> dict[int, float]:
        """The least speed-up at the first M of each kernel's interval, if that lies between two raced Ms.

        Fewer rows take no longer, so it is cuBLASLt's time at the smaller over the kernel's at the larger.
        """
        bounds = {}
        for result in self.intervals:
            assert result.interval
            first_m, _, backend = result.interval
            own = {x.m: x.time_us for x in self.samples if x.digest == result.best.digest and x.m >= first_m}
            theirs = {x.m: x.cublaslt_us for x in self.samples if x.cublaslt_us and x.m < first_m}
            if backend == "kernel" and own and theirs and first_m not in own:
                bounds[first_m] = theirs[max(theirs)] / own[min(own)]
        return bounds

    @property
    def mean_speedup(self) -> float | None:
        """The geometric mean of what is deployed, with each doubling of M counting equally.

        Between two raced Ms of an interval the speed-up is taken to follow a straight line.
        """
        total = weight = 0.0
        for result in self.intervals:
            if result.interval and (speedups := self.deployed_speedups(result)):
                for first_m, last_m in _slices(result.interval.first_m, result.interval.last_m):
                    share = log_width(first_m, last_m)
                    total += share * math.log(_interpolate(speedups, (first_m + last_m) / 2))
                    weight += share
        return math.exp(total / weight) if weight else None


def _slices(first_m: int, last_m: int) -> Iterator[tuple[int, int]]:
    while first_m <= last_m:
        end = min(last_m, first_m + first_m // _SLICES_PER_DOUBLING)
        yield first_m, end
        first_m = end + 1


def _interpolate(values: Mapping[int, float], m: float) -> float:
    import numpy as np  # slow to load, and most commands do without it

    return float(np.interp(m, sorted(values), [values[raced] for raced in sorted(values)]))


def log_width(first_m: int, last_m: int) -> float:
    """How likely an M that is drawn log-uniformly is to be one of these, up to a factor."""
    return math.log((last_m + 1) / first_m)


def is_range(text: str) -> bool:
    return _DOTS in text


def join_dots(text: str) -> str:
    """Removes any spaces around `..`, which would otherwise separate a list."""
    return _DOTS.join(part.strip() for part in text.split(_DOTS))


def parse_span(text: str, name: str = "M") -> tuple[int, int]:
    """Reads FIRST..LAST, or one number as both."""
    if not is_range(text):
        m = parse_dimension(name, text)
        return m, m
    if not (match := re.fullmatch(r"([^.]+)\.\.([^.]+)", text)):
        raise InputError(f"{text[:40]!r} is not a range. Write its first and last values, such as 1..8192.")
    first, last = parse_dimension(f"The first {name}", match[1]), parse_dimension(f"The last {name}", match[2])
    if first > last:
        raise InputError(f"The range {text} is empty, since it ends before it starts. Write {last}..{first}.")
    if last > MAX_RANGE_M:
        raise InputError(f"The range {text} is too long. A range may end at {MAX_RANGE_M:,} at the most.")
    return first, last


def parse_shape_range(text: str) -> tuple[int, tuple[int, int, int]]:
    """Reads MxNxK, where M may be a range. Returns the first M, and the shape at the last."""
    m, n, k = split_shape(join_dots(text))
    if is_range(n) or is_range(k):
        raise InputError(f"In {text!r}, only M may be a range. Give a --shape for each N and K.")
    first_m, last_m = parse_span(m)
    return first_m, (last_m, parse_dimension("N", n), parse_dimension("K", k))
