"""On the CPU every product falls back, which still runs the checks, the op, its gradients and the patching."""

import copy
import pickle
import shutil

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def randn(*shape, **options):
    return torch.randn(shape, dtype=torch.float64, **options)


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (4,), (0, 4), (2, 0, 4)])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_products_have_pytorchs_shapes_and_values(table, shape, requires_grad):
    x, weight, bias = randn(*shape, requires_grad=requires_grad), randn(5, 4), randn(5)
    torch.testing.assert_close(table.matmul(x, weight.t()), x @ weight.t())
    torch.testing.assert_close(table.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias))
    assert table.misses == {}


def test_unevenly_spaced_batches_and_an_empty_k_are_right(table):
    x, b = randn(3, 4, 6)[:, :2], randn(6, 5)
    torch.testing.assert_close(table.matmul(x, b), x @ b)
    assert table.matmul(randn(3, 0), randn(0, 2)).tolist() == [[0, 0]] * 3


def test_an_empty_k_leaves_the_bias_whatever_the_strides(table):
    x, bias = randn(3, 4, 6)[:, :2, :0], randn(5)
    torch.testing.assert_close(table.linear(x, randn(5, 0), bias), bias.expand(3, 2, 5))


def test_out_is_filled_and_returned_even_if_it_is_an_input(table):
    a, b = randn(4, 4), randn(4, 4)
    expected = a @ b
    assert table.matmul(a, b, out=a) is a
    torch.testing.assert_close(a, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["matmul", "gemm"])
@pytest.mark.parametrize(("rows", "columns"), [((3,), (4,)), ((2, 3), (4,)), ((2, 3), (2, 4)), ((), (4,))])
def test_a_miss_writes_into_out_with_no_copy_that_pytorch_would_not_make(table, method, rows, columns):
    a, b, out = torch.randn(*rows, 4), torch.randn(*columns, 5), torch.empty(*rows, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert getattr(table, method)(a, b, out=out) is out
    torch.testing.assert_close(out, a @ b)
    assert not rows or "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: t.matmul(randn(2, 3), randn(4, 5)), ValueError, r"a is \[2, 3\] and b is \[4, 5\]"),
        (lambda t: t.matmul(randn(2, 3), randn(3)), ValueError, r"\[K, N\]"),
        (lambda t: t.matmul(randn(2, 3), randn(3, 5).float()), TypeError, "one dtype"),
        (lambda t: t.matmul(randn(2, 3), randn(3, 5, device="meta")), ValueError, "one device"),
        (lambda t: t.matmul(randn(2, 3), np.ones((3, 5))), TypeError, "one framework"),
        (lambda t: t.matmul(randn(2, 3), None), TypeError, "NoneType"),
        (lambda t: t.matmul(randn(2, 3), randn(3, 5), out=randn(5, 2)), ValueError, r"must be \[2, 5\]"),
        (lambda t: t.linear(randn(2, 3), randn(3, 5)), ValueError, r"\[N, K\]"),
        (lambda t: t.linear(randn(2, 3), randn(5, 3), randn(3)), ValueError, r"bias is \[3\]"),
        (lambda t: t.patch([]), TypeError, "Module"),
    ],
)
def test_mismatches_raise_a_clear_error_even_after_a_good_call(table, call, error, words):
    table.matmul(randn(2, 3), randn(3, 5))
    with pytest.raises(error, match=words):
        call(table)


@pytest.mark.parametrize("as_weight", [False, True])
def test_first_and_second_derivatives_are_right(table, as_weight):
    function = table.linear if as_weight else table.matmul
    shapes = [(2, 3, 4), (5, 4), (5,)] if as_weight else [(3, 4), (4, 5)]
    inputs = [randn(*shape, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_the_op_passes_pytorchs_own_checks(table):
    inputs = (
        randn(3, 4, requires_grad=True),
        randn(5, 4, requires_grad=True).t().detach().requires_grad_(),
        table._number,
    )
    assert set(torch.library.opcheck(torch.ops.gemm_tuner.matmul, inputs).values()) == {"SUCCESS"}


def test_a_route_made_on_one_kind_of_device_does_not_serve_another(table):
    table.matmul(randn(0, 3), randn(3, 0))  # empty tensors have the same address on any device
    with pytest.raises(ValueError, match="one device"):
        table.matmul(randn(0, 3), randn(3, 0, device="meta"))


def test_sparse_tensors_are_left_to_pytorch(table):
    a, b = randn(3, 4), randn(4, 5)
    torch.testing.assert_close(table.matmul(a.to_sparse(), b), a @ b)


def test_vmap_is_left_to_pytorch(table):
    a, b = randn(2, 3, 4), randn(4, 5)
    torch.testing.assert_close(torch.vmap(lambda x: table.matmul(x, b))(a), a @ b)


def test_a_call_compiles_into_one_graph_that_holds_the_op(table):
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    x, weight = randn(2, 3, 4), randn(5, 4)
    compiled = torch.compile(lambda x: table.linear(x, weight).relu(), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(x), (x @ weight.t()).relu())
    assert any("gemm_tuner.matmul" in target for target in targets)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_call_keeps_the_op(table, strict):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return table.linear(x, self.weight, self.bias)

    layer, x = Layer(4, 5), torch.randn(3, 4)
    exported = torch.export.export(layer, (x,), strict=strict)
    assert "gemm_tuner.matmul" in exported.graph_module.code
    torch.testing.assert_close(exported.module()(x), layer(x))


def test_a_module_that_holds_a_table_is_copied_and_pickled(table, bundle, monkeypatch):
    holder = torch.nn.Module()
    holder.table = table
    pickled = pickle.dumps(holder)
    assert copy.deepcopy(holder).table is pickle.loads(pickled).table is table
    monkeypatch.setattr("tuner.runtime._api._TABLES", {})
    assert pickle.loads(pickled).table.lookup(16, 256, 512).match == "exact"
    monkeypatch.setattr("tuner.runtime._api._TABLES", {})
    shutil.rmtree(bundle)
    with pytest.warns(RuntimeWarning, match="could not be loaded again"):
        assert pickle.loads(pickled).table.lookup(16, 256, 512).match == "miss"
