import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner._tuning.campaign.agenda import Agenda


def work_through(weights, budget_s, cards=1, overhead_s=6):
    """Each problem's search time in the order taken, and when the last one ended."""
    now, running, taken = 0.0, [], {}
    agenda = Agenda(dict(enumerate(weights)), budget_s, lambda: now)
    while True:
        while len(running) < cards and (slot := agenda.take(cards)):
            taken[slot.problem] = slot.search_s
            running.append((now + slot.search_s + overhead_s, slot.problem))
        if not running:
            return taken, now
        now, problem = running.pop(running.index(min(running)))
        agenda.settle(problem, taken[problem])


def test_the_heaviest_goes_first_and_gets_the_most():
    taken, end = work_through([1, 16, 4], 3 * 6.5 + 70)
    assert list(taken) == [1, 2, 0]
    assert [*taken.values(), end] == pytest.approx([40.5, 20.5, 10.5, 89.5])


@given(st.lists(st.floats(1, 1e9), min_size=1, max_size=30), st.floats(7, 1000), st.integers(1, 8))
def test_a_deadline_is_kept_by_leaving_the_lightest(weights, budget_s, cards):
    taken, end = work_through(weights, budget_s, cards)
    assert end <= budget_s + 1e-6
    assert [weights[index] for index in taken] == sorted(weights, reverse=True)[: len(taken)]
    if budget_s >= 6.6 * len(weights) and cards == 1:
        assert len(taken) == len(weights)


def test_too_small_a_budget_still_tunes_one():
    assert work_through([1, 2], 0.1)[0] == {1: 0.5}


@pytest.mark.parametrize(("overhead_s", "expected_s"), [(3, 140), (6, 140), (9, 190)])
def test_the_default_budget_follows_the_real_overhead_and_leaves_nothing_out(overhead_s, expected_s):
    taken, end = work_through(range(1, 21), None, overhead_s=overhead_s)
    assert (len(taken), end) == (20, pytest.approx(expected_s, abs=2))
