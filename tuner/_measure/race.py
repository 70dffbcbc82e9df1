"""Decides between close entrants under sustained load.

A short window inherits its neighbour's clock, which favours kernels that draw more power, and slow swings
of the clock pass through whole turns. So entrants take long turns, in shuffled order, and the median counts.
"""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner._core.results import Protocol, Timing
from tuner._measure.bench import Bench, Entrant, Fault, Turn
from tuner._measure.stopping import StoppingRule, never

_WARM_UP_TURNS = 3  # a rested card runs faster than it can keep up


class Placing(NamedTuple):
    entrant: Entrant
    timing: Timing
    error: float
    rounds_us: Sequence[float]


def summarise(turns: Sequence[Turn]) -> Timing:
    times = [turn.time_us for turn in turns]
    clocks = [turn.sm_clock_mhz for turn in turns if turn.sm_clock_mhz is not None]
    median = statistics.median(times)
    return Timing(
        time_us=median,
        spread=(max(times) - min(times)) / median,
        sm_clock_mhz=statistics.median_low(clocks) if clocks else None,
        throttle_reasons=tuple(sorted({reason for turn in turns for reason in turn.throttle_reasons})),
    )


def race(
    bench: Bench,
    entrants: Sequence[Entrant],
    protocol: Protocol,
    rng: random.Random,
    on_fault: Callable[[Entrant, Fault], None],
    on_round: Callable[[float], None],
    stop: StoppingRule = never,
) -> list[Placing]:
    """Times the entrants in turns, and returns them fastest first.

    Each entrant is verified before and after, and one that faults at any point is out.
    """
    turns: dict[int, list[Turn]] = {index: [] for index in range(len(entrants))}
    errors: dict[int, float] = {}

    def each(indices: Sequence[int], action: Callable[[int], None]) -> None:
        for index in indices:
            try:
                action(index)
            except Fault as fault:
                del turns[index]
                on_fault(entrants[index], fault)

    def check(index: int) -> None:
        errors[index] = bench.check(entrants[index])

    def warm_up(index: int) -> None:
        bench.turn(entrants[index], (_WARM_UP_TURNS - 1) * protocol.settle_ms, protocol.measure_ms)

    def take_turn(index: int) -> None:
        turns[index].append(bench.turn(entrants[index], protocol.settle_ms, protocol.measure_ms))

    def rounds_us(index: int) -> list[float]:
        return [turn.time_us for turn in turns[index]]

    each(list(turns), check)
    each(list(turns)[:1], warm_up)
    for done in range(protocol.rounds):
        on_round(done / protocol.rounds)
        each(rng.sample(list(turns), len(turns)), take_turn)
        if stop([rounds_us(index) for index in turns]):
            break
    each(list(turns), check)
    placings = [Placing(entrants[index], summarise(turns[index]), errors[index], rounds_us(index)) for index in turns]
    return sorted(placings, key=lambda placing: placing.timing.time_us)
