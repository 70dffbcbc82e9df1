"""The whole flow with real compiles and a real database. Times come from a table, by the config's `raster`."""

import itertools
import json
import statistics
from types import SimpleNamespace

import pytest

from tests.support import edited_templates, small_space, sql
from tests.tuning.timetable import Timetable
from tuner._core.errors import InputError, NoKernelError, UnsupportedError
from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._core.results import Protocol, Status
from tuner._inspect.staleness import is_stale
from tuner._kernels import builder
from tuner._kernels.families.config import Reason
from tuner._measure.bench import Fault, Screening
from tuner._store import connection, rows
from tuner._store.reader import Reader
from tuner._tuning import search
from tuner._tuning.options import Options, Recipe
from tuner._tuning.suite import bench_row, summarise_groups
from tuner._tuning.tuner import Tuner, open_tuner
from tuner._workloads.suite import SuiteRow

GPU = typical_gpu("sm_80")
PROBLEM = make_problem((1024, 64, 64))


@pytest.fixture
def tuner(tmp_path, database):
    def make(times, rasters=None, plain=False, listener=lambda _: None, **options):
        space = small_space(tmp_path / "space.toml", raster=rasters or list(times))
        recipe, bench = Recipe(Options(space=space, **{"trials": 99} | options)), Timetable(times)
        if plain:  # stands in for the built-in space, which takes too long to compile
            recipe.scope = {}
        return Tuner(GPU, bench, database, recipe, listener), bench

    return make


def raster(result):
    return result.best.variant.config["raster"]


def winner(database):
    with connection.reading(database) as db:
        return Reader(db).winner(GPU, PROBLEM)


def test_sustained_times_choose_the_winner_and_the_baseline(tuner):
    subject, _ = tuner({1: (8, 13), 2: (9, 10), 3: 11, 4: 12, 5: 30})
    result, searched = subject.tune(PROBLEM)
    assert (searched, raster(result), result.best.timing.time_us) == (True, 2, 10)
    assert (result.baseline.pick.rank, result.speedup) == (0, 2)
    assert [finalist.timing.time_us for finalist in result.search.runners_up] == [11, 12]


def test_a_second_run_starts_no_bench_even_on_a_read_only_database(tuner, database):
    first, _ = tuner({1: 10, 2: 11})[0].tune(PROBLEM)
    database.chmod(0o444)
    subject, bench = tuner({1: 10, 2: 11})
    assert subject.tune(PROBLEM) == (first, False)
    assert not hasattr(bench, "started")


def test_trials_and_budget_each_end_a_search(tuner):
    times = dict.fromkeys(range(1, 7), 10)
    subject, bench = tuner(times, trials=4)
    subject.tune(PROBLEM)
    assert len(set(bench.screened)) == len(bench.screened) == 4
    subject, bench = tuner(times, budget_s=1e-9)
    subject.tune(PROBLEM, retune=True)
    assert len(bench.screened) == 1


@pytest.mark.parametrize("limit", [{"trials": 2}, {"budget_s": 1e-9}])
def test_a_search_goes_on_while_all_that_it_has_compiled_is_pruned(tuner, monkeypatch, limit):
    spills = iter([Reason.SPILLS] * 11)
    monkeypatch.setattr(builder, "reject_compiled", lambda *_: next(spills, None))
    result, _ = tuner(dict.fromkeys(range(1, 15), 10), **limit)[0].tune(PROBLEM)
    assert result.search.trials["ok"] >= 1
    assert result.search.pruned["spills"] > 8


@pytest.mark.parametrize("status", [status for status in Status if status.is_failure and status != "compile_error"])
def test_a_failure_is_recorded_never_wins_and_is_not_tried_again(tuner, database, status):
    times = {1: Fault(status, "why"), 2: 10}
    assert raster(tuner(times)[0].tune(PROBLEM).result) == 2
    assert sql(database, "SELECT status, detail, time_us FROM trials WHERE status != 'ok'") == [(status, "why", None)]
    subject, bench = tuner(times)
    assert subject.tune(PROBLEM, retune=True).result.search.pruned == {"failed_before": 1}
    assert bench.screened == [2]


def test_a_kernel_that_fails_only_under_load_does_not_win(tuner):
    result, _ = tuner({1: (5, Fault(Status.TRAPPED, "")), 2: 10})[0].tune(PROBLEM)
    assert (raster(result), result.search.trials) == (2, {"ok": 1, "trapped": 1})


def test_when_every_finalist_fails_the_rerun_reaches_the_next_best(tuner):
    times = {index: (index, Fault(Status.TRAPPED, "")) for index in range(1, 7)} | {9: 20}
    with pytest.raises(NoKernelError, match="Run again"):
        tuner(times)[0].tune(PROBLEM)
    assert raster(tuner(times)[0].tune(PROBLEM).result) == 9


