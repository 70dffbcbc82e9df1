import pytest

from tests.support import build_all, sql, tune, tune_json
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._kernels.families import Mma, Skinny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("place", [[], ["--devices", "0"]], ids=["here", "dask"])
def test_a_workload_is_tuned_then_answered_from_the_database(tmp_path, database, gpu, place):
    if place:
        pytest.importorskip("distributed")
    (tmp_path / "shapes").write_text("m,n,k,dtype,count\n16,512,512,bf16,3\n200,256,128,fp16,1\n8,8,8,fp64,1\n")
    command = "workload", tmp_path / "shapes", "--trials", 4, "--db", database, *place
    rows = tune_json(*command)
    assert [(row["gpu"], row["status"], row["count"]) for row in rows] == [
        (gpu.name, "ok", 3),
        (gpu.name, "ok", 1),
        (gpu.name, "unsupported", 1),
    ]
    assert all(row["speedup"] == pytest.approx(row["cublaslt_us"] / row["time_us"]) for row in rows[:2])
    assert "time in 4 of 5 calls" in tune(*command).stdout
    assert sql(database, "SELECT count(*) FROM trials") == [(8,)]


def test_only_a_kernel_far_behind_the_best_gets_a_short_look(bench, gpu):
    problem = make_problem((4096, 4096, 4096))
    (kernel,) = build_all([Mma(32, 32, 32, 16, 16, 2, 1, "xor", 1, 128)], problem, gpu)
    bench.prepare(problem, Protocol(max_operand_sets=1), 20)
    full = bench.screen(kernel)
    rough = bench.screen(kernel, full.time_us / 1e4)
    assert (full.cut_short, rough.cut_short, rough.error) == (False, True, pytest.approx(full.error))
    assert not bench.screen(kernel, 1e4 * full.time_us).cut_short


def test_a_chain_is_verified_and_timed_with_every_start(bench, gpu):
    if gpu.arch != "sm_90a":
        pytest.skip("The kernels are Hopper's.")
    problems = [make_problem((1, 4096, 4096)), make_problem((1, 6144, 4096), epilogue="beta")]
    starts = {}, {"resident": 2}, {"dependent": "late"}, {"dependent": "off"}
    first, second = (build_all([Skinny(8, 64, stages=3, split=2, **x) for x in starts], p, gpu) for p in problems)
    bench.prepare_chain(problems, Protocol(), 20)
    for kernels in zip(first, second, strict=True):
        one, two = zip(problems, kernels, strict=True)
        assert min(bench.time_chain([one, two, two, None])) > 0


def test_a_workload_checks_its_winners_in_their_order(tmp_path, database, gpu):
    (tmp_path / "shapes").write_text("m,n,k,weights\n1,6144,4096,int4\n1,4096,4096,int4\n")
    done = tune("workload", tmp_path / "shapes", "--trials", 4, "--db", database)
    assert (done.returncode, "In their order, 2 calls at M=1 took" in done.stderr) == (0, gpu.capability >= 90)
