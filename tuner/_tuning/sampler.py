"""An Optuna study over an enumerated set of valid candidates.

Optuna's own samplers draw knobs one by one, so in a space that is mostly invalid they spend nearly all
their trials on invalid or repeated points. Here the only parameter is an index into the valid set.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner._tuning.model import Model, Point

_POOL = 4000  # the best-estimated candidates, which the model covers; the rest follow in order of estimate
_OPTIMISM = 1.5  # in standard deviations
_JITTER = 0.005  # in log time: lets the seed break near-ties


class ValidSetSampler(optuna.samplers.BaseSampler):
    """Opens with past winners and each family's best hope, then takes the lowest optimistic time yet untried."""

    def __init__(
        self, points: Sequence[Point], seed: int, known: Mapping[int, float | None], proven: Sequence[int]
    ) -> None:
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
        self._drawn: dict[int, int] = {}
        for index, time_us in known.items():
            self._take(index)
            self._model.observe(self._slots[index], time_us)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self._openers:
            index = self._take(self._openers.popleft())
        elif np.isfinite(self._bias).any():
            index = self._take(self._pool[np.argmin(self._model.mean - _OPTIMISM * self._model.deviation + self._bias)])
        else:
            index = self._reserve.popleft()
        self._drawn[trial.number] = index

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        slot = self._slots.get(self._drawn[trial.number])
        if slot is not None:
            self._model.observe(slot, values[0] if values else None)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        return self._drawn[trial.number]

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def _take(self, index: int) -> int:
        self._bias[self._slots[index]] = np.inf
        self._model.choose(self._slots[index])
        return index


class Study:
    """Hands out each candidate's index once. Any number may be out at a time.

    `known` has the times from an interrupted search, and the `proven` candidates are handed out first.
    The study lives in memory: the database is the record.
    """

    def __init__(
        self,
        points: Sequence[Point],
        seed: int,
        known: Mapping[int, float | None] | None = None,
        proven: Sequence[int] = (),
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(sampler=ValidSetSampler(points, seed, known or {}, proven))
        self._distribution = IntDistribution(0, len(points) - 1)
        self._running: dict[int, optuna.Trial] = {}
        self.remaining = len(points) - len(known or {})

    def ask(self) -> int:
        trial = self._study.ask({"candidate": self._distribution})
        index: int = trial.params["candidate"]
        self._running[index] = trial
        self.remaining -= 1
        return index

    def tell(self, index: int, time_us: float | None) -> None:
        state = TrialState.FAIL if time_us is None else TrialState.COMPLETE
        self._study.tell(self._running.pop(index), time_us, state)
