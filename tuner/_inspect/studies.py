"""Trials as Optuna's studies, in the SQLite file that optuna-dashboard opens."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner._core.card import Card
from tuner._core.files import draft_of
from tuner._core.kernel import Knob
from tuner._core.results import Status, Trial
from tuner._store.reader import TrialLog


def write_studies(logs: Sequence[TrialLog], out: Path) -> int:
    """Returns their count. Families differ in their knobs, so each has a study of its own on each problem."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    studies = list(_studies(logs))
    with draft_of(out) as draft:
        draft.touch()
        # A URL could not spell every path. Optuna commits each trial, and a draft need not wait for the disk.
        connection = sqlite3.connect(draft, check_same_thread=False)
        connection.execute("PRAGMA synchronous = OFF")
        storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: connection})
        for name, trials in studies:
            distributions = _distributions(trials)
            study = optuna.create_study(storage=storage, study_name=name)
            study.set_user_attr("objective", "screening time, us")
            study.add_trials(_frozen(trial, distributions) for trial in trials)
        storage.remove_session()
        storage.engine.dispose()
        connection.close()
        draft.replace(out)
    return len(studies)


def _studies(logs: Sequence[TrialLog]) -> Iterator[tuple[str, list[Trial]]]:
    for log in logs:
        for family in dict.fromkeys(trial.variant.family for trial in log.trials):
            own = [trial for trial in log.trials if trial.variant.family == family]
            yield f"{family}, {log.problem} on {Card.of(log.gpu)}", own


def _distributions(trials: Sequence[Trial]) -> dict[str, BaseDistribution]:
    values: dict[str, dict[Knob, None]] = {}
    for name, value in (knob for trial in trials for knob in trial.variant.knobs):
        values.setdefault(name, {})[value] = None
    return {name: _distribution(list(own)) for name, own in values.items()}


def _distribution(values: list[Knob]) -> BaseDistribution:
    numbers = sorted(value for value in values if isinstance(value, int))
    if len(numbers) < len(values):
        return CategoricalDistribution(values)
    return IntDistribution(numbers[0], numbers[-1], step=math.gcd(*(x - numbers[0] for x in numbers)) or 1)


def _frozen(trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    states = {Status.OK: TrialState.COMPLETE, Status.PRUNED: TrialState.PRUNED}
    notes = {"status": trial.status.value, "detail": trial.detail, **(vars(trial.resources) if trial.resources else {})}
    return optuna.trial.create_trial(
        state=states.get(trial.status, TrialState.FAIL),
        value=trial.time_us if trial.status is Status.OK else None,
        params=trial.variant.config,
        distributions={name: distributions[name] for name in trial.variant.config},
        user_attrs=notes,
    )
