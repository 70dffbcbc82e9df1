import os
import subprocess
import sys

import pytest
import torch

from tests.vllm.models import TOKENS, plain
from tests.vllm.running import Server
from tuner._vllm import BUNDLE_VARIABLE, logger, register
from tuner.runtime import BundleError


def test_without_the_variable_it_imports_nothing_heavy():
    program = """
import importlib.metadata, sys
(plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="gemm_tuner")
plugin.load()()
print(sorted(name for name in sys.modules if name.split(".")[0] in ("tuner", "torch", "numpy", "vllm", "cuda")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['tuner', 'tuner._vllm']\n"


def test_a_folder_that_is_no_bundle_stops_vllm(tmp_path, monkeypatch):
    monkeypatch.setenv(BUNDLE_VARIABLE, str(tmp_path / "missing"))
    with pytest.raises(BundleError, match="missing"):
        Server(plain(tmp_path))


def test_another_release_gets_one_warning_and_no_change(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(os, "environ", {BUNDLE_VARIABLE: str(tmp_path)})
    monkeypatch.setattr("vllm.__version__", "0.36.1")
    monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))
    register(), register()
    assert len(warnings) == 1
    assert "vLLM 0.35 and this is 0.36.1" in warnings[0]


def test_vllm_compiles_again_for_another_bundle(tmp_path, tune, monkeypatch):
    from vllm import envs

    tune(folder := plain(tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(BUNDLE_VARIABLE, "bundle")
    register()
    assert os.environ[BUNDLE_VARIABLE] == str(tmp_path / "bundle")
    first = envs.compile_factors()
    tune(folder, tokens=(1, 64))
    monkeypatch.setenv(BUNDLE_VARIABLE, str((tmp_path / "bundle").rename(tmp_path / "other")))
    register()
    assert envs.compile_factors() != first


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"enforce_eager": True}, "without CUDA graphs"),
        ({"dtype": "float32"}, "neither bfloat16 nor float16"),
        ({"dtype": "float16"}, "no winner for N=384, K=128, fp16"),
    ],
)
def test_a_model_that_is_left_alone_gives_vllms_own_bits(tmp_path, tune, log, arguments, reason):
    own = Server(folder := plain(tmp_path / "model"), **arguments).logits(TOKENS)
    report = tune(folder)
    assert torch.equal(Server(folder, **arguments).logits(TOKENS), own)
    assert any(reason in line for line in log)
    assert report().calls == 0


def test_batch_invariance_is_left_to_vllm(tmp_path, tune, log, monkeypatch):
    tune(folder := plain(tmp_path / "model"))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    Server(folder)
    assert "serves no layer, since VLLM_BATCH_INVARIANT is set" in log[0]
