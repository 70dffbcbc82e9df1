"""An Optuna study over an enumerated set of valid candidates.

Optuna's own samplers draw knobs one by one, so in a space that is mostly invalid they spend nearly all
their trials on invalid or repeated points. Here the only parameter is an index into the valid set.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner._tuning.model import Point
from tuner._tuning.strategies import STRATEGIES, Strategy


class ValidSetSampler(optuna.samplers.BaseSampler):
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._drawn: dict[int, int] = {}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._drawn[trial.number] = self._strategy.propose()

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._strategy.observe(self._drawn[trial.number], values[0] if values else None)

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
        sampler: str = "ours",
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        strategy = STRATEGIES[sampler](points, seed, known or {}, proven)
        self._study = optuna.create_study(sampler=ValidSetSampler(strategy))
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
