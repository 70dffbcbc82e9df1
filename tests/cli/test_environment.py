"""Commands on machines that lack something, and with outputs that must not or cannot be written."""

import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib

import pytest

from tests.store.records import store_result
from tests.support import ROOT, TUNE, tune
from tuner._core.errors import TunerError
from tuner._store import connection
from tuner.runtime import load


def tune_after(setup, *arguments):
    code = f"import sys\n{setup}\nfrom tuner._cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_reading_the_database_imports_no_array_library(database):
    store_result(database)
    setup = "import atexit\natexit.register(lambda: print({'numpy', 'pandas'} & set(sys.modules)))"
    assert tune_after(setup, "db", "list", "--db", database).stdout.endswith("set()\n")


def test_no_history_is_still_accepted():
    assert (
        tune("gemm", "--shape", "8x64x64", "--dry-run", "--arch", "sm_80", "--trials", 1, "--no-history").returncode
        == 0
    )


def test_with_no_nvrtc_winners_are_listed_with_staleness_unknown(database):
    store_result(database)
    setup = "from cuda.bindings import nvrtc\nnvrtc.nvrtcVersion = lambda: open('/absent/libnvrtc.so')"
    for command in (["list"], ["show", "--shape", "64x64x64"]):
        assert json.loads(tune_after(setup, "db", *command, "--json", "--db", database).stdout)[0]["stale"] is None
        assert "unknown whether" in tune_after(setup, "db", *command, "--db", database).stdout
    assert "Cannot load NVRTC" in tune_after(setup, "db", "list", "--stale", "--db", database).stderr


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [("plotly", "report", ["report"]), ("distributed", "dask", ["workload", "benchmarks/llama.csv", "--devices", "0"])],
)
def test_a_missing_extra_is_named_with_a_command_that_installs_it(module, extra, command):
    done = tune_after(f"sys.modules[{module!r}] = None", *command)
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    assert shlex.split(done.stderr.partition("with: ")[2]) == [sys.executable, "-m", "pip", "install", *requirements]


def test_too_old_an_sqlite_is_named(database, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(TunerError, match=r"3\.26 or later is needed"), connection.writing(database):
        pass


@pytest.mark.parametrize(
    "command", ["db list", "db list --json", "export --format csv", "doctor", "--help", "db --help"]
)
def test_a_full_disk_under_standard_output_is_one_line(command):
    with os.fdopen(os.open("/dev/full", os.O_WRONLY), "w") as full:
        done = subprocess.run([*TUNE, *command.split()], cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Cannot write the output: No space left on device" in done.stderr


def test_a_databases_name_need_not_be_utf_8(tmp_path):
    store_result(odd := tmp_path / os.fsdecode(b"r\xe9sultats.db"))
    commands = [
        ["db", "list"],
        ["doctor"],
        ["report", "--out", tmp_path / "report.html"],
        ["export", "--format", "csv"],
    ]
    for command in [*([*words, "--db", odd] for words in commands), ["db", "merge", odd, "--db", tmp_path / "all.db"]]:
        done = tune(*command)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", [["export", "--format", "json"], ["export", "--format", "bundle"], ["report"]])
def test_no_output_replaces_a_database(database, tmp_path, command):
    store_result(database)
    before = shutil.copy(database, other := tmp_path / "other.db").read_bytes()
    assert tune(*command, "--out", other, "--db", database).returncode == 2
    assert other.read_bytes() == before


def test_saved_misses_do_not_replace_a_database(database, tmp_path):
    store_result(database)
    tune("export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", database)
    with pytest.raises(ValueError, match="is a database"):
        load(tmp_path / "bundle").save_misses(database)


def test_a_replaced_table_keeps_its_permissions(database, tmp_path):
    store_result(database)
    (out := tmp_path / "winners.csv").touch(0o600)
    assert tune("export", "--format", "csv", "--out", out, "--db", database).returncode == 0
    assert (out.stat().st_mode & 0o777, out.read_text()[:4]) == (0o600, "gpu,")
