import json
from dataclasses import replace

import pytest

from tests.store.records import GPU, store_result
from tests.support import sql, tune, tune_json
from tuner._core.problem import make_problem

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def filled(database):
    """cuBLASLt has won the second problem."""
    store_result(database)
    store_result(database, make_problem((512, 64, 64)))
    sql(database, "UPDATE baselines SET time_us = 9.99 WHERE run_id = 2")
    return database


def export(database, folder, *options):
    done = tune("export", "--format", "bundle", "--out", folder, "--db", database, *options, **NO_GPU)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "manifest.json").read_text())["entries"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_is_the_same_byte_for_byte(filled, tmp_path):
    store_result(filled, gpu=replace(GPU, name="H200"))
    assert [entry["gpu"] for entry in export(filled, tmp_path / "one")] == ["H100", "H100", "H200"]
    export(filled, tmp_path / "two")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_where_cublaslt_won_the_entry_says_so_unless_kernels_are_forced(filled, tmp_path):
    assert [entry["backend"] for entry in export(filled, tmp_path / "b")] == ["kernel", "cublaslt"]
    assert [entry["backend"] for entry in export(filled, tmp_path / "b", "--kernels-only")] == ["kernel", "kernel"]
    for options, backend in (([], "cublaslt"), (["--kernels-only"], "kernel")):
        assert json.loads(tune("export", "--format", "json", "--db", filled, *options).stdout)[1]["backend"] == backend


def test_an_export_can_be_filtered(filled, tmp_path):
    assert [entry["m"] for entry in export(filled, tmp_path / "b", "--shape", "512x64x64", "--dtype", "bfloat16")] == [
        512
    ]
    assert (
        tune("export", "--format", "bundle", "--out", tmp_path / "c", "--db", filled, "--layout", "tt").returncode == 1
    )
    assert not (tmp_path / "c").exists()


def test_lookup_answers_alike_from_the_database_and_its_bundle(filled, tmp_path):
    export(filled, tmp_path / "b")
    shapes = [word for m in (64, 62, 100, 200, 400) for word in ("--shape", f"{m}x64x64")]
    found = tune_json("lookup", *shapes, "--db", filled, **NO_GPU)
    assert [(row["match"], row["tuned_m"], row["backend"]) for row in found] == [
        ("exact", 64, "kernel"),
        ("nearest", 64, "kernel"),
        ("nearest", 64, "cublaslt"),
        ("miss", None, None),
        ("nearest", 512, "cublaslt"),
    ]
    assert tune_json("lookup", *shapes, "--bundle", tmp_path / "b", **NO_GPU) == found
    assert "M=64 is more than a factor of 2 away" in tune("lookup", *shapes, "--db", filled, **NO_GPU).stdout


@pytest.mark.parametrize("card", [["--gpu", "A100"], ["--gpu", "H100", "--sm-count", "114"]])
def test_lookup_for_another_card_misses(filled, card):
    assert tune_json("lookup", "--shape", "64x64x64", *card, "--db", filled)[0]["match"] == "miss"


def test_verify_refuses_a_spoiled_bundle_before_it_asks_for_a_gpu(filled, tmp_path):
    export(filled, tmp_path / "b")
    assert "--dry-run" in tune("verify", tmp_path / "b", **NO_GPU).stderr
    (tmp_path / "b/gemm_tuner.h").write_text("")
    done = tune("verify", tmp_path / "b", **NO_GPU)
    assert (done.returncode, "gemm_tuner.h is truncated or altered" in done.stderr) == (2, True)
