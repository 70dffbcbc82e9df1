"""Times a program's step by the wall clock under several arrangements, in turns."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tuner._measure.stopping import margin, order_is_known

# Enough for a step to compile, for `reduce-overhead` to capture it, and for a patch to judge its size of input.
_WARM_UP_CALLS = 3
_TURN_S = 0.25
_MAX_ROUNDS = 9


class Times(NamedTuple):
    """The seconds of one step in each round."""

    rounds_s: list[float]

    @property
    def median_s(self) -> float:
        return statistics.median(self.rounds_s)

    def is_ahead_of(self, other: "Times") -> bool:
        return math.log(other.median_s / self.median_s) > margin(self.rounds_s, other.rounds_s)


def race_steps(step: Callable[[], object], arrangements: Sequence[Callable[[], object]]) -> list[Times]:
    """Calling an arrangement puts the program in that state."""
    calls = 0
    for arrange in arrangements:
        arrange()
        _seconds(step, _WARM_UP_CALLS)
        calls = calls or math.ceil(_TURN_S / _seconds(step, 1))
    times, order = [Times([]) for _ in arrangements], random.Random(0)
    for _ in range(_MAX_ROUNDS):
        for index in order.sample(range(len(times)), len(times)):
            arrangements[index]()
            _seconds(step, math.ceil(calls / 4))  # lets the clock settle
            times[index].rounds_s.append(_seconds(step, calls))
        if order_is_known([own.rounds_s for own in times]):
            break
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
