import shutil
from dataclasses import replace

import pytest

from tests.store.records import GPU, PROBLEM, store_result
from tests.support import ROOT, sql
from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._measure.stopwatch import is_hopeless
from tuner._store import connection
from tuner._tuning.neighbours import precedents, read_neighbours
from tuner._tuning.options import Options, Recipe
from tuner._tuning.prior import read_prior_results


def neighbours(database, shipped=None, gpu=GPU, problem=PROBLEM, l2="cold"):
    with connection.reading(database, missing_ok=True) as db:
        return read_neighbours(db, shipped, gpu, problem, l2)


def test_the_nearest_come_first_and_other_architectures_or_l2_modes_not_at_all(database):
    sibling = replace(GPU, name="faster memory", memory_gbps=4800)
    store_result(database, make_problem((256, 64, 64)))
    store_result(database, gpu=sibling)
    store_result(database, gpu=typical_gpu("sm_80"))
    store_result(database, make_problem((4096, 16384, 8192)))
    assert [(near.gpu, near.problem.m) for near in neighbours(database)] == [(sibling, 64), (GPU, 256)]
    assert neighbours(database, l2="warm") == []


def test_an_empty_database_learns_from_the_shipped_one_which_is_never_changed(database):
    before, problem = (ROOT / "tuning.db").read_bytes(), make_problem((24, 5120, 5120))
    with connection.reading(database, missing_ok=True) as db:
        found = read_prior_results(db, GPU, problem, Recipe(Options()), "13.0").neighbours
    assert len(precedents(found, GPU, problem)) == 8
    assert all(near.problem.m <= 64 and len(near.trials) <= 40 for near in found)
    assert (ROOT / "tuning.db").read_bytes() == before


def test_a_shipped_database_that_is_the_same_missing_or_damaged_adds_nothing(database, tmp_path):
    store_result(database)
    shutil.copy(database, tmp_path / "copy")
    (tmp_path / "damaged").write_text("not a database")
    for name in ("copy", "missing", "damaged"):
        assert neighbours(database, tmp_path / name) == neighbours(database) != []


@pytest.mark.parametrize(
    "change",
    ["family = 'gone'", "config = '{}'", *(f"config = json_set(config, '$.{knob}', 0)" for knob in ("bm", "x"))],
)
def test_a_trial_that_todays_families_cannot_make_is_passed_over(database, change):
    store_result(database, trials=3)
    sql(database, f"UPDATE trials SET {change} WHERE id = 1")
    (found,) = precedents(neighbours(database), GPU, PROBLEM)
    assert [point.knobs["raster"] for point in found.points] == [2, 3]


@pytest.mark.parametrize(
    ("lone_us", "best_us", "dropped"),
    [(60, 5, False), (2000, 1500, False), (2500, 1500, True), (9e9, float("inf"), False)],
)
def test_a_short_look_allows_for_the_launch_and_the_clock(lone_us, best_us, dropped):
    assert is_hopeless(lone_us, best_us) == dropped