def test_with_no_correct_kernel_nothing_is_stored_as_a_winner(tuner, database):
    with pytest.raises(NoKernelError, match=r"(?s)wrong_result 2.*last failure: off by one"):
        tuner(dict.fromkeys((1, 2), Fault(Status.WRONG_RESULT, "off by one")))[0].tune(PROBLEM)
    assert winner(database) is None


def test_an_interrupted_search_is_carried_on_with_what_it_had_found(tuner, database):
    def interrupt(progress):
        if progress.trials == 4:
            raise KeyboardInterrupt

    times = {index: 10 + index for index in range(1, 9)}
    subject, first = tuner(times, trials=6, listener=interrupt)
    with pytest.raises(KeyboardInterrupt):
        subject.tune(PROBLEM)
    subject, second = tuner(times, trials=6)
    result, _ = subject.tune(PROBLEM)
    assert (len(first.screened), len(second.screened), result.search.trials) == (4, 2, {"ok": 6})
    assert sorted(json.loads(config)["raster"] for (config,) in sql(database, "SELECT config FROM trials")) == sorted(
        {*first.screened, *second.screened}
    )
    assert raster(result) == min(first.screened + second.screened)


def test_an_interruption_in_the_middle_of_a_commit_loses_no_trial(tuner, database, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(rows, "trial_row", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuner({1: Fault(Status.TRAPPED, "")})[0].tune(PROBLEM)
    assert sql(database, "SELECT status FROM trials") == [("trapped",)]


def test_a_stale_winner_still_answers_and_defends_its_place_in_a_retune(tuner, database, tmp_path):
    old, _ = tuner({1: 10}, plain=True)[0].tune(PROBLEM)
    edited = edited_templates(tmp_path / "templates", "  feed.load_fragments(0);", "  feed.load_fragments(1 - 1);")
    subject, bench = tuner({1: 10, 2: 11}, [2], plain=True, templates=edited)
    assert subject.tune(PROBLEM) == (old, False)
    assert is_stale(database, old, Recipe(Options(templates=edited)).templates)
    assert not is_stale(database, old, Recipe(Options()).templates)
    assert subject.tune(PROBLEM, retune=True).result.best.digest == old.best.digest
    assert bench.raced == {1, 2}


def test_a_restricted_search_reports_its_own_best_and_must_beat_the_winner_to_replace_it(tuner, database):
    times = {1: 10, 2: 15, 3: 5}
    tuner(times, [1], plain=True)[0].tune(PROBLEM)
    assert raster(tuner(times, [2])[0].tune(PROBLEM).result) == 2
    assert raster(winner(database)) == 1
    assert raster(tuner(times, [3])[0].tune(PROBLEM).result) == 3
    answers = [tuner(times, [2])[0].tune(PROBLEM), tuner(times, [1], plain=True)[0].tune(PROBLEM)]
    assert [(raster(result), searched) for result, searched in answers] == [(2, False), (3, False)]


@pytest.mark.parametrize("change", [{"plain": True}, {"max_registers": 200}, {"protocol": Protocol(l2="warm")}])
def test_a_result_found_under_other_terms_is_no_answer(tuner, change):
    tuner({1: 10})[0].tune(PROBLEM)
    assert tuner({1: 10}, **change)[0].tune(PROBLEM).searched


def test_a_warm_time_never_replaces_a_cold_one(tuner, database):
    tuner({1: 10})[0].tune(PROBLEM)
    tuner({1: 4, 2: 3}, protocol=Protocol(l2="warm"))[0].tune(PROBLEM)
    assert (winner(database).protocol.l2, winner(database).best.timing.time_us) == ("cold", 10)


def test_a_template_that_does_not_compile_is_the_users_to_fix_every_time(tuner, tmp_path):
    edited = edited_templates(tmp_path / "templates", "Accumulators acc = {};", "Accumulators acc = nonesuch;")
    for _ in range(2):
        with pytest.raises(InputError, match=r"mma\.cu\.j2 does not compile.*nonesuch"):
            tuner({1: 10, 2: 10}, templates=edited)[0].tune(PROBLEM)


def test_a_problem_too_large_for_the_card_touches_nothing(tuner, database):
    with pytest.raises(UnsupportedError, match=r"too large.*80\.0 GiB"):
        tuner({1: 10})[0].tune(make_problem((10**6, 10**6, 8)))
    assert not database.exists()


def test_bench_times_a_stored_winner_again_without_searching(tuner, database):
    tuner({1: 10, 2: 11})[0].tune(PROBLEM)
    subject, bench = tuner({1: 16, 2: 11})
    row = bench_row(subject, SuiteRow("g", PROBLEM))
    assert (bench.screened, bench.raced, row.result.speedup) == ([], {1}, 1.25)
    assert winner(database) == row.result
    assert row.result.search.trials == {"ok": 2}


def test_bench_replaces_a_winner_that_has_gone_wrong(tuner, database):
    tuner({1: 10, 2: 11})[0].tune(PROBLEM)
    row = bench_row(tuner({1: Fault(Status.WRONG_RESULT, ""), 2: 11})[0], SuiteRow("g", PROBLEM))
    assert raster(row.result) == raster(winner(database)) == 2


def test_group_means_leave_out_rows_that_could_not_run(tuner):
    problems = {10: PROBLEM, 2.5: make_problem((512, 64, 64)), 1: make_problem((8, 8, 8), "e4m3")}
    done = [bench_row(tuner({1: time_us})[0], SuiteRow("g", problem)) for time_us, problem in problems.items()]
    assert [row.status for row in done] == ["ok", "ok", "unsupported"]
    assert summarise_groups(done) == [("g", 3, 2, pytest.approx(4), 2, 8)]
    assert summarise_groups(done[2:]) == [("g", 1, 0, None, None, None)]


@pytest.mark.parametrize(("shape", "early"), [((PROBLEM.m, PROBLEM.n, PROBLEM.k), False), ((3, 5, 7), True)])
def test_the_worker_starts_early_only_when_a_search_is_certain(tuner, database, monkeypatch, shape, early):
    tuner({1: 10})[0].tune(PROBLEM)
    events = []
    monkeypatch.setattr("tuner._measure.remote.RemoteBench.start", lambda _: events.append("worker"))
    monkeypatch.setattr("tuner._gpu.device.describe", lambda _: events.append("driver") or GPU)
    with open_tuner(0, database, Recipe(Options()), lambda _: None, make_problem(shape)):
        assert events == ["worker"] * early + ["driver"]


def test_a_retune_opens_with_the_stored_winners_config(tuner):
    times = dict.fromkeys(range(1, 9), 10) | {6: 8}
    tuner(times)[0].tune(PROBLEM)
    subject, bench = tuner(times, trials=1)
    subject.tune(PROBLEM, retune=True)
    assert bench.screened == [6]


@pytest.mark.parametrize(("gaining", "budget_s", "tried"), [(False, 10, 5), (True, 10, 10), (False, None, 12)])
def test_a_search_that_has_stalled_leaves_half_its_budget(tuner, monkeypatch, gaining, budget_s, tried):
    subject, bench = tuner(dict.fromkeys(range(1, 13), 10), budget_s=budget_s)
    monkeypatch.setattr(search, "_STALL_TRIALS", 3)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: len(bench.screened)))
    monkeypatch.setattr(bench, "_time", lambda *_: 100 - gaining * len(bench.screened))
    subject.tune(PROBLEM)
    assert len(bench.screened) == tried


