import math
import random
import statistics

import pytest

from tests.measure.test_race import Script
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._measure.race import race
from tuner._measure.stopping import margin, order_is_known, ratios_are_known
from tuner._measure.stopwatch import Loop

NOISY = [100, 104, 97, 102, 96, 103, 99]


@pytest.mark.parametrize("rounds", [3, 7])
def test_nine_intervals_in_ten_hold_the_true_ratio(rounds):
    rng, held = random.Random(0), 0
    for _ in range(2000):
        drift = [rng.gauss(0, 0.1) for _ in range(rounds)]
        ours, theirs = ([math.exp(x + rng.gauss(0, 0.02)) for x in drift] for _ in range(2))
        held += abs(math.log(statistics.geometric_mean(ours) / statistics.geometric_mean(theirs))) < margin(
            ours, theirs
        )
    assert held == pytest.approx(1800, abs=40)


@pytest.mark.parametrize(
    ("rule", "theirs", "rounds"),
    [
        (order_is_known, [200] * 7, 3),
        (order_is_known, [101] * 7, 7),
        (order_is_known, [1.001 * x for x in NOISY], 3),
        (ratios_are_known, [200] * 7, 7),
        (ratios_are_known, [2 * x for x in NOISY], 3),
    ],
)
def test_a_race_stops_once_more_rounds_would_change_nothing(rule, theirs, rounds):
    script = Script({"ours": [1, *NOISY], "theirs": theirs})
    placings = race(script, ["ours", "theirs"], Protocol(), random.Random(0), None, lambda _: None, rule)
    assert [len(placing.rounds_us) for placing in placings] == [rounds] * 2


def test_only_a_load_that_moves_the_clock_gets_long_turns():
    shapes = (16, 4096, 4096), (64, 4096, 4096), (4096, 4096, 4096)
    assert [Protocol().suited_to(make_problem(shape)).measure_ms for shape in shapes] == [10, 60, 60]


def test_a_call_takes_what_it_adds_to_a_graph_of_the_kernels_between():
    assert Loop(None, 10, spacer_us=1.5).call_us(115) == 10
