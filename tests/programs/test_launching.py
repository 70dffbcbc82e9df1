"""`tune record` and `tune run`."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from tests.entries import entry, make_bundle
from tests.support import ROOT, TUNE, tune, tune_json
from tuner._workloads.importer import read_workload

pytest.importorskip("torch")

APP = """
import importlib.util, sys
assert importlib.util.find_spec("torch")
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 32, bias=False)).bfloat16()
torch.compile(model)(torch.randn(16, 64).bfloat16()).square().sum().backward()
for m in range(3, 9):
    torch.randn(m, 24) @ torch.randn(24, 40)
torch.randn(2, 2).double() @ torch.randn(2, 2).double()
print(sys.argv[1:], input(), getattr(sys, "customised", False))
sys.exit(3)
"""


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle", [entry(16)])


def start(*arguments, path=""):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), *sys.path])}
    return subprocess.Popen([*TUNE, *map(str, arguments)], cwd=ROOT, env=environment, text=True, **pipes)


def listed(path):
    rows = tune_json("workload", path, "--list")
    return {(x["first_m"], x["m"], x["n"], x["k"], x["layout"], x["epilogue"]): x["count"] for x in rows}


@pytest.mark.parametrize("command", ["record", "run"])
def test_the_program_keeps_its_arguments_streams_exit_code_and_own_customisation(tmp_path, bundle, command):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    ours = ["--out", tmp_path / "shapes.csv"] if command == "record" else [bundle]
    process = start(command, *ours, "--", sys.executable, "-c", APP, "--out", "a b", "--", "-h", path=tmp_path)
    out, errors = process.communicate("typed\n", timeout=280)
    assert (process.returncode, out) == (3, "['--out', 'a b', '--', '-h'] typed True\n"), errors
    if command == "run":
        assert "it rate" in errors
        return
    assert "no kernel takes torch.float64" in errors
    assert listed(tmp_path / "shapes.csv") == {
        (16, 16, 128, 64, "nt", "bias"): 1,
        (16, 16, 32, 128, "nt", "none"): 1,
        (16, 16, 128, 32, "nn", "none"): 1,
        (32, 32, 128, 16, "tn", "none"): 1,
        (128, 128, 64, 16, "tn", "none"): 1,
        (3, 8, 40, 24, "nn", "none"): 6,
    }


def test_the_ranks_of_torchrun_and_forked_children_are_added_up(tmp_path):
    (tmp_path / "app.py").write_text("""
import multiprocessing, torch
def work():
    torch.ones(4, 8) @ torch.ones(8, 2)
work()
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join()
""")
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    done = tune("record", "--out", tmp_path / "shapes.csv", *torchrun, tmp_path / "app.py")
    assert done.returncode == 0, done.stderr
    assert listed(tmp_path / "shapes.csv") == {(4, 4, 2, 8, "nn", "none"): 4}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program_and_what_it_ran_is_kept(tmp_path, request, number):
    app = """
import glob, os, time, torch
torch.ones(4, 8) @ torch.ones(8, 2)
while not any("fp32" in open(x).read() for x in glob.glob(os.environ["TUNE_PROGRAM_COUNTS"] + "/*.json")):
    time.sleep(0.1)
print(flush=True)
time.sleep(200)
"""
    # A shell starts a background job with SIGINT ignored, which a child inherits unless there is a handler.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with start("record", "--out", tmp_path / "shapes.csv", sys.executable, "-c", app) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(100) == -number
    assert listed(tmp_path / "shapes.csv") == {(4, 4, 2, 8, "nn", "none"): 1}


def test_run_serves_modules_compiled_or_not_and_prints_the_hit_rate(tmp_path, bundle):
    app = """
import pytest, torch
from tests.pretend_gpu import pretend_gpu
pretend_gpu(pytest.MonkeyPatch())
model, x = torch.nn.Linear(512, 256, bias=False).bfloat16().requires_grad_(False), torch.randn(16, 512).bfloat16()
exact = x.float() @ model.weight.float().t()
for y in (model(x), torch.compile(model)(x), x @ model.weight.t()):
    torch.testing.assert_close(y.float(), exact, rtol=0.02, atol=0.02)
"""
    forced = make_bundle(tmp_path / "forced", [replace(entry(), forced=True)])
    done = tune("run", forced, "--", sys.executable, "-c", app)
    assert done.returncode == 0, done.stderr
    assert "Hit rate 100.0% of 3 products" in done.stderr


def test_experts_are_recorded_as_grouped_products_and_run_as_them(tmp_path):
    pytest.importorskip("transformers")
    app = """
import pytest, torch, transformers
from tests.pretend_gpu import pretend_gpu
from tuner.runtime import _fused
pretend_gpu(pytest.MonkeyPatch())
run = _fused._run
_fused._run = lambda table, asked, *out: print(asked.activation) or run(table, asked, *out)
config = transformers.Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=96, num_experts=6, num_experts_per_tok=2)
experts = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
weights, choices = torch.rand(8, 6).bfloat16().topk(2)
experts(torch.randn(8, 64).bfloat16(), choices, weights)
"""
    assert tune("record", "--out", tmp_path / "shapes.csv", "--", sys.executable, "-c", app).returncode == 0
    problems = [demand.problem for demand in read_workload(tmp_path / "shapes.csv").demands]
    assert {str(problem) for problem in problems} == {
        "16x192x64 bf16 nt 6 experts with gated_silu",
        "16x64x96 bf16 nt 6 experts",
    }
    kernel = replace(entry().kernel, plan=replace(entry().kernel.plan, preconditions=()))
    entries = [replace(entry(), problem=problem, kernel=kernel, time_us=200.0, forced=True) for problem in problems]
    done = tune("run", make_bundle(tmp_path / "experts", entries), "--", sys.executable, "-c", app)
    assert (done.returncode, done.stdout) == (0, "gated_silu\nNone\n"), done.stderr


def test_a_program_with_no_products_leaves_an_earlier_recording_alone(tmp_path):
    (out := tmp_path / "shapes.csv").write_text("earlier")
    done = tune("record", "--out", out, "--", "sh", "-c", "exit 5")
    assert (done.returncode, out.read_text(), "No process imported PyTorch" in done.stderr) == (5, "earlier", True)


def test_bad_input_is_refused_before_the_program_starts(tmp_path, bundle):
    touch = "touch", tmp_path / "ran"
    for arguments, words in (
        (("record", "--out", tmp_path / "absent/shapes.csv", *touch), "Cannot write"),
        (("record", "--out", tmp_path, *touch), "not a regular file"),
        (("record", "--out", "-", *touch), "Standard output"),
        (("run", tmp_path, *touch), "not a bundle"),
        (("run", bundle, "--"), "Give a command"),
        (("run", bundle, "--", "no-such-program"), "Cannot run 'no-such-program'"),
    ):
        done = tune(*arguments)
        assert (done.returncode, words in done.stderr, touch[1].exists()) == (2, True, False), done.stderr
