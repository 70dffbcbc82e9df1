import shutil

import pytest

from tests.store.records import store_result
from tests.support import ROOT, sql, tune, tune_json
from tuner._inspect.explain.explanation import explain
from tuner._store import connection
from tuner._store.reader import Reader

REAL = "--db", ROOT / "tuning.db", "--gpu", "H200"


def test_every_committed_winner_is_explained_and_none_beats_its_roofline():
    with connection.reading(ROOT / "tuning.db") as db:
        for result in Reader(db).winners(searches=False):
            found = explain(db, result.gpu, result.problem)
            assert found.roofline.least_us < result.best.timing.time_us
            assert found.path.tensor_cores == any(found.evidence.instructions[kind] for kind in ("HGMMA", "HMMA"))


def test_a_profile_and_the_probes_are_shown(database):
    shutil.copy(ROOT / "tuning.db", database)
    won = "SELECT kernel_id FROM winners JOIN finalists ON id = finalist_id WHERE problem_id = profiles.problem_id"
    sql(database, f"UPDATE profiles SET kernel_id = ({won})")
    (record,) = tune_json("explain", "--shape", "4096x4096x4096", "--db", database)
    text = " ".join(tune("explain", "--shape", "4096x4096x4096", "--db", database).stdout.split())
    assert f"tensor pipe was busy {record['profile']['tensor_pipe']:.1%}" in text
    assert f"keeps {record['numerics']['accumulator_bits']} bits and rounds toward zero" in text
    assert {peer["matches"] for peer in record["same_bits"]} == {True, False}
    assert tune("explain", "--shape", "8x8x8", "--profile", *REAL).returncode == 2


def test_the_words_fit_and_give_the_figures():
    (record,) = tune_json("explain", "--shape", "16x4096x4096", *REAL)
    text = tune("explain", "--shape", "16x4096x4096", *REAL).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert f"memory bounds it at {record['roofline']['least_us']:.2f} us" in " ".join(text.split())
    assert record["knobs"][0]["knob"] in text


@pytest.mark.parametrize(
    ("flag", "words"), [("--source", "__global__"), ("--ptx", "wgmma.mma_async"), ("--sass", "HGMMA")]
)
def test_a_listing_is_of_the_winner(flag, words):
    assert words in tune("explain", "--shape", "16x4096x4096", flag, *REAL).stdout
    done = tune("explain", "--shape", "1x2x3", flag, *REAL)
    assert (done.returncode, "has not been tuned" in done.stderr) == (1, True)


def test_with_no_database_an_architecture_is_enough(tmp_path):
    command = "explain", "--shape", "5x7x9"
    text = " ".join(tune(*command, "--arch", "sm_80", cwd=tmp_path).stdout.split())
    assert ("5x8x16 bf16 nt would" in text, "not been tuned" in text) == (True, True)
    done = tune(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "--arch" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_kernel_that_cannot_be_disassembled_costs_only_that_section(database):
    store_result(database)
    done = tune("explain", "--shape", "64x64x64", "--gpu", "H100", "--db", database)
    assert (done.returncode, "nvdisasm could not read" in done.stdout, "raster" in done.stdout) == (0, True, True)
