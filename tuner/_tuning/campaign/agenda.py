"""Which problem a free card takes next, and for how long it may search."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tuner._core.ranges import Task

DEFAULT_S_PER_PROBLEM = 7.0
_MIN_SEARCH_S = 0.5  # enough to screen what was compiled ahead
# Set-up and races, until some have been timed.
_GUESSED_OVERHEAD_S = 6.0


class Slot(NamedTuple):
    problem: Task
    search_s: float


class Agenda:
    """Tasks go in order of weight, and what the races will not need is shared by the weights' square roots.

    A search's returns diminish, and a plain proportion would starve all but the largest. With no `deadline`, the budget
    is a fixed time for each problem, and every problem is tuned even if that runs out.
    """

    def __init__(
        self,
        weights: Mapping[Task, float],
        deadline: float | None,
        clock: Callable[[], float] = time.monotonic,
        overhead_s: float = _GUESSED_OVERHEAD_S,
    ) -> None:
        self._weights, self._deadline, self._clock = weights, deadline, clock
        self._waiting = sorted(weights, key=weights.__getitem__, reverse=True)
        self._running: dict[Task, tuple[float, float]] = {}
        self._overheads_s = [overhead_s]
        self._spent_s = 0.0
        self._settled = 0

    @property
    def upcoming(self) -> Task | None:
        """Returns the next problem, or None once none waits or fits.

        At least one is tuned, so that reruns get somewhere.
        """
        fits = self._until_deadline_s >= self.overhead_s + _MIN_SEARCH_S or not (self._settled or self._running)
        return self._waiting[0] if self._waiting and fits else None

    def take(self, cards: int = 1) -> Slot | None:
        """`cards` is how many are working through this agenda."""
        if (problem := self.upcoming) is None:
            return None
        now = self._clock()
        if self._deadline is None:
            promised_s = sum(end - start for start, end in self._running.values())
            left_s = DEFAULT_S_PER_PROBLEM * len(self._weights) - self._spent_s - promised_s
        else:
            left_s = cards * self._until_deadline_s - sum(max(0, end - now) for _, end in self._running.values())
        spare_s = left_s - len(self._waiting) * (self.overhead_s + _MIN_SEARCH_S)
        share = math.sqrt(self._weights[problem]) / sum(math.sqrt(self._weights[other]) for other in self._waiting)
        search_s = max(_MIN_SEARCH_S, min(_MIN_SEARCH_S + share * spare_s, self._until_deadline_s - self.overhead_s))
        self._running[self._waiting.pop(0)] = now, now + search_s + self.overhead_s
        return Slot(problem, search_s)

    def settle(self, problem: Task, searched_s: float | None = None) -> None:
        """`searched_s` is None if it ended without a race."""
        took_s = self._clock() - self._running.pop(problem)[0]
        self._spent_s += took_s
        self._settled += 1
        if searched_s is not None:
            self._overheads_s.append(took_s - searched_s)

    def put_back(self, problem: Task) -> None:
        del self._running[problem]
        self._waiting.insert(0, problem)

    @property
    def overhead_s(self) -> float:
        return statistics.median_low(self._overheads_s)

    @property
    def _until_deadline_s(self) -> float:
        return math.inf if self._deadline is None else self._deadline - self._clock()
