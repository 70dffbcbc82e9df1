"""Packed weights and experts, through the runtime, the C header and the command line."""

import ctypes
import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.deploy.test_header import build
from tests.entries import make_bundle
from tests.gpu.test_kernels import faults
from tests.gpu.test_precisions import supported
from tests.support import build_all, edited_templates, loaded_driver, sample_configs, tune, tune_json
from tests.varieties import SERVING, varied
from tuner._core.card import Card
from tuner._core.entry import Entry
from tuner._core.hardware import HOPPER
from tuner._kernels.families import Mma, Qgemv, Skinny, Wgmma
from tuner._workloads.importer import read_workload
from tuner.runtime import load, pack, pack_lossless

torch = pytest.importorskip("torch")
from tests.gemm_calls import assert_right, call_of  # noqa: E402

pytestmark = pytest.mark.gpu

SHAPE = 200, 272, 512


@pytest.fixture(autouse=True)
def _hopper(gpu):
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")


def bundle_of(folder, gpu, configs):
    entries = [
        Entry(Card.of(gpu), gpu.arch, problem, "kernel", *build_all([config], problem, gpu), 1e4, None, "cold")
        for problem, config in configs.items()
    ]
    return make_bundle(folder, entries)


@pytest.mark.parametrize("name", SERVING)
def test_a_tuned_problem_runs_its_kernel_and_a_miss_is_right_in_a_graph(tmp_path, gpu, name):
    config = Wgmma(64, 64, 128, 3, store_buffers=0, swap=1)
    table = load(bundle_of(tmp_path / "bundle", gpu, {varied(name, SHAPE): config}))
    for m in (200, 160):
        problem = varied(name, (m, *SHAPE[1:]))
        case, call = call_of(problem, "cuda")
        assert_right(table.gemm(**call), problem, case, call)
    assert table.misses == {}

    other, graph = varied(name, (32, 48, 256)), torch.cuda.CUDAGraph()
    case, call = call_of(other, "cuda")
    assert_right(table.gemm(**call), other, case, call, slack=0.01)
    with torch.cuda.graph(graph):
        result = table.gemm(**call)
    graph.replay()
    assert_right(result, other, case, call, slack=0.01)
    table.save_misses(tmp_path / "missed.csv")
    assert read_workload(tmp_path / "missed.csv").rows == [("missed", other)]


