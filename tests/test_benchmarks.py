import subprocess
import sys

import pytest

from benchmarks import replay
from benchmarks.agreement import gaps
from tests.entries import entry, make_bundle
from tests.store.records import GPU, PROBLEM, store_result
from tests.support import ROOT, sql, tune
from tests.tuning.timetable import Timetable
from tuner._core.problem import make_problem
from tuner._workloads.importer import read_workload
from tuner.runtime import load


@pytest.fixture(scope="module")
def recording():
    return next(replay.recordings(ROOT / "benchmarks/recorded.db.xz", "sm_90a"))


def test_the_kept_recording_replays_whatever_part_of_todays_spaces_it_covers(recording):
    """A space may outgrow the recording, which only a GPU can renew. The replay then states its coverage."""
    assert 6 <= len(recording.points) <= recording.valid
    assert replay.shortfall(recording, range(len(recording.points))) == 0


@pytest.mark.parametrize("sampler", replay.SAMPLERS)
def test_no_sampler_gets_more_trials_than_another(recording, sampler):
    tried = replay.search(sampler, replay.without_estimates(recording), 6, 0)
    assert len(set(tried)) == len(tried) <= 6


def test_a_partial_recording_is_not_passed_off_as_exhaustive(database):
    store_result(database)
    command = [sys.executable, "-m", "benchmarks.replay", database, "--trials", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no problem has enough recorded" in done.stderr


def test_agreement_races_only_winners_that_differ(tmp_path):
    other, first, second = make_problem((8, 8, 8)), tmp_path / "first", tmp_path / "second"
    for database in (first, second):
        store_result(database)
        store_result(database, other)
    code = "source_zlib, options, cubin_zlib, plan"
    sql(second, f"UPDATE kernels SET ({code}) = (SELECT {code} FROM kernels WHERE id = 1), nvrtc_version = id + 12.0")
    sql(second, "UPDATE winners SET finalist_id = 2 WHERE problem_id = 1")
    assert dict(gaps(first, second, GPU, Timetable({1: 10, 2: 11}))) == {other: 0, PROBLEM: pytest.approx(0.1)}


@pytest.mark.parametrize("name", ["llama-gptq", "llama-awq", "llama-lossless", "qwen3-moe", "gpt-oss"])
def test_the_checkpoints_benchmark_runs_on_a_tiny_model(tmp_path, monkeypatch, name):
    pytest.importorskip("transformers")
    from benchmarks import checkpoints

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 32, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {} if "llama" in name else {"num_local_experts": 8, "moe_intermediate_size": 64}
    for constant, value in {"BATCHES": [2], "PROMPT_TOKENS": 4, "NEW_TOKENS": 2}.items():
        monkeypatch.setattr(checkpoints, constant, value)
    monkeypatch.setattr("tuner._programs.timing._TURN_S", 1e-9)
    monkeypatch.setattr("benchmarks.checkpoints.RACE_S", 1e-9)
    checkpoints.write_checkpoint(name, plain := checkpoints.plain_model(name, "cpu", **sizes), tmp_path)
    assert tune("workload", tmp_path, "--for", "transformers", "--list").returncode == 0
    (figures,) = checkpoints.measure(name, plain, tmp_path, load(make_bundle(tmp_path / "bundle", [entry()])))
    assert list(figures["ms"]) == ["ours", "plain", *["grouped_mm"] * ("llama" not in name)]


@pytest.mark.parametrize("weights", ["dense", "int4", "bf12"])
def test_the_layer_benchmark_asks_only_for_products_that_it_tunes(tmp_path, monkeypatch, weights):
    pytest.importorskip("torch")
    from benchmarks import layer

    monkeypatch.setattr(layer, "SIZES", ((512, 256), (256, 256), (768, 256), (256, 384)))
    monkeypatch.setattr(layer.subprocess, "run", lambda *_, **__: None)
    make_bundle(tmp_path / "bundle", [entry()])
    table = layer.tuned_table(weights, tmp_path / "unused.db", tmp_path)
    layers = [[layer.random_weight(weights, *sizes) for sizes in layer.SIZES]]
    for m in layer.BATCHES:
        for run in layer.ways_to_run(table, layers, m).values():
            run()
    asked = {call.problem for call in table._dispatcher.routes.by_key.values()}
    assert asked == {demand.problem for demand in read_workload(tmp_path / "layer.json").demands}
