"""`Table.gemm` and the C header on real kernels of every variety."""

import ctypes
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.deploy.test_header import build
from tests.entries import any_entry, make_bundle
from tests.gpu.test_kernels import TWO_SETS
from tests.support import build_all, loaded_driver
from tests.varieties import VARIETIES, varied
from tuner._core.card import Card
from tuner._core.entry import Entry, Vendor
from tuner._core.hardware import HOPPER
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported
from tuner._kernels.families import Mma, Simt, Wgmma
from tuner._workloads.importer import read_workload
from tuner.runtime import load

torch = pytest.importorskip("torch")
from tests.arithmetic import assert_follows_the_arithmetic, problems  # noqa: E402
from tests.gemm_calls import assert_right, call_of  # noqa: E402

pytestmark = pytest.mark.gpu

SHAPE = 200, 272, 512


def entry_for(problem, gpu):
    if reason := why_unsupported(problem, gpu):
        pytest.skip(reason)
    bk = 128 // problem.element_bytes
    config = Wgmma(128, 64, bk, store_buffers=0, split_k="stream") if gpu.arch == HOPPER else Mma(64, 64, bk)
    (kernel,) = build_all([Simt(64, 64) if problem.dtype == "fp32" else config], problem, gpu)
    return Entry(Card.of(gpu), gpu.arch, problem, "kernel", kernel, 1e4, None, "cold")


@pytest.fixture
def table_of(tmp_path, gpu, allow_tf32):
    def make(problem, entry=None):
        allow_tf32(problem.dtype == "tf32")
        return load(make_bundle(tmp_path / "bundle", [entry or entry_for(problem, gpu)]))

    return make


def servers(table):
    known = table._dispatcher.routes.by_key.values()
    return {type(part.bound).__name__ for pair in known for part in pair if hasattr(part, "bound")}


@pytest.mark.parametrize("name", VARIETIES)
def test_a_tuned_problem_runs_its_kernel_and_a_miss_is_saved_to_tune_next(table_of, tmp_path, name):
    table = table_of(varied(name, SHAPE))
    for m in (200, 160):
        problem = varied(name, (m, *SHAPE[1:]))
        case, call = call_of(problem, "cuda")
        assert_right(table.gemm(**call), problem, case, call)
    assert servers(table) == {"BoundPlan"}

    other = varied(name, (32, 48, 256))
    case, call = call_of(other, "cuda")
    assert_right(table.gemm(**call), other, case, call)
    table.save_misses(tmp_path / "missed.csv")
    assert read_workload(tmp_path / "missed.csv").rows == [("missed", other)]


@pytest.mark.parametrize(
    "kind",
    [{"epilogue": "alpha+beta+bias+gelu"}, {"dtype": "e4m3", "scaling": "row"}, {"batch": 2}, {"dtype": "int8"}],
    ids=str,
)
def test_an_entry_that_cublaslt_won_calls_it_with_this_calls_values(table_of, bench, gpu, kind):
    problem = make_problem((208, 272, 512), **kind)
    entry, setup = entry_for(problem, gpu), bench.prepare(problem, TWO_SETS, 20)
    if setup.picks[0].separate_pass:
        pytest.skip("cuBLASLt cannot do it all on this card")
    table = table_of(
        problem, replace(entry, backend="cublaslt", vendor=Vendor(setup.toolchain.cublaslt_version, setup.picks[0], 1))
    )
    nearby = [] if problem.batch > 1 else [replace(problem, m=176)]  # a plain batch is PyTorch's at another M
    for asked in (problem, problem, *nearby):
        case, call = call_of(asked, "cuda")
        assert_right(table.gemm(**call), asked, case, call, slack=0.005 * (problem.dtype != "int8"))
    assert servers(table) == {"BoundMatmul"}


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_scales_that_are_powers_of_two_change_no_digit(table_of, scaling):
    problem = make_problem(SHAPE, "e4m3", out_dtype="fp32", scaling=scaling)
    table, (_, call) = table_of(problem), call_of(problem, "cuda")

    def scaled(a, b):
        return table.gemm(
            **call | {"a_scale": torch.full_like(call["a_scale"], a), "b_scale": torch.full_like(call["b_scale"], b)}
        )

    assert torch.equal(scaled(2**-9, 2**4), scaled(1, 1) / 32)
    assert servers(table) == {"BoundPlan"}


