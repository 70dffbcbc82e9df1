"""`tune db merge` and `tune db prune`."""

import lzma
import shutil
from dataclasses import replace

import pytest

from tests.store.records import GPU, PROBLEM, begin, kernel, store_result, trial
from tests.support import ROOT, sql, tune, tune_json
from tuner._core.errors import TunerError
from tuner._core.problem import make_problem
from tuner._core.results import Status, Timing
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._store.writer import Standing

REAL = ROOT / "tuning.db"
OTHER = make_problem((8, 8, 8))


def contents(path):
    """Everything that a reader can learn of the winners, less the ids of rows."""
    with connection.reading(path) as db:
        store = Reader(db)
        return [
            (replace(won, run_id=0, search=replace(won.search, run_id=0)), store.kernel(won.best.digest))
            for won in store.winners()
        ]


def merged(target, *sources):
    return [(row["runs"], row["trials"], row["winners"]) for row in tune_json("db", "merge", *sources, "--db", target)]


def test_a_merge_brings_everything_once_and_says_where_from(database, tmp_path):
    store_result(database, gpu=replace(GPU, name="Z"))
    own = contents(database)
    first, again = merged(database, REAL, REAL)
    assert first == tuple(sql(REAL, f"SELECT count(*) FROM {table}")[0][0] for table in ("runs", "trials", "winners"))
    assert (again, contents(database)) == ((0, 0, 0), contents(REAL) + own)
    merged(tmp_path / "third.db", database)
    assert sql(tmp_path / "third.db", "SELECT DISTINCT origin FROM run_log ORDER BY 1") == [
        ("test.db",),
        ("tuning.db",),
    ]


def test_copies_of_an_older_database_share_their_runs(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(lzma.decompress((ROOT / "benchmarks/recorded.db.xz").read_bytes()))
    assert merged(tmp_path / "a", tmp_path / "b") == [(0, 0, 0)]


def test_the_later_winner_stands_whichever_way_round(tmp_path):
    for name, day in (("a", "02"), ("b", "01")):
        store_result(tmp_path / name)
        sql(tmp_path / name, "UPDATE runs SET finished_at = ?", f"2026-01-{day}")
    for target, order in (("ab", "ab"), ("ba", "ba")):
        merged(tmp_path / target, *(tmp_path / name for name in order))
        assert sql(tmp_path / target, "SELECT origin FROM results") == [("a",)]


def test_a_run_that_has_gone_on_since_is_completed(database, tmp_path):
    with connection.writing(tmp_path / "busy") as db:
        (recorder := begin(db)).add_trials([trial(1)], 1)
        assert merged(database, tmp_path / "busy") == [(1, 1, 0)]
        recorder.add_trials([trial(2)], 2)
        recorder.finish([Standing(kernel(), Timing(9, 0, None, ()), 0)], None)
    assert merged(database, tmp_path / "busy") == [(1, 1, 1)]
    assert contents(database) == contents(tmp_path / "busy")


def test_a_kernel_that_failed_in_either_database_does_not_win(tmp_path):
    store_result(tmp_path / "sound")
    store_result(tmp_path / "failed")
    with connection.writing(tmp_path / "failed") as db:
        begin(db).disqualify(kernel().digest, replace(trial(), status=Status.WRONG_RESULT))
    for target, order in (("x", ("sound", "failed")), ("y", ("failed", "sound"))):
        merged(tmp_path / target, *(tmp_path / name for name in order))
        assert contents(tmp_path / target) == []


def test_a_bad_source_changes_nothing(database, tmp_path):
    store_result(database)
    (tmp_path / "bad").write_text("no database" * 99)
    before = database.read_bytes()
    for source in (tmp_path / "bad", tmp_path / "absent", database):
        assert tune("db", "merge", REAL, source, "--db", database).returncode == 2
    assert database.read_bytes() == before


def test_prune_previews_and_then_keeps_every_answer(database):
    shutil.copy(REAL, database)
    store_result(database)
    store_result(database)
    before, answers = database.read_bytes(), contents(database)
    preview = tune_json("db", "prune", "--db", database)
    assert database.read_bytes() == before
    assert tune_json("db", "prune", "--yes", "--db", database) == [row | {"removed": True} for row in preview] != []
    assert (contents(database), tune_json("db", "prune", "--db", database)) == (answers, [])
    assert sql(database, "PRAGMA foreign_key_check") == []


def test_prune_keeps_faults_and_what_a_rerun_would_resume(database):
    with connection.writing(database) as db:
        begin(db).add_trials([replace(trial(9), status=Status.TIMEOUT)], 1)
    for _ in range(2):
        store_result(database)
    with connection.writing(database) as db:
        begin(db).add_trials([trial()], 1)
    tune_json("db", "prune", "--yes", "--db", database)
    assert sql(database, "SELECT id FROM runs") == [(1,), (3,), (4,)]


@pytest.mark.parametrize("options", [(), ("--winners", "--dtype", "bf16")])
def test_prune_keeps_a_run_that_is_still_going(database, options):
    with connection.writing(database) as db:
        (slow := begin(db)).add_trials([trial()], 1)
        for _ in range(2):
            store_result(database)
        tune_json("db", "prune", "--yes", *options, "--db", database)
        slow.add_trials([trial(2)], 2)
        assert slow.finish([Standing(kernel(), Timing(9, 0, None, ()), 0)], None).search.trials == {"ok": 2}
    assert sql(database, "PRAGMA foreign_key_check") == []


def test_a_run_that_has_been_silent_for_a_day_is_pruned_and_is_told_so(database):
    with connection.writing(database) as db:
        stopped = begin(db)
        sql(database, "UPDATE runs SET started_at = '2026-01-01T00:00:00+00:00'")
        tune_json("db", "prune", "--yes", "--winners", "--dtype", "bf16", "--db", database)
        store_result(database, OTHER)  # takes the same id
        with pytest.raises(TunerError, match="pruned while it was stopped"):
            stopped.add_trials([trial()], 1)


def test_winners_go_only_when_selected(database):
    for problem in (PROBLEM, OTHER):
        store_result(database, problem)
    assert tune("db", "prune", "--winners", "--yes", "--db", database).returncode == 2
    (row,) = tune_json("db", "prune", "--winners", "--shape", "8x8x8", "--yes", "--db", database)
    assert (row["winner"], [won.problem for won, _ in contents(database)]) == (True, [PROBLEM])
