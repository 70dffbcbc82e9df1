import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.entries import make_bundle
from tests.support import ROOT
from tuner._core.formats import LAYOUTS
from tuner._workloads.importer import read_workload
from tuner.runtime import load

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.fixture
def table(bundle):
    return load(bundle)


def randn(rows, columns, letter="n", dtype=torch.bfloat16):
    shape = (rows, columns) if letter == "n" else (columns, rows)
    stored = torch.randn(shape, device="cuda", dtype=dtype)
    return stored if letter == "n" else stored.t()


def assert_product(c, a, b):
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=1e-2, atol=0.05 * a.shape[-1] ** 0.5)
    assert (c.double() - a.double() @ b.double()).norm() < 6e-3 * c.double().norm()


def served_by(table):
    """The kinds of route that this thread has made."""
    routes = (known[0] if isinstance(known, tuple) else known for known in table._dispatcher.routes.by_key.values())
    return {type(route.bound).__name__ for route in routes}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_exact_and_nearest_shapes_run_our_kernel_in_the_layout_of_the_strides(table, layout, dtype):
    kept = []
    for m in (256, 256, 200):
        a, b = randn(m, 256, layout[0], dtype), randn(256, 256, layout[1], dtype)
        kept.append((a, b))  # so that the next pair has other addresses
        c = table.matmul(a, b)
        assert_product(c, a, b)
        assert torch.equal(c, table.matmul(a, b, out=torch.empty_like(c)))
    assert (served_by(table), table.misses) == ({"BoundPlan"}, {})


@pytest.mark.parametrize(
    ("offset", "padding", "server"), [(0, 8, "BoundPlan"), (8, 16, "BoundPlan"), (1, 8, "NoneType"), (0, 3, "NoneType")]
)
def test_views_are_right_by_kernel_or_by_fallback(table, offset, padding, server):
    a, weight, frame = (randn(256, 256 + padding) for _ in range(3))
    columns = slice(offset, offset + 256)
    before = frame.clone()
    table.matmul(a[:, columns], weight[:, columns].t(), out=frame[:, columns])
    assert_product(frame[:, columns], a[:, columns], weight[:, columns].t())
    before[:, columns] = frame[:, columns]
    assert torch.equal(frame, before)
    assert served_by(table) == {server}


def test_a_plan_of_several_launches_follows_its_operands_and_workspace(table):
    kept = []
    for m in (300, 300, 155):
        a, b = randn(m, 4099), randn(4099, 301, "t")
        kept.append((a, b, torch.empty(1 << 24, device="cuda")))  # takes the place of the last workspace
        assert_product(table.matmul(a, b), a, b)
    assert (served_by(table), table.misses) == ({"BoundPlan"}, {})


def test_out_may_be_an_input(table):
    a, b = randn(256, 256), randn(256, 256)
    original = a.clone()
    assert_product(table.matmul(a, b, out=a), original, b)


def test_an_empty_product_launches_nothing_and_is_no_miss(table):
    assert table.matmul(randn(0, 4096), randn(4096, 4096, "t")).shape == (0, 4096)
    assert (served_by(table), table.misses) == ({"NoneType"}, {})


def test_devices_must_match(table):
    with pytest.raises(ValueError, match="one device"):
        table.matmul(randn(4, 4), randn(4, 4).cpu())


def test_misses_fall_back_and_are_saved_as_a_suite(table, tmp_path):
    a, b = randn(5, 64), randn(64, 24)
    for _ in range(3):
        assert_product(table.matmul(a, b), a, b)
    assert table.misses == {(5, 24, 64, "bf16", "nn"): 3}
    table.save_misses(tmp_path / "missed.csv")
    assert [str(problem) for _, problem in read_workload(tmp_path / "missed.csv").rows] == ["5x24x64 bf16 nn"]


def test_cublaslts_algorithm_is_used_only_under_the_version_that_offered_it(table, entries, tmp_path):
    older = replace(entries[-1], vendor=replace(entries[-1].vendor, version="12.0.0"))
    a, b = randn(16, 7168), randn(7168, 256, "t")
    other = load(make_bundle(tmp_path / "old", [older]))
    with pytest.warns(RuntimeWarning, match="algorithms for cuBLASLt 12.0.0") as caught:
        for subject, server in ((table, "BoundMatmul"), (other, "NoneType")):
            assert_product(subject.matmul(a, b), a, b)
            assert (served_by(subject), subject.misses) == ({server}, {})
        assert "12.0.0" in other.lookup(16, 256, 7168).reason
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda entry: replace(entry, card=entry.card._replace(name="Another")), "the table is for Another"),
        (lambda entry: replace(entry, kernel=replace(entry.kernel, cubin=bytes(4096))), "could not load an entry"),
    ],
    ids=["gpu", "cubin"],
)
def test_a_table_that_cannot_run_here_falls_back_with_one_warning(entries, tmp_path, change, cause):
    table = load(make_bundle(tmp_path / "bundle", [change(entries[0])]))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for m in (16, 12):
            a, b = randn(m, 4096), randn(4096, 4096, "t")
            assert_product(table.matmul(a, b), a, b)
    assert len(caught) == 1