@pytest.mark.parametrize("name", ["int4", "int8 weights zeros", "fp8 weights fp16"])
def test_one_weight_serves_every_m_and_every_mapping_widens_it_exactly(tmp_path, gpu, name):
    """An identity for A gives back the weight, with every code in it."""
    kind, fp8 = SERVING[name], name.startswith("fp8")
    mappings = {4: Qgemv(8, 16), 16: Skinny(16, 64), 64: Wgmma(64, 64, swap=1), 128: Mma(64, 64), 256: Wgmma(128, 64)}
    problems = {varied(name, (m, 40, 256)): config for m, config in mappings.items()}
    table = load(bundle_of(tmp_path / "bundle", gpu, problems))
    bits, groups = 4 if name == "int4" else 8, (40, 256 // kind["group_size"])
    codes = (torch.arange(40 * 256, device="cuda").view(40, 256) * 37 // 5 % 2**bits).byte()
    zeros = torch.randint(0, 2**bits, groups, device="cuda") if kind.get("zero_points") else None
    if fp8:
        codes = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn)
    elif zeros is None:
        codes = codes.int() - 2 ** (bits - 1)
    weight = pack(codes, torch.randn(groups, device="cuda") / 8, zeros, bits=bits, dtype=kind.get("dtype", "bf16"))
    dense = weight.unpack()
    terms = {"alpha": 1, "activation": "gelu"} if fp8 else {}
    for m in mappings:
        result = torch.cat([table.gemm(rows, weight, **terms) for rows in torch.eye(256).to(dense).split(m)])
        if fp8:
            torch.testing.assert_close(result, torch.nn.functional.gelu(dense.t(), approximate="tanh"))
        else:
            assert torch.equal(result, dense.t())
    assert table.misses == {}


def test_a_bf12_kernel_multiplies_by_every_bit_that_was_packed(tmp_path, gpu):
    """An identity for A gives back the weight, which has every normal bf16 in it."""
    mappings = {8: Skinny(8, 40, split=3), 16: Skinny(16, 64, 256, 2, teams=2), 128: Wgmma(128, 256, swap=1)}
    problems = {varied("bf12", (m, 2032, 1024)): config for m, config in mappings.items()}
    table = load(bundle_of(tmp_path / "bundle", gpu, problems))
    dense, magnitudes = torch.randn(2032, 1024).bfloat16(), torch.arange(0x80, 0x7F80)
    dense.view(torch.int16).view(-1)[::32] = torch.cat([magnitudes, magnitudes - 0x8000])
    weight, identity = pack_lossless(dense.cuda()), torch.eye(1024).to("cuda", torch.bfloat16)
    for m in mappings:
        assert torch.equal(torch.cat([table.linear(rows, weight) for rows in identity.split(m)]).cpu(), dense.t())
    dense = torch.ones(2032, 1024).bfloat16()
    dense[0, 5], dense[1, 1023], dense[2, 0], dense[2, 700] = torch.inf, torch.nan, torch.inf, -torch.inf
    for m in mappings:
        result = table.linear(torch.ones_like(identity[:m]), pack_lossless(dense.cuda()))
        assert str(result[-1, :4].tolist()) == "[inf, nan, nan, 1024.0]"
    assert table.misses == {}


@pytest.mark.parametrize("name", [name for name, kind in SERVING.items() if "experts" in kind])
def test_a_graph_follows_the_sizes_however_skewed_they_become(tmp_path, gpu, name):
    problem = varied(name, (1500, 272, 256))
    m, experts = problem.m, problem.experts
    zipf = [int(m / 2 ** (rank + 1)) for rank in range(experts)]
    ends = [*[0] * (experts - 1), m]
    routings = [
        ends,
        ends[::-1],
        zipf,
        zipf[::-1],
        [1] * experts,
        [0] * experts,
        [-7, 129, *[2**31 - 1] * (experts - 2)],
    ]
    cases = [call_of(problem, "cuda", sizes) for sizes in routings]
    kernels = build_all(sample_configs("wgmma", problem, gpu, 6), problem, gpu)
    assert kernels
    for index, kernel in enumerate(kernels):
        entry = Entry(Card.of(gpu), gpu.arch, problem, "kernel", kernel, 1e4, None, "cold")
        table, graph = load(make_bundle(tmp_path / str(index), [entry])), torch.cuda.CUDAGraph()
        call = cases[0][1] | {"expert_rows": torch.zeros(experts, dtype=torch.int32, device="cuda")}
        out = torch.empty((m, problem.out_n), dtype=call["out_dtype"], device="cuda")
        with torch.cuda.graph(graph):
            table.gemm(**call, out=out)
        for case, own in cases:
            call["expert_rows"].copy_(own["expert_rows"])
            out.view(torch.uint8).fill_(255)
            call.get("amax", out[:0]).zero_()
            graph.replay()
            assert (out.view(torch.uint8)[case.rows :] == 255).all()
            assert_right(out[: case.rows], problem, case, call)
        assert table.misses == {}


@pytest.mark.parametrize("name", ["int4", "mxfp4", "bf12", "sparse", "experts"])
def test_the_c_header_runs_them(gpu, tmp_path, name):
    problem = varied(name, SHAPE)
    bundle, (case, call) = (
        bundle_of(tmp_path / "bundle", gpu, {problem: Wgmma(64, 64, swap=1)}),
        call_of(problem, "cuda"),
    )
    source, library = Path(__file__).with_name("serving.c"), tmp_path / "serving.so"
    build("c", bundle, source, "-shared", "-fPIC", "-x", "none", loaded_driver(), "-o", library)
    result = torch.empty((problem.m, problem.n), dtype=torch.bfloat16, device="cuda")
    b = call["b"].data
    last = (problem.experts, call["expert_rows"].data_ptr()) if problem.experts else (len(b), 0)
    numbers = (ctypes.c_int64 * 8)(*SHAPE, *(x.data_ptr() for x in (call["a"], b, result)), *last)
    torch.cuda.synchronize()
    assert ctypes.CDLL(str(library)).serving(numbers, None if problem.experts else bytes(b[:40].tolist())) == 0
    assert_right(result, problem, case, call)


WIDEN, TILE = "common/weights/dequantise.cuh", "common/weights/packed_tile.cuh"
MISTAKES = {
    "a neighbour's scale": ("int4", TILE, "lane / 8 % 2);", "1 - lane / 8 % 2);"),
    "the first group's scale": ("int4 by int8", TILE, "(u32)k / LINE_K * LINES", "0"),
    "no zero point": ("int4 by fp8", WIDEN, "zero * 0x0101", "0x08080808"),
    "the first of two groups' scales": ("mxfp4", "common/weights/e2m1.cuh", "k % SPAN / PIECE_K + i", "0"),
    "no row's factor": ("nvfp4", "common/epilogue/epilogue.cuh", "sum *= extras.b_scale[min(n, N - 1)];", ""),
    "the first expert's codes": ("experts int4", TILE, '"expert" if experts else 0', "0"),
    "no corrections": ("bf12", "common/weights/bf12.cuh", "row.correct(pairs, table, k + offset);", ""),
    "the first expert's records": ("experts bf12", "common/epilogue/epilogue.cuh", "{{ each }}", "0"),
    "a norm with no epsilon": ("normed", "common/schedule/normalise_pass.cuh", " + epsilon", ""),
    "the usual positions": ("sparse", "common/weights/wgmma_sparse.cuh", "stored[batch][slab] ^ ", ""),
    "the first expert's scales": ("experts fp8 rows", "common/epilogue/epilogue.cuh", "{{ each }}", "0"),
    "the first expert's bias": ("experts gated", "common/epilogue/epilogue.cuh", "expert * N;", "0;"),
}


@pytest.mark.parametrize(("name", "file", "old", "new"), MISTAKES.values(), ids=MISTAKES)
def test_the_check_catches_a_kernel_that_is_wrong_on_purpose(bench, gpu, tmp_path, name, file, old, new):
    problem, config = supported(varied(name, (128, 256, 4096)), gpu), Wgmma(64, 64, 128, store_buffers=0, swap=1)
    right, wrong = (build_all([config], problem, gpu, x)[0] for x in (None, edited_templates(tmp_path, old, new, file)))
    assert faults(bench, [right], problem) == []
    assert "wrong_result" in faults(bench, [wrong], problem)[0]


@pytest.mark.parametrize(
    ("flags", "baseline"), [(("--weights", "int4"), "cublaslt dense"), (("--experts", 8), "cublaslt even batch")]
)
def test_a_search_is_timed_beside_a_stand_in_that_is_never_deployed(database, tmp_path, flags, baseline):
    (found,) = tune_json("gemm", "--shape", "64x512x512", *flags, "--trials", 4, "--db", database)
    assert (found["baseline"], found["backend"], found["speedup"] > 0) == (baseline, "kernel", True)
    assert tune("export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", database).returncode == 0
    assert [row["status"] for row in tune_json("verify", tmp_path / "bundle", "--tolerance", 1000)] == ["ok"]


def test_a_compiled_function_and_borrowed_arrays_reach_the_kernel(tmp_path, gpu):
    cupy, problem = pytest.importorskip("cupy"), varied("int8 weights fp16", SHAPE)
    problem = replace(problem, out_dtype="fp16")
    table = load(bundle_of(tmp_path / "bundle", gpu, {problem: Wgmma(64, 64, swap=1)}))
    case, call = call_of(problem, "cuda")
    x, weight = call["a"], call["b"]
    compiled = torch.compile(lambda x: table.linear(x, weight), fullgraph=True, backend="aot_eager")
    assert_right(compiled(x), problem, case, call)
    assert_right(torch.from_dlpack(table.linear(cupy.from_dlpack(x), weight)), problem, case, call)
    assert table.misses == {}


def test_a_models_expert_layers_are_tuned_as_grouped_products(tmp_path, database):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    counts = {"num_hidden_layers": 1, "vocab_size": 512, "num_local_experts": 16, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes | counts | {"model_type": "mixtral"}))
    rows = tune_json("workload", tmp_path, "--tokens", 24, "--trials", 2, "--db", database)
    assert [(row["m"], row["status"]) for row in rows if row["experts"] == 16] == [(48, "ok")] * 2


@pytest.mark.parametrize("name", ["normed", "normed int4", "normed bf12"])
def test_a_norm_inside_the_kernel_is_right_however_k_is_shared(bench, gpu, name):
    problem = varied(name, (20, 400, 4096))
    configs = [Skinny(24, 48), Skinny(8, 80, 256, 2, split=3), Skinny(16, 64, 64, split=2, multicast=2)]
    configs += [Skinny(24, 48, 128, 3, teams=2), Skinny(8, 64, 256, 2, split=2, teams=3)] * problem.is_packed
    kernels = build_all([*configs, replace(configs[-1], norm_pass=1)], problem, gpu)
    assert [len(kernel.plan.steps) for kernel in kernels] == [1] * len(configs) + [2]
    assert faults(bench, kernels, problem) == []
