"""Divides a range into intervals, with as few kernels as give nearly all of the gain."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tuner._core.ranges import Choice, Range, Sample, log_width
from tuner._core.results import Interval
from tuner._tuning.ranges.landscape import Costs, Landscape
from tuner._tuning.ranges.probing import LEAST_GAIN


class _Piece(NamedTuple):
    """A raced M, or the gap between two. `raced` has those Ms."""

    first_m: int
    last_m: int
    raced: tuple[int, ...]
    costs: Costs

    def best(self, allowed: Collection[str]) -> list[str | None]:
        return sorted((key for key in self.costs if key is None or key in allowed), key=self.costs.__getitem__)


def cover(tuned: Range, landscape: Landscape) -> list[Choice]:
    pieces = list(_pieces(tuned, landscape))
    kept = _few_kernels(pieces)
    chosen: list[str | None] = []
    for piece in pieces:
        best = piece.best(kept)[0]
        stays = chosen and chosen[-1] in piece.costs and piece.costs[chosen[-1]] < piece.costs[best] + LEAST_GAIN / 2
        chosen.append(chosen[-1] if stays else best)
    choices = []
    for digest, group in itertools.groupby(zip(chosen, pieces, strict=True), lambda pair: pair[0]):
        own = [piece for _, piece in group]
        interval = Interval(own[0].first_m, own[-1].last_m, "kernel" if digest else "cublaslt")
        choices.append(Choice(interval, _representative(landscape, interval, own, digest, kept)))
    return choices


def _pieces(tuned: Range, landscape: Landscape) -> Iterator[_Piece]:
    """The raced Ms may have been rounded up, so the first piece is stretched and the last ones are cut."""
    ms = landscape.ms
    pieces = [_Piece(tuned.first_m, ms[0], (ms[0],), landscape.at(ms[0]))]
    for smaller_m, larger_m in itertools.pairwise(ms):
        pieces.append(
            _Piece(smaller_m + 1, larger_m - 1, (smaller_m, larger_m), landscape.between(smaller_m, larger_m))
        )
        pieces.append(_Piece(larger_m, larger_m, (larger_m,), landscape.at(larger_m)))
    cut = (piece._replace(last_m=min(piece.last_m, tuned.last_m)) for piece in pieces)
    return (piece for piece in cut if piece.first_m <= piece.last_m)


def _few_kernels(pieces: Sequence[_Piece]) -> set[str]:
    """Drops, one at a time, each kernel that gains too little over the next best on the Ms where it is the best."""
    kept = {key for piece in pieces for key in piece.costs if key}
    while kept:
        gain, digest = min((_gain(pieces, kept, digest), digest) for digest in kept)
        if gain >= LEAST_GAIN:
            break
        kept.remove(digest)
    return kept


def _gain(pieces: Sequence[_Piece], kept: Collection[str], digest: str) -> float:
    total = weight = 0.0
    for piece in pieces:
        if digest in piece.costs and (ranked := piece.best(kept))[0] == digest:
            if len(ranked) == 1:
                return float("inf")
            share = log_width(piece.first_m, piece.last_m)
            total += share * (piece.costs[ranked[1]] - piece.costs[digest])
            weight += share
    return total / weight if weight else 0.0


def _representative(
    landscape: Landscape, interval: Interval, pieces: Sequence[_Piece], digest: str | None, kept: Collection[str]
) -> Sample:
    """Returns the sample whose figures an interval reports, from within it if there is one.

    That is a kernel's weakest. For cuBLASLt it is our best at the largest M, which `--kernels-only` would deploy.
    """
    raced = [
        sample for m in sorted({m for piece in pieces for m in piece.raced}) for sample in landscape.samples[m].values()
    ]
    own = [sample for sample in raced if digest in (None, sample.digest)]
    own = [sample for sample in own if interval.first_m <= sample.m <= interval.last_m] or own
    if digest:
        return min(own, key=lambda sample: (sample.speedup or 0, -sample.m))
    return max(own, key=lambda sample: (sample.m, sample.digest in kept, -landscape.time_us(sample)))
