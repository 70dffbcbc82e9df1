"""The commands that need no GPU and change no database."""

import csv
import json
from dataclasses import replace

import pytest

from tests.store.records import GPU, store_result
from tests.support import tune, tune_json
from tests.tuning.timetable import Timetable
from tuner._core.problem import make_problem
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner
from tuner._workloads.importer import read_workload

ODD_NAME = '=cmd|"[bold]x", y'
READERS = [["db", "list"], ["db", "show", "--shape", "64x64x64"], ["export", "--format", "json"], ["doctor"]]


@pytest.fixture
def filled(database):
    store_result(database)
    store_result(database, make_problem((64, 64, 64), "fp16", "nn"))
    store_result(database, gpu=replace(GPU, name=ODD_NAME))
    return database


def test_list_gives_the_contracts_fields(filled):
    first, _ = tune_json("db", "list", "--gpu", "h100", "--db", filled)
    expected = {"m": 64, "n": 64, "k": 64, "dtype": "bf16", "layout": "nt", "batch": 1, "gpu": "H100", "family": "mma"}
    expected |= {"time_us": 10, "tflops": 2 * 64**3 / 1e7, "cublaslt_us": 12, "speedup": 1.2, "stale": True}
    assert {key: first[key] for key in expected} == pytest.approx(expected)
    assert first["config"]["bm"] == 32


def test_the_database_is_the_option_then_the_variable_then_the_working_directory(filled, tmp_path):
    assert len(tune_json("db", "list", "--db", filled, TUNE_DB="absent.db")) == 3
    store_result(tmp_path / "tuning.db")
    assert len(tune_json("db", "list", cwd=tmp_path, TUNE_DB=str(filled))) == 3
    assert len(tune_json("db", "list", cwd=tmp_path)) == 1


def test_show_narrows_by_type_and_explains_a_miss(filled):
    (shown,) = tune_json("db", "show", "--shape", "64,64,64", "--dtype", "half", "--db", filled)
    assert (shown["layout"], shown["pruned"], len(shown["runners_up"])) == ("nn", {"threads": 5}, 1)
    done = tune("db", "show", "--shape", "1x2x3", "--db", filled)
    assert done.returncode == 1
    assert "no result for 1x2x3" in done.stderr


def test_names_from_the_database_stay_text(filled, tmp_path):
    assert ODD_NAME in tune("db", "list", "--db", filled).stdout
    assert tune("export", "--format", "csv", "--out", tmp_path / "t.csv", "--db", filled).returncode == 0
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["gpu"] for row in rows] == [f"'{ODD_NAME}", "H100", "H100"]
    assert (json.loads(rows[0]["config"])["swizzle"], float(rows[0]["speedup"])) == ("xor", 1.2)


def test_a_name_that_the_locale_cannot_spell_is_escaped(database):
    store_result(database, gpu=replace(GPU, name="Zoë"))
    assert "Zo\\xeb" in tune("db", "list", "--db", database, PYTHONIOENCODING="ascii").stdout


def test_the_json_table_is_what_list_says(filled, tmp_path):
    assert tune("export", "--format", "json", "--out", tmp_path / "t.json", "--db", filled).returncode == 0
    table = json.loads((tmp_path / "t.json").read_text())
    assert [row | {"stale": True} for row in table] == tune_json("db", "list", "--db", filled)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--out", "test.db"], "is a database"),
        (["--out", "absent/t.csv"], "Cannot write"),
        (["--out", "."], "not a regular file"),
        (["--gpu", "B300"], "H100"),
    ],
)
def test_an_export_that_cannot_be_made_loses_nothing(filled, tmp_path, arguments, words):
    before = filled.read_bytes()
    done = tune("export", "--format", "csv", "--db", filled, *arguments, cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert (filled.read_bytes(), list(tmp_path.iterdir())) == (before, [filled])


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_reading_neither_changes_nor_creates_a_database(filled, tmp_path, command):
    before = filled.read_bytes()
    assert tune(*command, "--db", filled, CUDA_VISIBLE_DEVICES="").returncode == 0
    assert tune(*command, cwd=tmp_path).returncode == (0 if command == ["doctor"] else 2)
    assert (filled.read_bytes(), list(tmp_path.iterdir())) == (before, [filled])


@pytest.mark.parametrize("command", [*READERS, ["gemm", "--shape", "8x8x8"]], ids=" ".join)
def test_a_damaged_database_is_named_by_every_command(database, command):
    database.write_text("not a database" * 99)
    done = tune(*command, "--db", database)
    assert done.returncode == (1 if command == ["doctor"] else 2)
    assert f"{database} is damaged" in done.stdout + done.stderr


def test_shipped_results_are_read_from_anywhere_and_never_written(tmp_path):
    shape = "--shape", "16x4096x4096", "--gpu", "H200"
    for command in (
        ("db", "list"),
        ("lookup",),
        ("explain",),
        ("report",),
        ("export", "--format", "bundle", "--out", "b"),
    ):
        assert tune(*command, *shape, "--shipped", cwd=tmp_path, TUNE_DB="absent.db").returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"b", "report.html"}
    for command in ("db", "list", "--db", "x.db"), ("explain", *shape[:2], "--profile"), ("db", "prune"):
        done = tune(*command, "--shipped", cwd=tmp_path)
        assert (done.returncode, "--shipped" in done.stderr) == (2, True)


def test_a_normalised_lossless_product_goes_from_its_search_to_every_reader(database, tmp_path):
    flags = "--shape", "16x256x512", "--weights", "bf12", "--prologue", "RMSNorm"
    problem = make_problem((16, 256, 512), weights="bf12", prologue="rms_norm")
    recipe = Recipe(Options(families=["wgmma"], trials=1))
    recipe.scope = {}
    Tuner(GPU, Timetable(dict.fromkeys((4, 8, 16), 30)), database, recipe, lambda _: None).tune(problem)
    (row,) = tune_json("db", "list", "--db", database)
    assert (row["backend"], row["baseline"], row["stale"]) == ("kernel", "cublaslt dense without prologue", False)
    assert str(problem) in tune("explain", *flags, "--db", database).stdout
    for kind in ("csv", "json", "bundle"):
        assert tune("export", "--format", kind, "--out", tmp_path / kind, "--db", database).returncode == 0
    assert [read_workload(tmp_path / kind).demands[0].problem for kind in ("csv", "json")] == [problem] * 2
    found = [tune("lookup", *given, "--bundle", tmp_path / "bundle", "--json") for given in (flags, flags[:4])]
    assert ['"exact"' in done.stdout for done in found] == [True, False]
    assert tune("report", "--out", tmp_path / "report.html", "--db", database).returncode == 0
