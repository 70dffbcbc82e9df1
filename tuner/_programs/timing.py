"""Times a program's step by the wall clock under several arrangements, in turns.

A busy host slows a step by tens of percent for a second at a time. So turns are short, times are compared only within
a round, and the median of those ratios counts.
"""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# Enough for a step to compile, for `reduce-overhead` to capture it, and for a patch to judge its size of input.
_WARM_UP_CALLS = 3
_TURN_S = 0.1
# A turn opens with untimed calls, in which the clock settles. A step this long does not need them.
_SETTLED_S = 0.25
# The race looks at its times after this many rounds, and at each doubling: every look is a chance to stop on luck.
_FIRST_LOOK = 6
_MAX_ROUNDS = 24
_TAIL = 0.05
# A speed-up that is known to this share needs no more rounds.
_PRECISION = 0.01


class Speedup(NamedTuple):
    """The median over the rounds, and its interval of at least 90% by the sign test."""

    median: float
    low: float
    high: float

    @property
    def is_known(self) -> bool:
        return self.low > 1 or self.high < 1 or self.high - self.low <= _PRECISION


class Times(NamedTuple):
    """The seconds of one step in each round."""

    rounds_s: list[float]

    @property
    def median_s(self) -> float:
        return statistics.median(self.rounds_s)

    def speedup_over(self, other: "Times") -> Speedup:
        ratios = sorted(theirs / ours for ours, theirs in zip(self.rounds_s, other.rounds_s, strict=True))
        count = len(ratios)
        tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
        outside = max(0, sum(tail <= _TAIL for tail in tails) - 1)
        return Speedup(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def race_steps(
    step: Callable[[], object], arrangements: Sequence[Callable[[], object]], each_s: float | None = None
) -> list[Times]:
    """Calling an arrangement puts the program in that state.

    The race ends once each is known against the first, or with `each_s` once each has been timed for about that long.
    """
    step_s = math.inf
    for arrange in arrangements:
        arrange()
        _seconds(step, _WARM_UP_CALLS - 1)
        step_s = min(step_s, _seconds(step, 1))
    calls = math.ceil(_TURN_S / step_s)
    settling = math.ceil(calls / 4) if step_s < _SETTLED_S else 0
    rounds = max(_FIRST_LOOK, math.ceil(each_s / (calls * step_s))) if each_s else _MAX_ROUNDS
    times, order, look = [Times([]) for _ in arrangements], random.Random(0), _FIRST_LOOK
    for done in range(1, rounds + 1):
        for index in order.sample(range(len(times)), len(times)):
            arrangements[index]()
            for _ in range(settling):
                step()
            times[index].rounds_s.append(_seconds(step, calls))
        if done == look and not each_s:
            if all(own.speedup_over(times[0]).is_known for own in times[1:]):
                break
            look *= 2
    return times


def _seconds(step: Callable[[], object], calls: int) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    _wait()
    return (time.perf_counter() - start) / calls


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
