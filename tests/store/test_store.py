import copy
import lzma
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.store.records import BASELINE, GPU, PROBLEM, kernel, store_result, trial
from tests.support import ROOT, sql
from tuner._core.errors import InputError
from tuner._core.problem import make_problem
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._store.schema import MIGRATIONS


def winners(path):
    with connection.reading(path) as db:
        return Reader(db).winners()


def python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT)


def test_what_is_stored_comes_back_whole(tmp_path):
    path = tmp_path / "odd name?#%é.db"
    result = store_result(path)
    assert (result.gpu, result.problem, result.baseline, result.speedup) == (GPU, PROBLEM, BASELINE, 1.2)
    assert (result.search.pruned, result.search.trials) == ({"threads": 5}, {"ok": 3})
    assert [finalist.timing.time_us for finalist in result.search.runners_up] == [11.0]
    with connection.reading(path) as db:
        assert Reader(db).winners() == [result]
        assert Reader(db).kernel(result.best.digest) == kernel()
        assert Reader(db).kernel(result.best.digest).digest == result.best.digest
        assert Reader(db).trials(result.run_id) == [trial(1), trial(2), trial(3)]
    assert list(tmp_path.iterdir()) == [path]


def test_the_key_is_the_whole_problem_and_the_card(database):
    store_result(database)
    with connection.reading(database) as db:
        answer = Reader(db).answer
        assert answer(replace(GPU, clock_mhz=1), PROBLEM, {})
        assert not answer(GPU, PROBLEM, {"families": ["mma"]})
        for change in ({"name": "H800"}, {"sm_count": 114}):
            assert not answer(replace(GPU, **change), PROBLEM, {})
        for change in (
            {"m": 1},
            {"dtype": "fp16"},
            {"layout": "nn"},
            {"out_dtype": "fp32"},
            {"epilogue": "bias"},
            {"batch": 2},
        ):
            assert not answer(GPU, replace(PROBLEM, **change), {})


def test_eight_processes_create_and_write_one_database_at_once(tmp_path, database):
    code = """
import sys
from pathlib import Path
from tests.store.records import *
from tests.support import wait_until
path, me = Path(sys.argv[1]), int(sys.argv[2])
path.with_name(f"ready{me}").touch()
wait_until(lambda: len(list(path.parent.glob("ready*"))) == 8)
for m in (1, 2, 3, 10 + me):
    store_result(path, make_problem((m, 8, 8)), trials=20)
"""
    processes = [python(code, database, index) for index in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert sql(database, "SELECT count(*) FROM trials") == [(8 * 4 * 20,)]
    assert len(winners(database)) == 11
    assert sql(database, "PRAGMA integrity_check") == [("ok",)]


def test_a_writer_killed_in_mid_batch_loses_only_that_batch(tmp_path, database):
    result = store_result(database)
    code = """
import os, sys
from pathlib import Path
from tests.store.records import *
def batch():
    yield from [trial()] * 3000
    os.kill(os.getpid(), 9)
with connection.writing(Path(sys.argv[1])) as db:
    recorder = begin(db)
    recorder.add_trials([trial()], 1.0)
    db.execute("PRAGMA cache_size = 1")  # so that half-written pages reach the file
    recorder.add_trials(batch(), 2.0)
"""
    assert python(code, database).wait() == -9
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) == 2, "a journal should have been left"
    assert winners(database) == [result]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    store_result(database)
    assert sql(database, "SELECT count(*) FROM trials") == [(3 + 1 + 3,)]


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE winners (name TEXT)")


def overwritten(path):
    data = path.read_bytes()
    path.write_bytes(data[:8192] + b"\xff" * (len(data) - 8192))


@pytest.mark.parametrize("opener", [connection.reading, connection.writing])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("m,n,k\n" * 99), "not a database"),
        (lambda path: path.write_text("\n"), "not a gemm-tuner database"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (overwritten, "damaged"),
        (foreign, "not a gemm-tuner database"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "newer gemm-tuner"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained_and_left_untouched(tmp_path, database, opener, spoil, cause):
    store_result(database)
    spoil(database)
    before = database.read_bytes()
    with pytest.raises(InputError, match=cause), opener(database) as db:
        Reader(db).winners()
    assert database.read_bytes() == before
    assert list(tmp_path.iterdir()) == [database]


def test_a_read_only_database_can_be_read_and_not_written(database):
    result = store_result(database)
    database.chmod(0o444)
    before = database.read_bytes()
    assert winners(database) == [result]
    with pytest.raises(InputError, match="read-only"):
        store_result(database)
    assert database.read_bytes() == before


def test_reading_creates_nothing(tmp_path, database):
    with pytest.raises(InputError, match="no database at"):
        winners(database)
    assert list(tmp_path.iterdir()) == []
    database.touch()
    assert winners(database) == []
    assert database.read_bytes() == b""


def test_a_missing_folder_or_a_folder_for_a_file_is_named(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        store_result(tmp_path / "absent" / "x.db")
    with pytest.raises(InputError, match="not a file"):
        store_result(tmp_path)


@pytest.fixture
def next_release(database, monkeypatch):
    """A database of today's schema, and tomorrow's migrations in force."""
    store_result(database)
    migrations = copy.deepcopy(MIGRATIONS)
    monkeypatch.setattr(connection, "MIGRATIONS", migrations)
    migrations(name="later")(lambda db: db.execute("ALTER TABLE runs ADD COLUMN note TEXT DEFAULT 'new'"))
    return migrations


def test_an_older_database_is_migrated_in_memory_to_read_and_on_disk_to_write(database, next_release):
    before, ((version,),) = database.read_bytes(), sql(database, "PRAGMA user_version")
    with connection.reading(database) as db:
        assert db.execute("SELECT note FROM runs").fetchall() == [("new",)]
    assert database.read_bytes() == before
    with connection.writing(database) as db:
        assert len(Reader(db).winners()) == 1
    assert sql(database, "SELECT note, user_version FROM runs, pragma_user_version") == [("new", version + 1)]


def test_a_migration_that_fails_changes_nothing(database, next_release):
    next_release(name="broken")(lambda db: 1 / 0)
    before = database.read_bytes()
    with pytest.raises(ZeroDivisionError):
        store_result(database)
    assert database.read_bytes() == before


def test_a_database_from_before_scales_keeps_its_winners_and_takes_scaled_ones(database):
    database.write_bytes(lzma.decompress((ROOT / "benchmarks/recorded.db.xz").read_bytes()))
    before = winners(database)
    assert (len(before), sql(database, "PRAGMA user_version")) == (8, [(2,)])
    scaled = [make_problem((8, 8, 8), "e4m3", scaling=scaling) for scaling in ("row", "block")]
    scaled += [make_problem((8, 8, 64), weights="int4", zero_points=zeros) for zeros in (False, True)]
    scaled += [make_problem((8, 8, 64), experts=experts) for experts in (0, 4)]
    scaled.append(make_problem((8, 8, 64), prologue="rms_norm"))
    added = [store_result(database, problem) for problem in scaled]
    assert sorted(winners(database), key=repr) == sorted([*before, *added], key=repr)
    assert sql(database, "PRAGMA foreign_key_check") == []
    summary = "SELECT sum(zero_points), max(experts), min(weights), sum(prologue = 'rms_norm') FROM results"
    assert sql(database, summary) == [(1, 4, "dense", 1)]
