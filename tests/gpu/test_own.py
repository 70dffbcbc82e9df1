"""Kernels of a user's own: right ones as far as C and PyTorch, and wrong ones to their messages."""

import pytest

from tests.gpu.test_deploying import output
from tests.kernels.own.copies import SPLIT, copy_of
from tests.support import ROOT, cuda_include, loaded_driver, tune, tune_json
from tuner._core.hardware import HOPPER, Target
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._kernels.builder import Builder
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.own.reading import read_definition
from tuner._kernels.pruning import survey
from tuner.runtime import load

pytestmark = pytest.mark.gpu

ONE = ("TILE = [16, 32, 64]", "TILE = 64"), ("DEPTH = [16, 32, 64]", "DEPTH = 32"), ("= [1, 2, 4, 8]", "= 4")
SPIN = """unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  if (blockIdx.x + blockIdx.y == 0)
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 8000000000ull);
  float sums"""
FAULTS = {
    "barrier": (("__syncthreads();  // the tiles are whole", ""), ["wrong_result", "missing barrier"]),
    "edge": (("if (m < M &&", "if (m0 + TILE <= M &&"), ["wrong_result", "at M=511", "every row from 448 on"]),
    "spin": (("float sums", SPIN), ["timeout", "still running after 5 s"]),
}


def test_a_new_kernel_is_tuned_and_its_bundle_runs_from_c_and_python(tmp_path):
    torch = pytest.importorskip("torch")
    assert tune("new", "k", cwd=tmp_path).returncode == 0
    own = "--kernel", "k/kernel.toml"
    (result,) = tune_json("gemm", "--shape", "1024x1024x1024", *own, "--trials", 4, cwd=tmp_path)
    assert (result["family"], result["trials"], result["incumbent"]["time_us"] > 0) == ("k", {"ok": 4}, True)
    assert tune("export", "--format", "bundle", "--out", "b", *own, "--kernels-only", cwd=tmp_path).returncode == 0
    bundle, program = tmp_path / "b", tmp_path / "gemm"
    output("c++", "-O2", "-I", bundle, "-I", cuda_include(), "examples/gemm.cpp", loaded_driver(), "-o", program)
    assert "tuned for M=1024" in output(program, "1001", "1024", "1024")
    table, (a, b) = load(bundle), torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(table.linear(a, b), (a.double() @ b.double().t()).bfloat16(), rtol=0.01, atol=0.01)
    assert table.report().hits == 1


@pytest.mark.parametrize(("edit", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported_as_what_it_is(tmp_path, database, edit, words):
    path = copy_of(tmp_path / "k", *ONE, edit)
    done = tune("gemm", "--shape", "512x512x512", "--kernel", path, "--time-limit", "5s", "--db", database)
    assert (done.returncode, [word in done.stderr for word in words]) == (1, [True] * len(words)), done.stderr
    assert ("barrier" in done.stderr) == ("missing barrier" in words)


def test_a_range_of_it_is_tuned_and_verified(tmp_path, database):
    rows = tune_json("gemm", "--shape", "1..40x256x256", "--kernel", copy_of(tmp_path / "k", *ONE), "--db", database)
    assert ({row["family"] for row in rows}, rows[0]["first_m"], rows[-1]["last_m"]) == ({"k"}, 1, 40)


@pytest.mark.parametrize(
    ("folder", "kind"),
    [
        *((folder, {"layout": "nn"}) for folder in sorted(ROOT.glob("examples/ladder/*"))),
        (SPLIT, {}),
        (SPLIT, {"dtype": "fp16", "epilogue": "alpha+bias+relu"}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_examples_are_right_at_ragged_sizes(bench, gpu, folder, kind):
    if folder == SPLIT and gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    problem = make_problem((131, 256, 192) if "tensor" in folder.name else (131, 77, 200), **kind)
    builder, candidates = Builder(Templates(), Target(gpu)), survey(read_definition(folder), problem, Target(gpu))[0]
    bench.prepare(problem, Protocol(max_operand_sets=1), 20)
    for candidate in candidates[:2]:
        assert bench.screen(builder.build(candidate.config, problem)).error < 3e-3
