"""What the commands that only read make of a tuned range."""

import csv
import json

import pytest

from tests.support import sql, tune, tune_json
from tests.tuning.ranges.staircase import K, N
from tuner._cli.range_views import print_range
from tuner.runtime import load


def spans(records):
    return sorted((record["first_m"], record["last_m"], record["backend"]) for record in records)


def listed(database, *filters):
    return spans(tune_json("db", "list", *filters, "--db", database))


def test_every_table_shows_the_intervals(sweep, database, capsys):
    tuned, _ = sweep(1, 300)
    expected, export = [result.interval for result in tuned.intervals], ("export", "--db", database, "--format")
    assert listed(database) == spans(json.loads(tune(*export, "json").stdout)) == expected
    assert sql(database, "SELECT first_m, last_m, backend FROM interval_log ORDER BY first_m") == expected
    assert [row["last_m"] for row in csv.DictReader(tune(*export, "csv").stdout.splitlines())][-1] == "300"
    assert f"{expected[0]}x{N}x{K}" in tune("db", "list", "--db", database).stdout
    assert f"M={expected[0]} of a range" in tune("db", "show", "--shape", f"2x{N}x{K}", "--db", database).stdout
    assert listed(database, "--shape", f"250..999x{N}x{K}") == [x for x in expected if x.last_m >= 250]
    print_range(tuned)
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()} >= set(map(str, expected))


def test_explain_answers_for_an_m_in_a_range_with_its_interval(sweep, database):
    last = sweep(1, 100)[0].intervals[-1]
    asked = "explain", "--shape", f"100x{N}x{K}", "--gpu", "A100", "--db", database
    (found,) = tune_json(*asked)
    assert (found["m"], found["occupancy"] is None) == (last.problem.m, False)
    assert f"the interval {last.interval} " in tune(*asked).stdout
    assert "__global__" in tune(*asked, "--source").stdout


def test_the_database_its_bundle_and_the_runtime_answer_alike(sweep, database, tmp_path):
    sweep(1, 300)
    assert tune("export", "--format", "bundle", "--out", tmp_path / "b", "--db", database).returncode == 0
    ms = range(1, 700, 7)
    asked = ["lookup", "--gpu", "A100", *(word for m in ms for word in ("--shape", f"{m}x{N}x{K}"))]
    found, table = tune_json(*asked, "--db", database), load(tmp_path / "b")
    assert found == tune_json(*asked, "--bundle", tmp_path / "b")
    assert [row["measured"] for row in found] == [m <= 300 for m in ms]
    assert [row["backend"] for row in found] == [table.lookup(m, N, K, gpu="A100").backend for m in ms]


def test_a_later_range_replaces_the_ms_that_it_has_and_pruning_drops_one_that_has_none_left(sweep, database):
    sweep(40, 60)
    sweep(1, 100)
    sweep(20, 30, retune=True)
    sweep(40, 60, retune=True)
    before = listed(database)
    assert [m for first, last, _ in before for m in range(first, last + 1)] == list(range(1, 101))
    assert {20, 31, 40, 61} <= {first for first, *_ in before}
    removed = tune_json("db", "prune", "--yes", "--db", database)
    assert [(row["first_m"], row["m"], row["winner"]) for row in removed] == [(40, 60, False)]
    assert (listed(database), sql(database, "PRAGMA foreign_key_check")) == (before, [])
    tune_json("db", "prune", "--winners", "--gpu", "A100", "--yes", "--db", database)
    assert sql(database, "SELECT count(*) FROM runs") == [(0,)]


def test_merging_copies_a_range_once(sweep, database, tmp_path):
    tuned, _ = sweep(1, 100)
    sweep(200, 220, into=tmp_path / "all.db")
    for _ in range(2):
        tune_json("db", "merge", database, "--db", tmp_path / "all.db")
    merged, searched = sweep(1, 100, into=tmp_path / "all.db")
    assert (searched, merged.samples) == (False, tuned.samples)
    assert [(x.interval, x.best) for x in merged.intervals] == [(x.interval, x.best) for x in tuned.intervals]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("8192..1x64x64", "Write 1..8192"),
        ("0..8x64x64", "The first M is 0"),
        ("1..x64x64", "is not a range"),
        ("1..2..3x64x64", "is not a range"),
        ("1...8x64x64", "is not a range"),
        ("1..999999999x64x64", "too long"),
        ("1..8kx64x64", "not a whole number"),
        ("8x1..64x64", "only M may be a range"),
    ],
)
def test_a_bad_range_is_refused_by_its_cause(database, shape, cause):
    done = tune("gemm", "--shape", shape, "--db", database)
    assert (done.returncode, cause in done.stderr, database.exists()) == (2, True, False)