def test_a_process_may_fork_after_looking_up(bundle):
    code = f"""
import os, torch
from tuner.runtime import load
table = load({str(bundle)!r})
assert [table.lookup(16, *sizes).backend for sizes in ((4096, 4096), (256, 7168))] == ["kernel", "cublaslt"]
if os.fork() == 0:
    a = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    os._exit(not (table.linear(a[:16], a) == 4096).all() or bool(table.misses))
assert os.wait()[1] == 0
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(
    "shape",
    ["16, 4096, 4096", "300, 301, 4099", "16, 256, 7168", "16, 24, 64"],
    ids=["kernel", "workspace", "cublaslt", "miss"],
)
def test_the_first_call_of_a_process_can_be_captured_on_a_side_stream(bundle, shape):
    code = f"""
import torch
from tests.gpu.test_runtime import assert_product, load, randn
m, n, k = {shape}
a, b, graph = randn(m, k), randn(k, n, "t"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
    c = load({str(bundle)!r}).matmul(a, b)
for _ in range(2):
    a.normal_()
    graph.replay()
    assert_product(c, a, b)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(("m", "n", "k"), [(16, 4096, 4096), (300, 301, 4099), (16, 256, 7168)])
def test_threads_on_their_own_streams_do_not_disturb_each_other(table, m, n, k):
    pairs = [(randn(m, k), randn(k, n, "t")) for _ in range(4)]
    expected = [table.matmul(a, b) for a, b in pairs]
    torch.cuda.synchronize()

    def work(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = torch.stack([table.matmul(*pair) for _ in range(200)])
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, alone in zip(pool.map(work, pairs), expected, strict=True):
            assert (results == alone).all()


def test_a_compiled_patched_layer_has_the_right_gradients_from_our_kernels(table):
    layer = torch.nn.Linear(256, 256, bias=False, device="cuda", dtype=torch.bfloat16)
    x, upstream = randn(256, 256).requires_grad_(), randn(256, 256)
    expected = layer(x), *torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)
    table.patch(layer)
    for subject in (layer, torch.compile(layer, fullgraph=True)):
        y = subject(x)
        for ours, theirs in zip(
            (y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)), expected, strict=True
        ):
            assert (ours.float() - theirs.float()).norm() < 1e-2 * theirs.float().norm()
    assert (table.report().hits, table.misses) == (6, {})


def test_autocast_is_followed(table):
    x, weight = torch.randn(16, 4096, device="cuda"), torch.randn(4096, 4096, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = table.linear(x, weight)
    assert torch.equal(y, table.linear(x.bfloat16(), weight.bfloat16()))


def test_cupy_arrays_run_our_kernel_and_fall_back(table):
    cupy = pytest.importorskip("cupy")
    for m, n, k in ((256, 256, 256), (67, 35, 51), (3, 5, 7)):
        a, weight = randn(m, k, dtype=torch.float16), randn(n, k, dtype=torch.float16)
        c = table.linear(cupy.from_dlpack(a), cupy.from_dlpack(weight))
        assert isinstance(c, cupy.ndarray)
        assert_product(torch.from_dlpack(c), a, weight.t())
    assert table.misses == {(3, 5, 7, "fp16", "nt"): 1}


def test_cupy_adds_an_fp16_bias_before_it_rounds(table):
    cupy = pytest.importorskip("cupy")
    for size in (256, 128):
        x, bias = cupy.full((size, size), 16, "float16"), cupy.full(size, -60000, "float16")
        assert (table.linear(x, x * (256 // size), bias) == 65536 - 60000).all()


def test_any_dlpack_array_will_do(table):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    a, b = randn(256, 256), randn(256, 256)
    assert_product(torch.from_dlpack(table.matmul(Foreign(a), Foreign(b))), a, b)
    assert served_by(table) == {"BoundPlan"}
