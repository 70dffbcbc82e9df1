import os
import pty
import subprocess
import sys

import pytest

from tests.support import ROOT, TUNE, edited_templates, small_space, tune, tune_json
from tuner._core.hardware import ARCHITECTURES

DRY = "gemm", "--dry-run", "--shape", "64x512x512"


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_dry_run_compiles_and_prunes_with_no_gpu_and_no_database(tmp_path, arch):
    (run,) = tune_json(*DRY, "--arch", arch, "--trials", 4, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert [run[key] for key in ("m", "n", "k", "dtype", "layout", "batch")] == [64, 512, 512, "bf16", "nt", 1]
    assert 1 <= len(run["candidates"]) <= 4
    families = {"sm_90a": {"mma", "wgmma", "skinny"}, "sm_75": {"simt"}}.get(arch, {"mma"})
    assert {c["family"] for c in run["candidates"]} == families
    for candidate in run["candidates"]:
        assert {"bm", "bn", "bk", *["stages", "swizzle"] * (arch != "sm_75")} <= set(candidate["config"])
        assert min(candidate["registers"], candidate["shared_bytes"]) > candidate["spill_bytes"] == 0
    assert run["pruned"]["shared_memory"] > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("arch", "kind"), [("sm_89", ()), ("sm_100", ("--scaling", "block"))])
def test_most_of_a_dry_run_of_fp8_survives_outside_hopper(arch, kind):
    (run,) = tune_json("gemm", "--dry-run", "--shape", "1024x4096x4096", "--dtype", "e4m3", "--arch", arch, *kind)
    assert len(run["candidates"]) >= 12


def test_limits_tighten_a_dry_run():
    (run,) = tune_json(*DRY, "--arch", "sm_90a", "--trials", 6, "--max-registers", 64, "--max-smem", "32KiB")
    assert run["candidates"]
    assert all(c["registers"] <= 64 and c["shared_bytes"] <= 32768 for c in run["candidates"])


def test_each_distinct_shape_gets_one_result(tmp_path):
    shapes = "--shape", "64, 512, 512", "--shape", "1×2×3"
    runs = tune_json(
        *DRY, *shapes, "--arch", "80", "--dtype", "torch.half", "--space", small_space(tmp_path / "s.toml")
    )
    assert [(run["m"], run["dtype"], len(run["candidates"])) for run in runs] == [(64, "fp16", 1), (1, "fp16", 1)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shape", "0x1x1"], "at least 1"),
        (["--shape", "-1x1x1"], "M is -1"),
        (["--dtype", "fp8"], "e4m3 needs sm_89"),
        (["--scaling", "column"], "tensor, row, block"),
        (["--layout", "xy"], "nt, nn, tn, tt"),
        (["--budget", "soon"], "Write 10s"),
        (["--budget", "0"], "above zero"),
        (["--trials", "0"], "--trials"),
        (["--family", "tensor"], "mma, wgmma, skinny"),
        (["--family", "wgmma"], "pruned (architecture"),
        (["--max-smem", "100"], "shared_memory"),
        (["--space", "absent.toml"], "Cannot read absent.toml"),
        (["--templates", "."], "none of the templates"),
        (["--arch", "sm_70"], "Unknown architecture"),
        (["--nonesuch"], "tune gemm --help"),
    ],
)
def test_bad_input_exits_2_with_a_line_or_two(tmp_path, arguments, words):
    done = tune(*DRY, "--arch", "sm_80", "--json", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    message = done.stderr[done.stderr.index("Error: ") :]
    assert words in message
    assert len(message.splitlines()) <= 2


def test_a_template_that_does_not_compile_ends_the_run(tmp_path):
    edited_templates(tmp_path, "Accumulators acc = {};", "Accumulators acc = {}")
    done = tune(*DRY, "--arch", "sm_80", "--templates", tmp_path)
    assert done.returncode == 2
    assert "mma.cu.j2 does not compile: kernel.cu" in done.stderr


@pytest.mark.parametrize("command", [["gemm", "--shape", "8x8x8"], ["bench", ROOT / "benchmarks/core.csv"]])
def test_with_no_gpu_the_message_points_to_a_dry_run(tmp_path, command):
    done = tune(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "--dry-run" in done.stderr
    assert len(done.stderr.splitlines()) == 2
    assert list(tmp_path.iterdir()) == []


def test_a_terminal_gets_a_live_display_and_the_table_stays_on_standard_output(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TUNE, *DRY, "--arch", "80", "--space", small_space(tmp_path / "s.toml")]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}, text=True
    )
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "64x512x512 bf16 nt: pruning" in shown
    assert "\x1b[" in shown
    assert "1 valid configs, 1 compiled, 1 kept" in done.stdout


def test_help_loads_no_heavy_library():
    code = "import sys, tuner._cli; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"rich", "jinja2", "numpy", "optuna", "sqlite_utils", "pynvml"} & set(loaded)
