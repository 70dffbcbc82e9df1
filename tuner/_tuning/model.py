"""A Gaussian process over a fixed set of candidates, which learns how their times stray from the estimates."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner._core.kernel import Knob
from tuner._core.problem import Problem
from tuner._kernels.pruning import Candidate

# Prior standard deviations, in log time, of what candidates can have in common.
_OVERALL = 0.3
_SLOPE = 0.25
_FAMILY = 0.08
_TILING = 0.06
_ONE_KNOB = 0.015
_ALL_KNOBS = 0.04
_NOISE = 0.01
# A surprise beyond this many deviations is a cliff of that one config, and says little about its neighbours.
_MAX_SURPRISE = 3.0
_MAX_OBSERVATIONS = 1000


class Point(NamedTuple):
    family: str
    knobs: Mapping[str, Knob]
    tiling: frozenset[str]
    estimate_us: float

    @staticmethod
    def of(candidate: Candidate, problem: Problem) -> "Point":
        config = candidate.config
        return Point(config.mapping(problem), dict(config.knobs), config.tiling, candidate.estimate_us)


class Model:
    """The factorisation grows by a row as each candidate is chosen, before its time is known.

    So candidates still being compiled already lower the uncertainty around them, and a batch spreads out.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        prior = np.log([point.estimate_us for point in points])
        self._lag = np.minimum(prior - prior.min(), 1.0)
        self._family = np.unique([point.family for point in points], return_inverse=True)[1]
        names = sorted({name for point in points for name in point.knobs}) or [""]
        coordinates = np.array([_coordinates([point.knobs.get(name, 0) for point in points]) for name in names])
        self._coordinates = coordinates.astype(np.float32)
        self._members = [np.flatnonzero(self._family == family) for family in range(self._family.max() + 1)]
        self._blocks = [np.ascontiguousarray(self._coordinates[:, members]) for members in self._members]
        self._is_tiling = [[name in points[members[0]].tiling for name in names] for members in self._members]

        self.mean: NDArray[np.float64] = prior
        alone = _OVERALL**2 + _FAMILY**2 + _TILING**2 + len(names) * _ONE_KNOB**2 + _ALL_KNOBS**2
        self._variance = alone + (_SLOPE * self._lag) ** 2
        self._rows = np.empty((min(len(points), _MAX_OBSERVATIONS), len(points)))
        self._chosen: list[tuple[int, float]] = []
        self._times: dict[int, float | None] = {}
        self._absorbed = 0

    @property
    def deviation(self) -> NDArray[np.float64]:
        deviation: NDArray[np.float64] = np.sqrt(np.maximum(self._variance, 0))
        return deviation

    def choose(self, index: int) -> None:
        count = len(self._chosen)
        if count == len(self._rows):
            return
        pivot = math.sqrt(max(self._variance[index], 0) + _NOISE**2)
        # einsum keeps clear of BLAS, whose threads would spin on the cores that are compiling.
        explained = np.einsum("i,ij->j", self._rows[:count, index], self._rows[:count])
        self._rows[count] = (self._covariance(index) - explained) / pivot
        self._variance -= self._rows[count] ** 2
        self._chosen.append((index, pivot))

    def observe(self, index: int, time_us: float | None) -> None:
        """`None` is a candidate that was pruned or failed; it makes its neighbours a little less attractive."""
        self._times[index] = time_us
        while self._absorbed < len(self._chosen) and self._chosen[self._absorbed][0] in self._times:
            chosen, pivot = self._chosen[self._absorbed]
            time = self._times[chosen]
            surprise = min(1.0, 0.05 / pivot) if time is None else (math.log(time) - self.mean[chosen]) / pivot
            self.mean += self._rows[self._absorbed] * max(-_MAX_SURPRISE, min(_MAX_SURPRISE, surprise))
            self._absorbed += 1

    def _covariance(self, index: int) -> NDArray[np.float64]:
        family = self._family[index]
        distances = np.abs(self._blocks[family] - self._coordinates[:, index, None])
        pattern = _SLOPE**2 * self._lag * self._lag[index]
        pattern[self._members[family]] += (
            _FAMILY**2
            + _TILING**2 * np.exp(-2 * distances[self._is_tiling[family]].sum(axis=0))
            + _ONE_KNOB**2 * np.exp(-distances).sum(axis=0)
            + _ALL_KNOBS**2 * np.exp(-0.7 * distances.sum(axis=0))
        )
        covariance: NDArray[np.float64] = _OVERALL**2 + pattern
        return covariance


def _coordinates(values: Sequence[Knob]) -> list[float]:
    """Doubling a number is one step, as is moving to the next name."""
    names = sorted({value for value in values if isinstance(value, str)})
    return [names.index(value) if isinstance(value, str) else math.log2(value or 0.5) for value in values]
