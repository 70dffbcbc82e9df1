import random
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
from tuner._programs.timing import Times, race_steps


@pytest.fixture
def race(monkeypatch):
    """Races steps of these lengths on a host whose speed changes about once a second, by up to `noise`."""

    def run(steps_s, noise=0.0, seed=0, each_s=None):
        state, rng = SimpleNamespace(now_s=0, step_s=0, slowness=1, until_s=0), random.Random(seed)

        def step():
            if state.now_s >= state.until_s:
                state.slowness, state.until_s = 1 + noise * rng.random(), state.now_s + rng.expovariate(1)
            state.now_s += state.step_s * state.slowness * (1 + noise * rng.random() / 10)

        monkeypatch.setattr("tuner._programs.timing.time", SimpleNamespace(perf_counter=lambda: state.now_s))
        return race_steps(step, [lambda x=x: setattr(state, "step_s", x) for x in steps_s], each_s)

    return run


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (12, 3, 10), (24, 8, 17)])
def test_the_interval_is_the_sign_tests(count, low, high):
    speedup = Times([1] * count).speedup_over(Times(list(range(count, 0, -1))))
    assert speedup == ((count + 1) / 2, low, high)


@pytest.mark.parametrize("gain", [1, 1.05])
def test_a_host_that_slows_by_half_moves_a_speed_up_by_under_two_percent(race, gain):
    for seed in range(20):
        plain, other = race([0.004, 0.004 / gain], 0.5, seed, each_s=5)
        assert other.speedup_over(plain).median == pytest.approx(gain, abs=0.02)


def test_an_equal_step_is_seldom_ahead_and_a_quicker_one_nearly_always(race):
    races = [race([0.004, 0.004, 0.0036], 0.5, seed) for seed in range(40)]
    equal, quicker = (sum(times[index].speedup_over(times[0]).low > 1 for times in races) for index in (1, 2))
    assert (equal <= 4, quicker >= 38) == (True, True)


def test_a_clear_race_stops_at_the_first_look_unless_it_is_given_a_length(race):
    assert len(race([0.5, 0.4])[0].rounds_s) == 6
    assert len(race([0.5, 0.5], each_s=5)[0].rounds_s) == 10
