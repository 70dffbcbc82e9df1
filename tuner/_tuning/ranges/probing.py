"""Which M of a range to race next: the end of a step, in the gap where most is still to be gained."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tuner._core.ranges import Sample, log_width
from tuner._tuning.ranges.landscape import Landscape

# Gains smaller than this, in the logarithm of a time, are not worth a race or a kernel.
LEAST_GAIN = 0.01
_FAR_BEHIND = 0.1
_FINEST_ROWS = 16
_FINEST_SHARE = 1 / 8


class Probe(NamedTuple):
    """`digest` is a kernel that must be in the race."""

    m: int
    digest: str | None = None


def next_probe(landscape: Landscape, stride: int, done: Collection[Probe]) -> Probe | None:
    gaps = []
    for smaller_m, larger_m in itertools.pairwise(landscape.ms):
        if larger_m - smaller_m > stride:
            hope = sum(min(landscape.at(m).values()) for m in (smaller_m, larger_m)) / 2
            if (loss := min(landscape.between(smaller_m, larger_m).values()) - hope) >= LEAST_GAIN:
                gaps.append((loss * log_width(smaller_m + 1, larger_m - 1), smaller_m, larger_m))
    probes = (probe for _, low, high in sorted(gaps, reverse=True) for probe in _probes(landscape, low, high, stride))
    return next((probe for probe in probes if probe not in done), None)


def leaders(landscape: Landscape, m: int) -> list[Sample]:
    """Returns the kernels that could be deployed at a raced M and are about the fastest there."""
    costs = landscape.at(m)
    limit = min(costs.values()) + LEAST_GAIN
    return [landscape.samples[m][key] for key in sorted(costs, key=costs.__getitem__) if key and costs[key] <= limit]


def _probes(landscape: Landscape, smaller_m: int, larger_m: int, stride: int) -> Iterator[Probe]:
    """Follows each end's leader to the other end of its step, which is where it is weakest or where it stops."""
    steps = landscape.steps
    starts = [(steps.start(x.variant, larger_m, smaller_m), x.digest) for x in leaders(landscape, larger_m)]
    ends = [(steps.end(x.variant, smaller_m, larger_m), x.digest) for x in leaders(landscape, smaller_m)]
    # Within its step a kernel hardly gets quicker, so there is no use in racing it at an M where it is far behind.
    is_far_behind = min(landscape.at(larger_m).values()) - min(landscape.at(smaller_m).values()) > _FAR_BEHIND
    hopeful = [(m, digest) for m, digest in starts if not (m == smaller_m and is_far_behind)]
    reached = [*sorted(hopeful)[:1], *sorted(ends)[-1:]]
    yield from (Probe(m, digest) for m, digest in reached if digest not in landscape.samples.get(m, ()))
    # A leader whose step ends at its own M says nothing about the next one.
    if starts and min(starts)[0] == larger_m:
        yield Probe(larger_m - stride)
    if ends and max(ends)[0] == smaller_m:
        yield Probe(smaller_m + stride)
    if larger_m - smaller_m > max(_FINEST_ROWS, _FINEST_SHARE * smaller_m):
        middle = round((smaller_m + larger_m) / 2 / _FINEST_ROWS) * _FINEST_ROWS
        if smaller_m < middle < larger_m:
            yield Probe(middle)
