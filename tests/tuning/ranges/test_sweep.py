import itertools
import math
import statistics

import pytest

from tests.support import sql
from tests.tuning.ranges.staircase import GPU, K, N, Staircase, cublaslt_us, ours_us
from tuner._core.card import Card
from tuner._core.errors import NoKernelError, UnsupportedError
from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._core.results import Status
from tuner._deploy.lookup import Index
from tuner._measure.bench import Fault
from tuner._store import connection
from tuner._store.reader import Reader

TILES = [{"bm": bm, "bn": 64} for bm in (16, 32, 64)]


def deployed_us(database, ms, gpu=GPU, **kind):
    problems = [make_problem((m, N, K), **kind) for m in ms]
    with connection.reading(database) as db:
        index = Index(Reader(db).listings(problems))
        found = {problem.m: index.find(Card.of(gpu), problem) for problem in problems}
    assert all(lookup.measured for lookup in found.values())
    return {
        m: ours_us(lookup._entry.kernel.variant.config, m) if lookup.backend == "kernel" else cublaslt_us(m)
        for m, lookup in found.items()
    }


def mean(ratios):
    """Each doubling of M counts equally."""
    return math.exp(statistics.fmean(map(math.log, ratios.values()), [math.log1p(1 / m) for m in ratios]))


@pytest.mark.parametrize(
    ("noise", "budget_s", "shortfall"), [(0.002, 600, 1.01), (0.02, 600, 1.03), (0.002, 1e-9, 1.2)]
)
def test_no_m_misses_or_loses_and_nearly_all_of_the_gain_is_kept(sweep, database, noise, budget_s, shortfall):
    tuned, _ = sweep(bench=Staircase(noise), budget_s=budget_s, trials=3)
    times = deployed_us(database, range(1, 1001))
    assert min(cublaslt_us(m) / time_us for m, time_us in times.items()) > 0.985
    best = {m: min(cublaslt_us(m), *(ours_us(tile, m) for tile in TILES)) for m in times}
    assert mean({m: times[m] / best[m] for m in times}) < shortfall
    assert tuned.mean_speedup == pytest.approx(mean({m: cublaslt_us(m) / times[m] for m in times}), rel=0.02)
    assert all(a.interval.last_m + 1 == b.interval.first_m for a, b in itertools.pairwise(tuned.intervals))


def test_both_ends_of_a_step_are_raced(sweep):
    tuned, _ = sweep()
    assert {48, 49, 192, 193} <= {sample.m for sample in tuned.samples}
    assert {result.backend for result in tuned.intervals} == {"kernel", "cublaslt"}


def test_a_packed_weight_has_a_kernel_at_every_m(sweep, database):
    tuned, _ = sweep(kind={"weights": "int4"})
    assert {result.backend for result in tuned.intervals} == {"kernel"}
    times = deployed_us(database, range(1, 1001), weights="int4")
    assert max(time_us / min(ours_us(tile, m) for tile in TILES) for m, time_us in times.items()) < 1.1


def test_where_m_is_a_row_length_only_aligned_ms_are_raced(sweep):
    tuned, _ = sweep(3, 100, kind={"layout": "tn"})
    assert {sample.m % 8 for sample in tuned.samples} == {0}
    assert (tuned.intervals[0].interval.first_m, tuned.intervals[-1].interval.last_m) == (3, 100)


def test_on_hopper_small_grids_are_spread_and_a_failure_bans_every_start(sweep):
    def fail(config, m):
        if config["bm"] == 16 and m > 100:
            raise Fault(Status.WRONG_RESULT, "on purpose")

    tuned, _ = sweep(1, 300, Staircase(fault=fail), gpu=typical_gpu("sm_90a"))
    configs = [result.best.variant.config for result in tuned.intervals]
    assert (configs[0].get("resident"), {config["bm"] for config in configs} - {32, 64}) == (1, set())


def test_a_range_of_one_m_is_one_interval(sweep):
    assert [result.interval for result in sweep(20, 20)[0].intervals] == [(20, 20, "kernel")]


def test_a_stored_range_answers_for_any_within_it_and_makes_no_winner(sweep, database):
    tuned, _ = sweep(1, 100)
    assert sweep(1, 100) == sweep(5, 64) == (tuned, False)
    assert [sweep(1, 101)[1], sweep(1, 100, retune=True)[1], sweep(1, 100, max_registers=200)[1]] == [True] * 3
    assert sql(database, "SELECT count(*) FROM winners") == [(0,)]


@pytest.mark.parametrize("stop_at", [64, 193])
def test_an_interrupted_range_goes_on_without_racing_again(sweep, database, stop_at):
    def interrupt(config, m):
        if m == stop_at:
            raise KeyboardInterrupt

    first, second = Staircase(fault=interrupt), Staircase()
    with pytest.raises(KeyboardInterrupt):
        sweep(bench=first)
    tuned, searched = sweep(bench=second)
    assert (searched, sql(database, "SELECT count(*) FROM runs WHERE first_m")) == (True, [(1,)])
    assert stop_at in second.prepared
    assert not {8, 16} & set(second.prepared)
    assert set(first.prepared) <= {sample.m for sample in tuned.samples}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_kernel_that_is_wrong_at_one_m_is_deployed_at_none(sweep, database, arch):
    def wrong_at_one_row(config, m):
        if (config["bm"], m) == (16, 1):
            raise Fault(Status.WRONG_RESULT, "")

    tuned, _ = sweep(1, 100, Staircase(fault=wrong_at_one_row), gpu=typical_gpu(arch))
    assert 16 not in {result.best.variant.config["bm"] for result in tuned.intervals}
    assert len(deployed_us(database, range(1, 101), typical_gpu(arch))) == 100
    assert sql(database, "SELECT shape FROM trial_log WHERE status != 'ok'") == [(f"1x{N}x{K}",)]


def test_with_no_correct_kernel_no_interval_is_stored(sweep, database):
    def wrong(config, m):
        if m > 20:
            raise Fault(Status.WRONG_RESULT, "")

    with pytest.raises(NoKernelError):
        sweep(1, 100, Staircase(fault=wrong))
    assert sql(database, "SELECT count(*) FROM intervals") == [(0,)]


def test_a_range_too_large_for_the_card_touches_nothing(sweep, database):
    with pytest.raises(UnsupportedError, match="too large"):
        sweep(1, 16_000_000)
    assert not database.exists()


def test_a_rung_screens_its_first_candidates_whatever_the_budget(sweep, database):
    sweep(1, 16, budget_s=1e-9)
    screened = "SELECT m, count(*) FROM trials JOIN runs ON runs.id = run_id JOIN problems ON problems.id = problem_id"
    assert sql(database, f"{screened} GROUP BY m") == [(m, len(TILES)) for m in (1, 8, 16)]
