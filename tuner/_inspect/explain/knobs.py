"""What the trials say about each of a winner's knobs."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tuner._core.kernel import Knob, Variant
from tuner._core.results import Trial


class Effect(NamedTuple):
    """The ratios are of screening times with another value of the knob, to those with the winner's.

    `best` compares the fastest trial of each kind, so the other knobs may make up for it. `alone` is the median over
    `pairs` of trials that differ in nothing else.
    """

    knob: str
    value: Knob
    rival: Knob
    best: float
    alone: float | None
    pairs: int


def knob_effects(winner: Variant, trials: Sequence[Trial]) -> list[Effect]:
    """The weightiest first. A knob that the trials did not vary is left out."""
    times = {
        t.variant.knobs: t.time_us for t in trials if t.time_us and t.variant.family == winner.family and not t.detail
    }
    effects = []
    for knob, value in winner.knobs:
        same: dict[object, float] = {}
        others: list[tuple[float, Knob, object]] = []
        for knobs, time_us in times.items():
            rest, own = tuple(pair for pair in knobs if pair[0] != knob), dict(knobs).get(knob)
            if own == value:
                same[rest] = time_us
            elif own is not None:
                others.append((time_us, own, rest))
        if same and others:
            rival_us, rival, _ = min(others, key=lambda other: other[0])
            ratios = [time_us / same[rest] for time_us, _, rest in others if rest in same]
            alone = statistics.median(ratios) if ratios else None
            effects.append(Effect(knob, value, rival, rival_us / min(same.values()), alone, len(ratios)))
    return sorted(effects, key=lambda effect: -effect.best)


def family_bests(trials: Sequence[Trial]) -> dict[str, float]:
    """The fastest screening time of each, fastest first."""
    bests: dict[str, float] = {}
    for time_us, family in sorted((trial.time_us, trial.variant.family) for trial in trials if trial.time_us):
        bests.setdefault(family, time_us)
    return bests
