import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.entries import make_bundle
from tests.support import ROOT, cuda_include, loaded_driver, tune

pytestmark = pytest.mark.gpu


def output(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_cpp_example_runs_kernels_and_reports_the_rest(bundle, tmp_path):
    driver = loaded_driver()
    program = tmp_path / "gemm"
    output("c++", "-O2", "-I", bundle, "-I", cuda_include(), "examples/gemm.cpp", driver, "-o", program)
    assert "tuned for M=16" in output(program, "16", "4096", "4096")
    assert "tuned for M=256" in output(program, "201", "256", "256")
    assert "tuned for M=300" in output(program, "411", "301", "4099")
    assert "cuBLASLt won" in output(program, "16", "256", "7168")
    assert "Not tuned" in output(program, "1", "2", "3")


def test_the_pytorch_example_patches_a_model(bundle, tmp_path):
    pytest.importorskip("torch")
    assert "16x4096x4096: exact" in output(sys.executable, "-m", "examples.model", bundle, tmp_path / "missed.csv")
    assert "missed,16,1000,4096,bf16,nt," in (tmp_path / "missed.csv").read_text()


def test_verify_passes_a_sound_entry_and_fails_a_slow_or_wrong_one(entries, tmp_path):
    sound = next(entry for entry in entries if entry.problem.shape == "256x256x256")
    assert tune("verify", make_bundle(tmp_path / "sound", [sound])).returncode == 0

    other_layout = replace(sound, problem=replace(sound.problem, layout="nn"))
    done = tune("verify", make_bundle(tmp_path / "bad", [replace(sound, time_us=0.1), other_layout]), "--json")
    assert done.returncode == 1
    assert [row["status"] for row in json.loads(done.stdout)] == ["regressed", "wrong"]
