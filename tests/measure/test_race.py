import random

import pytest

from tuner._core.results import Protocol, Status, Timing
from tuner._measure.bench import Fault, Turn
from tuner._measure.race import race, summarise
from tuner._measure.stopwatch import race_calls, screening_calls


class Script:
    """Each entrant's turns, warm-up included. None is a fault, and `spoiled` ones are wrong once they have raced."""

    def __init__(self, times, spoiled=()):
        self.times, self.spoiled, self.log = {name: iter(turns) for name, turns in times.items()}, spoiled, []

    def check(self, entrant):
        if entrant in self.spoiled and entrant in self.log:
            raise Fault(Status.WRONG_RESULT, "")
        return 1e-3

    def turn(self, entrant, settle_ms, measure_ms):
        self.log.append(entrant)
        if (time_us := next(self.times[entrant])) is None:
            raise Fault(Status.TRAPPED, "")
        return Turn(time_us)


def run(script):
    faults = []
    placings = race(
        script,
        list(script.times),
        Protocol(),
        random.Random(0),
        lambda e, f: faults.append((e, f.status)),
        lambda _: None,
    )
    return [(placing.entrant, placing.timing.time_us) for placing in placings], faults


def test_the_median_decides_and_the_warm_up_does_not_count():
    assert run(Script({"lucky": [1, 1, 1, 1, 9, 9, 9, 9], "steady": [5] * 7})) == ([("steady", 5), ("lucky", 9)], [])


def test_everyone_takes_one_turn_a_round_in_changing_order():
    script = Script({name: [1] * 8 for name in "abcd"})
    run(script)
    rounds = ["".join(script.log[start : start + 4]) for start in range(1, 29, 4)]
    assert {"".join(sorted(order)) for order in rounds} == {"abcd"}
    assert len(set(rounds)) > 3


def test_an_entrant_that_faults_or_ends_wrong_has_no_placing():
    script = Script({"traps": [1, 1, 1, None], "spoils": [2] * 7, "sound": [3] * 7}, spoiled=["spoils"])
    assert run(script) == ([("sound", 3)], [("traps", "trapped"), ("spoils", "wrong_result")])


def test_a_summary_keeps_the_spread_the_clock_and_every_throttle_reason():
    turns = [Turn(9, 1500, ("power_cap",)), Turn(10, 1600), Turn(12, None, ("hardware_thermal",))]
    assert summarise(turns) == Timing(10, pytest.approx(0.3), 1500, ("hardware_thermal", "power_cap"))


@pytest.mark.parametrize(
    ("call_us", "sets", "calls"), [(200, 22, 22), (10, 64, 256), (2, 256, 512), (1e6, 1, 1), (2, 1, 512), (35e3, 86, 2)]
)
def test_a_race_graph_makes_whole_laps_of_the_operand_sets_unless_one_is_slow(call_us, sets, calls):
    assert race_calls(call_us, sets) == calls


def test_a_screening_graph_cycles_through_more_than_l2():
    assert screening_calls(500, 32 << 20) == 8
