"""When a race may stop before its last round, and how sure its outcome is."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeAlias

# Each entrant's time in each round so far.
Rounds: TypeAlias = Sequence[Sequence[float]]
StoppingRule: TypeAlias = Callable[[Rounds], bool]

_MIN_ROUNDS = 3
# Two entrants whose ratio is known to this share need no more rounds, however close they are.
_PRECISION = 0.005
# The 95th percentiles of Student's t, from one degree of freedom up. The last serves for any more.
_STUDENT = 6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860


def margin(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Returns half the width of the 90% interval of the logarithm of the two entrants' ratio.

    Times are paired by round, so that a drift which both meet cancels. One round gives a factor of e.
    """
    ratios = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    if len(ratios) < 2:
        return 1.0
    return _STUDENT[min(len(ratios) - 1, len(_STUDENT)) - 1] * statistics.stdev(ratios) / math.sqrt(len(ratios))


def never(rounds: Rounds) -> bool:
    return False


def order_is_known(rounds: Rounds) -> bool:
    """For choosing: each entrant is clearly ahead of the next, or too close to it to matter."""
    return _has_enough(rounds) and all(
        margin(faster, slower) <= max(_PRECISION, math.log(statistics.median(slower) / statistics.median(faster)))
        for faster, slower in itertools.pairwise(sorted(rounds, key=statistics.median))
    )


def ratios_are_known(rounds: Rounds) -> bool:
    """For reporting: more rounds would not move any ratio by much."""
    return _has_enough(rounds) and all(margin(*pair) <= _PRECISION for pair in itertools.combinations(rounds, 2))


def _has_enough(rounds: Rounds) -> bool:
    return all(len(times) >= _MIN_ROUNDS for times in rounds)
