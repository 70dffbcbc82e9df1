import itertools
import math
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner._tuning import strategies
from tuner._tuning.model import Point
from tuner._tuning.sampler import Study

POINTS = [
    Point(
        family, {"bm": bm, "stages": stages, "swizzle": swizzle}, frozenset({"bm"}), 10 + bm / 100 + 5 * (family == "b")
    )
    for family, bm, stages, swizzle in itertools.product("ab", (16, 32, 64, 128, 256), range(2, 10), ("x", "y", "z"))
]
each_sampler = pytest.mark.parametrize("sampler", strategies.STRATEGIES)


def time_us(index):
    """Best where the estimates do not expect it: family a, bm 128, 6 stages, swizzle y."""
    point = POINTS[index]
    knobs = point.knobs
    slowness = (
        0.1 * abs(math.log2(knobs["bm"] / 128)) + 0.03 * abs(knobs["stages"] - 6) + 0.04 * (knobs["swizzle"] != "y")
    )
    return 10 * (1 + slowness) * (1.5 if point.family == "b" else 1)


def search(points, seed, count, ahead=1, known=None, measure=time_us, sampler="ours"):
    study, waiting, order = Study(points, seed, known, sampler=sampler), deque(), []
    while study.remaining and len(order) < count:
        order.append(study.ask())
        waiting.append(order[-1])
        if len(waiting) >= ahead:
            study.tell(waiting[0], measure(waiting.popleft()))
    return order


@each_sampler
@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(0, 2**63 - 1), st.integers(1, 20), st.sets(st.integers(0, 59)))
def test_every_candidate_is_proposed_exactly_once(sampler, size, seed, ahead, failing):
    order = search(POINTS[::4][:size], seed, 999, ahead, None, lambda x: None if x in failing else time_us(x), sampler)
    assert sorted(order) == list(range(size))


def test_candidates_outside_the_modelled_pool_are_reached_too(monkeypatch):
    monkeypatch.setattr(strategies, "_POOL", 10)
    assert sorted(search(POINTS, 0, 999, 4)) == list(range(len(POINTS)))


def test_the_seed_decides_the_order():
    assert search(POINTS, 1, 30, 8) == search(POINTS, 1, 30, 8) != search(POINTS, 2, 30, 8)


def test_each_family_is_tried_at_the_start():
    assert [POINTS[index].family for index in search(POINTS, 0, 2)] == ["a", "b"]


@each_sampler
def test_what_an_interrupted_search_tried_is_not_proposed_again(sampler):
    known = {index: time_us(index) for index in range(0, 240, 3)} | {1: None}
    assert set(search(POINTS, 0, 999, 4, known, sampler=sampler)) == set(range(240)) - set(known)


@pytest.mark.parametrize("seed", range(5))
def test_times_lead_the_search_where_the_estimates_do_not(seed):
    assert min(map(time_us, search(POINTS, seed, 30, ahead=4))) == 10


@each_sampler
def test_a_past_winner_is_proposed_first_and_only_once(sampler):
    study = Study(POINTS, 0, None, [200, 200], sampler)
    order = [study.ask() for _ in POINTS]
    assert order[0] == 200
    assert sorted(order) == list(range(240))


@each_sampler
def test_a_kernel_with_no_knobs_is_one_candidate(sampler):
    assert search([Point("own", {}, frozenset(), 1)], 0, 9, sampler=sampler) == [0]


def test_tpe_follows_the_times():
    tried = [search(POINTS, 0, 60, sampler=sampler)[30:] for sampler in ("tpe", "random")]
    assert sum(map(time_us, tried[0])) < 0.9 * sum(map(time_us, tried[1]))
