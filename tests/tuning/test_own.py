"""A user's kernel through the search, the database and the commands. The compiles are real, and the times made up."""

import pickle
import shutil
from pathlib import Path

import optuna
import pytest

from tests.deploy.test_header import build
from tests.kernels.own.copies import copy_of
from tests.support import ROOT, small_space, tune, tune_json
from tests.tuning.timetable import PICKS, Timetable
from tuner._core.errors import InputError, NoKernelError
from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._core.ranges import Range
from tuner._core.results import Pick, Status
from tuner._measure.bench import Fault, Screening, Turn
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner

GPU, PROBLEM = typical_gpu("sm_80"), make_problem((64, 64, 64))
SHAPE = "--shape", PROBLEM.shape
SMALL = ("DEPTH = [16, 32, 64]", "DEPTH = [16]"), ("ROWS_EACH = [1, 2, 4, 8]", "ROWS_EACH = [8]")


class ByTile(Timetable):
    """Ours take 10 us and the user's their TILE, unless `is_wrong` for that tile at that M."""

    def __init__(self, is_wrong=lambda tile, m: False):
        super().__init__({})
        self.is_wrong = is_wrong

    def prepare(self, problem, protocol, time_limit_s):
        self.m = problem.m
        return super().prepare(problem, protocol, time_limit_s)

    def screen(self, entrant, best_us=None):
        return Screening(self._time(entrant, False), 1e-3)

    def turn(self, entrant, settle_ms, measure_ms):
        return Turn(self._time(entrant, True))

    def _time(self, entrant, sustained):
        if isinstance(entrant, Pick):
            return PICKS[entrant.rank][sustained]
        if self.is_wrong(tile := entrant.variant.config.get("TILE"), self.m):
            raise Fault(Status.WRONG_RESULT, "every row from 48 on")
        return tile or 10


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Our own search is kept to one config."""
    space = Recipe(Options(space=small_space(tmp_path / "space.toml"))).space
    monkeypatch.setattr("tuner._tuning.options.built_in_space", lambda _: space)
    monkeypatch.setattr(Recipe, "_built_in_restrictions", lambda _: {})
    return copy_of(tmp_path / "mine", *SMALL)


def tuner_for(path, database, bench=None):
    return Tuner(GPU, bench or ByTile(), database, Recipe(Options(kernel=path)), lambda _: None)


def test_it_races_our_best_and_is_read_back_by_its_file_or_its_name(path, database, tmp_path):
    result, _ = tuner_for(path, database).tune(PROBLEM)
    assert (result.best.variant.family, result.best.timing.time_us) == ("mine", 16)
    assert result.search.incumbent.variant.family == "mma"
    assert not tuner_for(path, database).tune(PROBLEM).searched

    assert [row["family"] for row in tune_json("db", "list", "--db", database)] == ["mma"]
    (shown,) = tune_json("db", "show", *SHAPE, "--kernel", path, "--db", database)
    assert (shown["config"]["TILE"], shown["stale"], shown["incumbent"]["time_us"]) == (16, False, 10)
    (explained,) = tune_json("explain", *SHAPE, "--kernel", "mine", "--db", database)
    assert (explained["occupancy"]["threads"], explained["occupancy"]["blocks"]) == (32, 16)
    assert explained["knobs"][0]["knob"] == "TILE"
    assert "__syncthreads" in tune("explain", *SHAPE, "--kernel", path, "--source", "--db", database).stdout
    assert ".entry gemm" in tune("explain", *SHAPE, "--kernel", path, "--ptx", "--db", database).stdout

    path.with_name("kernel.cu").write_text(path.with_name("kernel.cu").read_text() + "// edited")
    export = "export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", database, "--kernel"
    assert "as it is now" in tune(*export, path).stderr
    assert tune(*export, "mine").returncode == 0
    assert tune_json("lookup", *SHAPE, "--bundle", tmp_path / "bundle")[0]["family"] == "mine"
    build("c", tmp_path / "bundle", ROOT / "tests/deploy/probe.c", "-shared", "-fPIC", "-o", tmp_path / "probe.so")


def test_one_that_beats_ours_is_the_winner_for_every_command(path, database, tmp_path):
    path.write_text(path.read_text().replace("TILE = [16, ", "TILE = [8, 16, ").replace("[8]", "[2]"))
    tuner_for(path, database).tune(PROBLEM)
    shutil.rmtree(path.parent)
    assert [(row["family"], row["stale"]) for row in tune_json("db", "list", "--db", database)] == [("mine", False)]
    for command in (["explain", *SHAPE], ["report", "--out", tmp_path / "report.html"], ["db", "prune"]):
        assert (done := tune(*command, "--db", database)).returncode == 0, done.stderr


def test_a_wrong_edge_is_found_though_the_tuned_m_has_none(path, database):
    bench = ByTile(lambda tile, m: tile == 16 and m % 16)
    assert tuner_for(path, database, bench).tune(PROBLEM).result.best.variant.config["TILE"] == 32
    with pytest.raises(NoKernelError, match=r"wrong_result, with TILE=.*: at M=127, every row from 48 on"):
        tuner_for(path, database, ByTile(lambda tile, m: tile and m % 16)).tune(make_problem((128, 64, 64)))


def test_ms_that_a_precondition_rules_out_are_not_tried(path, database):
    path.write_text(path.read_text().replace("ions = []", 'ions = ["m % TILE == 0"]'))
    bench = ByTile(lambda tile, m: tile and m % tile)
    assert tuner_for(path, database, bench).tune(PROBLEM).result.search.trials == {"ok": 3}


def test_one_that_does_not_compile_is_refused_before_the_gpu_is_used(path, database):
    path.with_name("kernel.cu").write_text("int x = TILE + DEPTH + ROWS_EACH + oops;")
    with pytest.raises(InputError, match=r"kernel\.cu:1: error"):
        tuner_for(path, database, bench := ByTile()).tune(PROBLEM)
    assert not hasattr(bench, "m")


def test_a_range_is_tuned_from_a_recipe_that_has_left_its_files_behind(path, database):
    parcel = pickle.dumps(Recipe(Options(kernel=path, budget_s=5)))
    shutil.rmtree(path.parent)
    tuner = Tuner(GPU, ByTile(lambda tile, m: tile == 64), database, pickle.loads(parcel), lambda _: None)
    tuned, _ = tuner.tune_range(Range(1, make_problem((40, 64, 64))))
    assert [(x.interval, x.best.variant.config["TILE"]) for x in tuned.intervals] == [((1, 40, "kernel"), 16)]
    assert tune("export", "--format", "csv", "--kernel", "mine", "--db", database).stdout.count("mine") == 1


def test_optuna_opens_the_exported_studies(path, database, tmp_path):
    tuner_for(path, database, ByTile(lambda tile, m: tile == 64)).tune(PROBLEM)
    command = "export", "--format", "optuna", "--out", (out := tmp_path / "a study.db"), "--db", database
    assert "Wrote 2 studies" in tune(*command).stderr
    (name,) = (name for name in optuna.get_all_study_names(f"sqlite:///{out}") if name.startswith("mine, 64x64x64"))
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{out}")
    assert (study.best_params, study.best_value) == ({"TILE": 16, "DEPTH": 16, "ROWS_EACH": 8}, 16)
    fates = {trial.params["TILE"]: (trial.state.name, trial.user_attrs["status"]) for trial in study.trials}
    assert fates == {16: ("COMPLETE", "ok"), 32: ("COMPLETE", "ok"), 64: ("FAIL", "wrong_result")}
    assert "is a database" in tune(*command).stderr
    out.unlink()
    assert "Wrote 1 study" in tune(*command, "--kernel", path).stderr


def test_a_new_kernel_passes_a_dry_run_and_is_never_written_over(tmp_path):
    assert tune("new", "k", cwd=tmp_path).returncode == 0
    command = "gemm", "--shape", "1024x1024x1024", "--kernel", "k/kernel.toml", "--dry-run", "--arch", "sm_90a"
    (run,) = tune_json(*command, "--trials", 2, cwd=tmp_path)
    assert (run["valid"], [candidate["family"] for candidate in run["candidates"]]) == (30, ["k", "k"])
    Path(tmp_path, "k/kernel.cu").write_text("mine")
    assert "exists already" in tune("new", "k", cwd=tmp_path).stderr
    assert Path(tmp_path, "k/kernel.cu").read_text() == "mine"