def test_the_maximum_runs_on_across_replays_of_a_graph(table_of):
    problem = varied("to fp8", SHAPE)
    table, (case, call), graph = table_of(problem), call_of(problem, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = table.gemm(**call)
    graph.replay()
    assert_right(result, problem, case, call)
    first = call["amax"].item()
    for factor, expected in ((0.5, first), (8, 4 * first)):
        call["a"] *= factor
        graph.replay()
        assert call["amax"].item() == expected


def test_the_output_may_be_the_addend_and_a_zero_beta_ignores_it(table_of):
    problem = varied("everything", SHAPE)
    table, (case, call) = table_of(problem), call_of(problem, "cuda")
    assert table.gemm(**call, out=call["addend"]) is call["addend"]
    assert_right(call["addend"], problem, case, call)
    call["addend"].fill_(torch.nan)
    assert table.gemm(**call | {"beta": 0}).isfinite().all()


def test_linear_uses_an_entry_that_fuses_its_bias(table_of):
    problem = make_problem(SHAPE, epilogue="bias")
    table, (case, call) = table_of(problem), call_of(problem, "cuda")
    assert_right(table.linear(call["a"], call["b"].t(), call["bias"]), problem, case, call)
    assert (servers(table), table.misses) == ({"BoundPlan"}, {})


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((1, 256, 512), {"dtype": "int8", "weights": "int4", "scaling": "row"}),
        ((8, 128, 128), {"dtype": "e4m3", "scaling": "block"}),
        ((1, 128, 128), {"dtype": "e4m3", "scaling": "block"}),
    ],
    ids=str,
)
def test_scales_that_look_like_another_scalings_still_hit(table_of, gpu, shape, kind):
    problem = make_problem(shape, **kind)
    table, (case, call) = table_of(problem, any_entry(problem, gpu)), call_of(problem, "cuda")
    assert_right(table.gemm(**call), problem, case, call)
    assert (servers(table), table.misses) == ({"BoundPlan"}, {})


@settings(max_examples=25)
@given(problems(), st.booleans())
def test_a_hit_and_a_miss_both_follow_the_fp32_arithmetic(table_of, gpu, problem, reduced):
    assume(not why_unsupported(problem, gpu))
    hit = table_of(problem, any_entry(problem, gpu))
    miss = table_of(problem, any_entry(make_problem((1, 8, 8)), gpu))
    for table in (hit, miss):
        assert_follows_the_arithmetic(table, problem, "cuda", reduced)
    assert (hit.misses, len(miss.misses)) == ({}, 1)


def test_the_c_header_runs_a_scaled_gated_product_into_fp8(gpu, tmp_path):
    problem = varied("fp8 blocks gated", SHAPE)
    bundle, (case, call) = make_bundle(tmp_path / "bundle", [entry_for(problem, gpu)]), call_of(problem, "cuda")
    driver = loaded_driver()
    build(
        "c",
        bundle,
        Path(__file__).with_name("gated.c"),
        "-shared",
        "-fPIC",
        "-x",
        "none",
        driver,
        "-o",
        tmp_path / "gated.so",
    )
    result = torch.empty((problem.m, problem.out_n), dtype=call["out_dtype"], device="cuda")
    workspace = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    buffers = call["a"], call["b"], result, *(call[x] for x in ("a_scale", "b_scale", "out_scale", "amax")), workspace
    numbers = problem.m, problem.n, problem.k, *(x.data_ptr() for x in buffers), len(workspace)
    torch.cuda.synchronize()
    assert ctypes.CDLL(str(tmp_path / "gated.so")).gated((ctypes.c_int64 * len(numbers))(*numbers)) == 0
    assert_right(result, problem, case, call)
