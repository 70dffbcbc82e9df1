import json
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT, tune, tune_json
from tests.workloads.reading import CAPTURED
from tests.workloads.test_traces import trace

LLAMA = ROOT / "benchmarks/llama-8b.json"


def test_a_list_needs_no_gpu_and_makes_no_database(tmp_path):
    rows = tune_json("workload", LLAMA, "--tp", 8, "--tokens", "1, 16", "--tokens", 4096, "--list", cwd=tmp_path)
    assert len(rows) == 15
    expected = {"m": 1, "n": 768, "k": 4096, "dtype": "bf16", "layout": "nt", "batch": 1, "count": 32}
    assert expected.items() <= rows[0].items()
    assert list(tmp_path.iterdir()) == []


def test_a_list_says_what_has_no_kernel_and_reads_back_as_itself(tmp_path):
    log = (CAPTURED / "cublaslt.log").read_text()
    (tmp_path / "log").write_text(log + trace(kind="R_64F"))
    rows = tune_json("workload", tmp_path / "log", "--list")
    assert [(row["dtype"], row["status"]) for row in rows[-2:]] == [("e4m3", "ok"), ("fp64", "unsupported")]
    (tmp_path / "saved").write_text(json.dumps(rows))
    assert tune_json("workload", tmp_path / "saved", "--list") == rows
    text = tune("workload", tmp_path / "log", "--list").stdout
    assert "Problems: 34. Calls: 77." in text
    assert "fp64 nt: No kernel takes fp64" in text


def test_skipped_lines_are_listed_on_standard_error(tmp_path):
    (tmp_path / "counts").write_text("m,n,k,count\n1,1,1,0\n1,1,1,0\n1,1,1,1\n1,1,1,0\n")
    assert tune("workload", tmp_path / "counts", "--list").stderr == "Skipped lines 2-3, 5: its count is 0.\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tokens", "0"], "whole numbers from 1"),
        (["--tokens", "4,096"], "whole numbers from 1"),
        (["--tp", "3"], "does not divide"),
        (["--dtype", "fp64"], "No problem can be tuned"),
        (["--devices", "some"], "0,1,3, or all"),
        (["--devices", "all", "--device", "0"], "Give one of them"),
        (["--scheduler", "tcp://127.0.0.1:port"], "is no address"),
        (["--scheduler", " "], "is no address"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(database, arguments, cause):
    done = tune("workload", LLAMA, *arguments, "--db", database)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert not database.exists()


def test_a_scheduler_that_does_not_answer_is_named(database):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        done = tune("workload", LLAMA, "--scheduler", address, "--db", database)
    assert done.returncode == 1
    assert f"No Dask scheduler answered at {address}" in done.stderr


def test_without_dask_the_command_that_installs_it_is_given():
    script = "import sys; sys.modules['distributed'] = None; from tuner._cli import main; main()"
    command = [sys.executable, "-c", script, "workload", LLAMA, "--devices", "all"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "-m pip install 'distributed>=" in done.stderr


def test_a_range_of_tokens_gives_each_layer_a_range_in_a_model_or_a_list():
    layers = tune_json("workload", "benchmarks/llama-8b.json", "--tokens", "1 .. 512, 4096", "--list")
    assert [(row["first_m"], row["last_m"]) for row in layers] == [(1, 512)] * 5 + [(4096, 4096)] * 5
    assert "1..64x14336x4096" in tune("workload", "benchmarks/llama.csv", "--tokens", "1..64", "--list").stdout
    for tokens, cause in (("64..1", "empty"), ("1..4,096", "not a list of ranges")):
        done = tune("workload", "benchmarks/llama-8b.json", "--tokens", tokens, "--list")
        assert (done.returncode, cause in done.stderr) == (2, True)


def test_lossless_lists_as_bf12_what_a_kernel_takes_and_refuses_a_file_with_none(tmp_path):
    file = tmp_path / "shapes.csv"
    file.write_text(
        "m,n,k,dtype,layout,experts\n1,8,64,bf16,nt,0\n1,8,48,bf16,nt,0\n1,8,64,bf16,nn,0\n9,8,64,bf16,nn,4\n"
    )
    listed = tune_json("workload", file, "--lossless", "--list")
    assert [f"{row['weights']} {row['layout']}" for row in listed] == ["bf12 nt", "dense nt", "dense nn", "bf12 nt"]
    done = tune("workload", file, "--lossless", "--dtype", "fp16", "--list")
    assert (done.returncode, "Leave out --lossless" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"model_type": "gemma"}, [], "--fuse knows the gated blocks of llama"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}, [], "are not fused"),
        ({}, ["--tp", 2], "on one GPU"),
    ],
)
def test_fuse_refuses_what_a_patch_would_not_fuse(tmp_path, changes, flags, words):
    pytest.importorskip("transformers")
    config = json.loads((ROOT / "benchmarks/llama-8b.json").read_text()) | {"num_hidden_layers": 1} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = tune("workload", tmp_path, "--fuse", *flags, "--list")
    assert (done.returncode, words in done.stderr) == (2, True)
