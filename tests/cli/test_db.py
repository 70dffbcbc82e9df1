"""`tune db`'s filters, trials, SQL and comparisons."""

import shutil
from dataclasses import replace

import pytest

from tests.store.records import GPU, PROBLEM, begin, store_result, trial
from tests.support import ROOT, sql, tune, tune_json
from tuner._core.problem import make_problem
from tuner._core.results import Status
from tuner._store import connection

REAL = ROOT / "tuning.db"


def test_list_filters_and_sorts():
    rows = tune_json("db", "list", "--db", REAL, "--dtype", "fp8", "--family", "WGMMA", "--sort", "time", "--reverse")
    times = [row["time_us"] for row in rows]
    assert times == sorted(times, reverse=True)
    assert {(row["dtype"], row["family"]) for row in rows} == {("e4m3", "wgmma")}
    stale, fresh, whole = (tune_json("db", "list", "--db", REAL, *x) for x in (["--stale"], ["--fresh"], []))
    assert (stale, fresh) == tuple([row for row in whole if row["stale"] == wanted] for wanted in (True, False))
    assert "No winner" in tune("db", "list", "--db", REAL, "--shape", "1x2x3").stdout


def test_a_long_list_is_whole_and_fits(database):
    for m in range(1, 203):
        store_result(database, make_problem((m, 8, 8)), trials=0)
    assert "102 more" in tune("db", "list", "--db", database).stdout
    lines = tune("db", "list", "--limit", 999, "--db", database).stdout.splitlines()
    assert sum("x8x8" in line for line in lines) == len(tune_json("db", "list", "--db", database)) == 202
    assert max(len(line) for line in lines if "x8x8" in line) <= 80


def test_trials_show_every_fate_even_with_no_winner(database):
    fates = [(Status.PRUNED, "spills"), (Status.TRAPPED, "\x1b[2Jwhy")]
    with connection.writing(database) as db:
        begin(db).add_trials([*(replace(trial(), status=s, detail=d, time_us=None) for s, d in fates), trial()], 1)
    command = "db", "trials", "--shape", "64x64x64", "--db", database
    text = tune(*command).stdout
    assert "pruned (spills) 1, trapped 1, ok 1" in text
    assert ("threads 5" in text, "\x1b" in text) == (True, False)
    assert [t["status"] for t in tune_json(*command)[0]["trials"]] == ["ok", "pruned", "trapped"]
    assert [t["status"] for t in tune_json(*command, "--status", "failed")[0]["trials"]] == ["trapped"]
    assert tune(*command, "--status", "slow").returncode == 2


def test_the_views_agree_with_the_commands():
    listed = tune_json("db", "list", "--db", REAL)
    both = "SELECT speedup, time_us FROM results UNION ALL SELECT speedup, time_us FROM interval_log"
    viewed = tune_json("db", "sql", both, "--db", REAL)
    for name, digits in (("speedup", 3), ("time_us", 2)):
        assert sorted(row[name] for row in viewed) == pytest.approx(sorted(r[name] for r in listed), abs=10**-digits)
    assert sql(REAL, "SELECT count(*) FROM trial_log") == sql(REAL, "SELECT count(*) FROM trials")


def test_sql_gives_any_value(database):
    store_result(database)
    statement = "SELECT x'00ff' AS a, 1e999 AS a, NULL AS b, key FROM results, json_each(config) LIMIT 1"
    assert tune_json("db", "sql", statement, "--db", database) == [{"a": "00ff", "a:1": "inf", "b": None, "key": "bm"}]


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM trials", "ATTACH 'x.db' AS x", "VACUUM INTO 'x.db'", "PRAGMA user_version = 9", "SELECT 1; SELECT 2",
     "UPDATE sqlite_master SET name = 'x'", "SELEC", "SELECT * FROM absent", ""],
)  # fmt: skip
def test_sql_only_reads(database, tmp_path, statement):
    store_result(database)
    before = database.read_bytes()
    done = tune("db", "sql", statement, "--db", database, cwd=tmp_path)
    assert (done.returncode, "SELECT" in done.stderr) == (2, True)
    assert (database.read_bytes(), list(tmp_path.iterdir())) == (before, [database])


@pytest.mark.parametrize(
    ("factor", "threshold", "verdict"),
    [(1.04, "5", "same"), (1.06, "5", "regressed"), (1.06, "7.5%", "same"), (0.9, "5", "improved")],
)
def test_diff_fails_only_on_a_regression_past_the_threshold(database, tmp_path, factor, threshold, verdict):
    store_result(database)
    old = shutil.copy(database, tmp_path / "old.db")
    sql(database, "UPDATE finalists SET time_us = time_us * ?", factor)
    sql(database, "UPDATE runs SET driver_version = '590'")
    store_result(database, make_problem((8, 8, 8)))
    done = tune("db", "diff", old, "--threshold", threshold, "--db", database)
    assert done.returncode == (verdict == "regressed")
    assert f"{verdict} 1, added 1" in done.stdout
    assert "from 580 to 590" in done.stdout


def test_diff_pairs_two_gpus_only_when_asked(database, tmp_path):
    other = replace(GPU, name="H200")
    for path, gpu in ((database, GPU), (database, other), (tmp_path / "a", GPU), (tmp_path / "b", other)):
        store_result(path, PROBLEM, gpu)
    (row,) = tune_json("db", "diff", "--gpu", "h100", "--gpu", "h200", "--db", database)
    assert (row["old"]["gpu"], row["new"]["gpu"], row["ratio"]) == ("H100", "H200", 1)
    for arguments in ([], ["--gpu", "H", "--gpu", "H200"], [tmp_path / "a", tmp_path / "b"]):
        assert tune("db", "diff", *arguments, "--db", database).returncode == 2


@pytest.mark.parametrize("command", [["list"], ["prune"], ["sql", "SELECT * FROM results"]], ids=lambda words: words[0])
def test_an_empty_database_is_no_error(database, command):
    database.touch()
    assert tune_json("db", *command, "--db", database) == []
