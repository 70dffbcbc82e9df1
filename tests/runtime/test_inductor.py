"""Every public call under `torch.compile`'s own backend: on the CPU, where it falls back, and on real kernels."""

import pytest

from tests.entries import any_entry, entry, make_bundle
from tests.varieties import EVERY_KIND, varied
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported
from tuner._gpu.device import describe
from tuner.runtime import load

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from tests.gemm_calls import assert_right, call_of  # noqa: E402

SHAPE = 24, 128, 256


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture
def table_for(device, tmp_path, allow_tf32):
    """On the GPU the table has a kernel for the problem, and the test may not miss it."""
    tables = []

    def make(problem):
        allow_tf32(problem.dtype == "tf32")
        if device == "cuda" and (reason := why_unsupported(problem, describe(0))):
            pytest.skip(reason)
        entries = [any_entry(problem, describe(0)) if device == "cuda" else entry()]
        tables.append(load(make_bundle(tmp_path / "bundle", entries)))
        return tables[-1]

    yield make
    assert not [missed for table in tables for missed in table.misses if missed[-1] == "nt"]


@pytest.mark.parametrize("name", EVERY_KIND)
def test_gemm_compiles_whole_for_every_kind_of_problem(table_for, device, name):
    problem = varied(name, SHAPE)
    table, (case, call) = table_for(problem), call_of(problem, device)
    assert_right(torch.compile(lambda: table.gemm(**call), fullgraph=True)(), problem, case, call)


CALLS = {
    "matmul": ({}, lambda table, x, b, bias: table.matmul(x, b)),
    "matmul into": ({}, lambda table, x, b, bias: table.matmul(x, b, out=x.new_empty(len(x), SHAPE[1]))),
    "linear": ({"epilogue": "bias"}, lambda table, x, b, bias: table.linear(x[None], b.t(), bias)),
    "packed matmul": ({"weights": "int4"}, lambda table, x, b, bias: table.matmul(x, b)),
    "packed linear": ({"weights": "int4", "epilogue": "bias"}, lambda table, x, b, bias: table.linear(x, b, bias)),
    "alpha from a size": ({"epilogue": "alpha"}, lambda table, x, b, bias: table.gemm(x, b, alpha=x.shape[0] ** -0.5)),
    "beta from a size": (
        {"epilogue": "beta"},
        lambda table, x, b, bias: table.gemm(x, b, beta=x.shape[0], addend=x[:, : SHAPE[1]]),
    ),
}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_m(table_for, device, name, mode):
    kind, function = CALLS[name]
    problem = make_problem(SHAPE, **kind)
    table, (_, call) = table_for(problem), call_of(problem, device)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = torch.compile(lambda x: function(table, x, call["b"], call.get("bias")), fullgraph=True, mode=mode)
    with torch.no_grad():
        for m in (24, 17, 20, 17, 24, 17, 24):
            torch._dynamo.mark_dynamic(x := call["a"][:m].clone(), 0)
            assert torch.equal(compiled(x), function(table, x, call["b"], call.get("bias")))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.parametrize("name", ["everything", "int4 gated", "sparse", "experts"])
def test_gradients_compile_whole_and_are_those_of_eager_mode(table_for, device, name):
    problem = varied(name, SHAPE)
    table, (_, call), counter = table_for(problem), call_of(problem, device), CompileCounterWithBackend("inductor")

    others = {name: value for name, value in call.items() if name != "a"}

    def product(a):
        return table.gemm(a, **others)

    compiled = torch.compile(product, fullgraph=True, backend=counter)
    for m in (24, 16) if name in ("int4 gated", "sparse") else (24,):
        torch._dynamo.maybe_mark_dynamic(a := call["a"][:m].clone().requires_grad_(), 0)
        ours, eager = ((y := run(a), *torch.autograd.grad(y.float().square().sum(), a)) for run in (compiled, product))
        torch.testing.assert_close(ours, eager, rtol=0.03, atol=0.03 * eager[1].abs().max().item())
    assert counter.frame_count == 1


def test_a_packed_weight_follows_autocast_when_compiled(table_for, device):
    problem = make_problem(SHAPE, weights="int4", epilogue="bias")
    table, (case, call) = table_for(problem), call_of(problem, device)
    with torch.autocast(device, torch.bfloat16):
        for linear in (table.linear, torch.compile(table.linear, fullgraph=True)):
            assert_right(linear(call["a"].float(), call["b"], call["bias"].float()), problem, case, call)


def test_the_calls_that_only_prepare_may_stand_in_a_compiled_function(table_for, device):
    problem = make_problem(SHAPE, weights="int4")
    table, (_, call) = table_for(problem), call_of(problem, device)

    @torch.compile
    def step(x):
        return x @ call["b"].unpack().t(), table.lookup(*SHAPE, gpu="none").match

    result, match = step(call["a"])
    torch.testing.assert_close(result, table.matmul(call["a"], call["b"]), rtol=0.02, atol=0.02)
    assert match == "miss"
