"""The ways of choosing the next candidate. Each draws from the valid set, and never the same one twice."""

import math
import random
import typing
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tuner._core.kernel import Knob
from tuner._tuning.model import Model, Point

_POOL = 4000  # the best-estimated candidates, which the model covers; the rest follow in order of estimate
_OPTIMISM = 1.5  # in standard deviations
_JITTER = 0.005  # in log time: lets the seed break near-ties

Known: typing.TypeAlias = Mapping[int, float | None]


class Strategy(typing.Protocol):
    """Candidates are named by their index. One is made from the points, a seed, the known times and the past winners,
    which it proposes first.
    """

    def propose(self) -> int: ...

    def observe(self, index: int, time_us: float | None) -> None:
        """None is a candidate that was pruned or failed."""


class Modelled:
    """Opens with each family's best hope, then takes the lowest optimistic time yet untried."""

    def __init__(self, points: Sequence[Point], seed: int, known: Known, proven: Sequence[int]) -> None:
        jitter = np.random.default_rng(seed).normal(0, _JITTER, len(points))
        ranked: list[int] = np.argsort(np.log([point.estimate_us for point in points]) + jitter).tolist()
        leaders = {points[index].family: index for index in reversed(ranked)}
        self._pool = list(dict.fromkeys([*known, *proven, *leaders.values(), *ranked[:_POOL]]))
        self._slots = {index: slot for slot, index in enumerate(self._pool)}
        self._model = Model([points[index] for index in self._pool])
        self._bias = jitter[self._pool]
        hopes = [self._pool[slot] for slot in np.argsort(self._model.mean + self._bias)]
        openers = {points[index].family: index for index in reversed([*proven, *hopes])}.values()
        self._openers = deque(
            index for index in dict.fromkeys([*proven, *filter(set(openers).__contains__, hopes)]) if index not in known
        )
        self._reserve = deque(index for index in ranked if index not in self._slots)
        for index, time_us in known.items():
            self.observe(self._take(index), time_us)

    def propose(self) -> int:
        if self._openers:
            return self._take(self._openers.popleft())
        if np.isfinite(self._bias).any():
            return self._take(self._pool[np.argmin(self._model.mean - _OPTIMISM * self._model.deviation + self._bias)])
        return self._reserve.popleft()

    def observe(self, index: int, time_us: float | None) -> None:
        if (slot := self._slots.get(index)) is not None:
            self._model.observe(slot, time_us)

    def _take(self, index: int) -> int:
        self._bias[self._slots[index]] = np.inf
        self._model.choose(self._slots[index])
        return index


class InOrder:
    """Takes the candidates as the space lists them, or shuffled."""

    def __init__(
        self, points: Sequence[Point], seed: int, known: Known, proven: Sequence[int], *, shuffled: bool
    ) -> None:
        order = random.Random(seed).sample(range(len(points)), len(points)) if shuffled else range(len(points))
        self._waiting = deque(index for index in dict.fromkeys([*proven, *order]) if index not in known)

    def propose(self) -> int:
        return self._waiting.popleft()

    def observe(self, index: int, time_us: float | None) -> None:
        pass


class Tpe:
    """Optuna's TPE draws knobs without regard to constraints, so its draw moves to the nearest untried candidate."""

    def __init__(self, points: Sequence[Point], seed: int, known: Known, proven: Sequence[int]) -> None:
        self._points, self._rng = points, np.random.default_rng(seed)
        self._members: dict[str, list[int]] = {}
        for index, point in enumerate(points):
            self._members.setdefault(point.family, []).append(index)
        self._families = CategoricalDistribution(list(self._members))
        # For each family, its knobs' distributions, and each member's place in them.
        self._knobs = {family: _knob_table(family, [points[x] for x in own]) for family, own in self._members.items()}
        self._is_untried = np.ones(len(points), bool)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        self._openers = deque(index for index in dict.fromkeys(proven) if index not in known)
        self._is_untried[[*known, *self._openers]] = False
        for index, time_us in known.items():
            self.observe(index, time_us)

    def propose(self) -> int:
        if self._openers:
            return self._openers.popleft()
        trial = self._study.ask({"family": self._families})
        by_preference = trial.params["family"], *self._members
        family = next(name for name in by_preference if self._is_untried[self._members[name]].any())
        (distributions, places), members = self._knobs[family], self._members[family]
        distances = np.where(self._is_untried[members], self._rng.uniform(0, 0.01, len(members)), np.inf)
        for column, (name, distribution) in zip(places.T, distributions.items(), strict=True):
            if isinstance(distribution, IntDistribution):
                distances += abs(column - trial.suggest_int(name, 0, distribution.high)) / max(1, distribution.high)
            else:
                distances += column != trial.suggest_categorical(name, distribution.choices)
        self._study.tell(trial, state=TrialState.FAIL)  # it learns of the candidate that is really tried
        index = members[int(distances.argmin())]
        self._is_untried[index] = False
        return index

    def observe(self, index: int, time_us: float | None) -> None:
        family = self._points[index].family
        distributions, places = self._knobs[family]
        own = places[self._members[family].index(index)].tolist()
        params = {"family": family, **dict(zip(distributions, own, strict=True))}
        every: dict[str, BaseDistribution] = {"family": self._families, **distributions}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=every, value=time_us or math.inf))


def _knob_table(
    family: str, points: Sequence[Point]
) -> tuple[dict[str, IntDistribution | CategoricalDistribution], NDArray[np.int64]]:
    """A knob is drawn as its value's place among those listed, so that only numbers have neighbours."""
    listed: dict[str, list[Knob]] = {name: sorted({x.knobs[name] for x in points}) for name in points[0].knobs}
    distributions = {
        f"{family} {name}": IntDistribution(0, len(values) - 1)
        if isinstance(values[0], int)
        else CategoricalDistribution(range(len(values)))
        for name, values in listed.items()
    }
    places = [[values.index(point.knobs[name]) for name, values in listed.items()] for point in points]
    return distributions, np.array(places, np.int64)


STRATEGIES: dict[str, Callable[[Sequence[Point], int, Known, Sequence[int]], Strategy]] = {
    "ours": Modelled,
    "tpe": Tpe,
    "random": partial(InOrder, shuffled=True),
    "exhaustive": partial(InOrder, shuffled=False),
}