def test_the_bench_hears_the_time_to_beat_and_a_rough_time_is_marked(tuner, database, monkeypatch):
    subject, bench = tuner({1: 10, 2: 10, 3: 10})
    heard = []

    def screen(entrant, best_us=None):
        heard.append(best_us)
        return Screening(500, 1e-3, cut_short=True) if best_us == 10 else Screening(10, 1e-3)

    monkeypatch.setattr(bench, "screen", screen)
    subject.tune(PROBLEM)
    assert heard[-3:] == [float("inf"), 10, 10]
    assert sql(database, "SELECT detail, time_us FROM trials") == [("", 10), *[("short_look", 500)] * 2]


def lucky_in_the_final(tuner, monkeypatch, confirming):
    """The kernel takes 10 us until its figures are taken, and then the next of `confirming`."""
    phases, later = [], itertools.cycle(confirming)
    subject, bench = tuner({1: 10}, listener=lambda progress: phases.append(progress.phase))
    usual = bench._time

    def time_us(entrant, sustained):
        return next(later) if "confirming" in phases and hasattr(entrant, "variant") else usual(entrant, sustained)

    monkeypatch.setattr(bench, "_time", time_us)
    return subject.tune(PROBLEM).result


@pytest.mark.parametrize(("confirming", "backend"), [([19], "kernel"), ([18, 19, 22], "cublaslt"), ([21], "cublaslt")])
def test_a_fresh_race_gives_the_figures_and_ours_is_deployed_only_beyond_noise(tuner, monkeypatch, confirming, backend):
    result = lucky_in_the_final(tuner, monkeypatch, confirming)
    low, high = result.speedup_bounds
    assert (result.best.timing.time_us, result.backend) == (statistics.median(confirming), backend)
    assert low <= result.speedup <= high
    assert (result.protocol.interleaved, result.baseline.timing.back_to_back_us) == (True, 19.5)


def test_a_winner_that_fails_its_confirmation_yields_to_the_next(tuner, monkeypatch):
    subject, bench = tuner({1: 10, 2: 11})
    usual = bench.back_to_back_us

    def back_to_back_us(entrant, *turn):
        bench.times[1] = Fault(Status.TRAPPED, "")
        return usual(entrant, *turn)

    monkeypatch.setattr(bench, "back_to_back_us", back_to_back_us)
    assert raster(subject.tune(PROBLEM).result) == 2
