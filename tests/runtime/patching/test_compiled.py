"""A patched model under Inductor."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")
from torch._inductor.utils import run_and_get_code  # noqa: E402

from tests.runtime.patching.models import EveryProduct, assert_close, mlp, outputs_and_gradients, products, randn  # noqa: E402


def test_the_winning_products_are_replaced_forward_and_backward(device, table_for):
    model, x = EveryProduct().to(device, torch.bfloat16), randn(device, 2, 16, 64)
    expected = outputs_and_gradients(model, x)
    table = table_for(products(model, lambda m: outputs_and_gradients(m, x)))
    table.patch(model)
    assert_close(outputs_and_gradients(torch.compile(model, fullgraph=True), x), expected)
    assert table.report().hits >= 22


def test_with_nothing_to_win_the_code_is_that_of_the_plain_model(device, table_for):
    def calls(model):
        _, sources = run_and_get_code(outputs_and_gradients, torch.compile(model), x)
        return [line.split("(")[0] for code in sources for line in code.splitlines() if "extern_kernels." in line]

    model, x = mlp(device), randn(device, 16, 64)
    plain = calls(model)
    table = table_for(products(model, lambda m: outputs_and_gradients(m, x)), gain_us=2)
    table.patch(model)
    assert calls(model) == plain != []
    assert table.report().hits == 0


@pytest.mark.parametrize("way", ["module", "function", "forward", "method"])
def test_patching_and_unpatching_reach_code_that_was_compiled_before(device, table_for, way):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(device)

        def forward(self, x):
            return self.layers(x).relu()

    model, x = Model().requires_grad_(False), randn(device, 16, 64)
    twin, table = copy.deepcopy(model), table_for(products(model, lambda m: m(x)))
    if way == "method":
        model.compile()
    compiled = {
        "module": torch.compile(model),
        "function": torch.compile(lambda x: model(x) + 0),
        "forward": torch.compile(model.forward),
        "method": model,
    }[way]
    expected = compiled(x)
    table.patch(model)
    assert_close([compiled(x), torch.compile(twin)(x)], [expected] * 2)
    assert table.report().hits == 2
    table.unpatch(model)
    assert torch.equal(compiled(x), expected)
    assert table.report().hits == 2


def test_patching_again_uses_the_code_that_was_compiled_for_the_first_patch(device, table_for):
    """Each new compile would count towards Dynamo's limit, past which the model runs eagerly."""
    model, x = mlp(device).requires_grad_(False), randn(device, 16, 64)
    table, compiled = table_for(products(model, lambda m: m(x))), torch.compile(model)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            for change in (table.patch, table.unpatch):
                change(model)
                compiled(x)
    assert table.report().hits == 4


def test_a_table_does_not_keep_a_patched_model_alive(device, table_for):
    model, x = mlp(device), randn(device, 16, 64)
    table = table_for(products(model, lambda m: m(x)))
    table.patch(model)
    model(x)
    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


def test_the_frames_after_a_graph_break_are_reached(device, table_for):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 64, False, device, torch.bfloat16)

        def forward(self, x):
            x = self.layer(x).tanh()
            torch._dynamo.graph_break()
            return self.layer(x).tanh()

    model, x = torch.nn.Sequential(torch.nn.Sequential(Block(), Block())).requires_grad_(False), randn(device, 16, 64)
    table, expected = table_for(products(model, lambda m: m(x))), model(x)
    table.patch(model)
    assert_close([torch.compile(model)(x)], [expected])
    assert table.report().hits == 4


def test_one_graph_serves_a_varying_m(device, table_for):
    model = mlp(device).requires_grad_(False)
    table = table_for(products(model, lambda m: m(randn(device, 16, 64))), span=(9, 16))
    plain, compiled = copy.deepcopy(model), torch.compile(model, dynamic=True)
    table.patch(model)
    compiled(randn(device, 16, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (randn(device, 12, 64), randn(device, 300, 64)):
            assert_close([compiled(x)], [plain(x)])
    assert (table.report().hits, table.report().misses) == (4, 2)


def test_the_programs_own_pass_still_runs(device, table_for):
    model, x, graphs = mlp(device).requires_grad_(False), randn(device, 16, 64), []
    table = table_for(products(model, lambda m: m(x)))
    with torch._inductor.config.patch(post_grad_custom_post_pass=graphs.append):
        table.patch(model)
        torch.compile(model)(x)
    assert (len(graphs), table.report().hits) == (1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_reduce_overhead_takes_a_small_gain(device, table_for):
    model, x = mlp(device).requires_grad_(False), randn(device, 16, 64)
    table, expected = table_for(products(model, lambda m: m(x)), gain_us=2), model(x)
    table.patch(model)
    compiled = torch.compile(model, mode="reduce-overhead")
    assert_close([compiled(x).clone() for _ in range(4)], [expected] * 4)
    assert table.report().hits


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op_for_the_layers_that_have_a_kernel(device, table_for, strict):
    model, x = mlp(device), randn(device, 16, 64)
    first, _ = products(model, lambda m: m(x))
    table, expected = table_for([replace(first, m=8)]), model(x)
    table.patch(model)
    exported = torch.export.export(model, (x,), strict=strict)
    targets = [str(node.target) for node in exported.graph.nodes]
    assert (targets.count("gemm_tuner.matmul.default"), targets.count("aten.linear.default")) == (1, 1)
    assert_close([exported.module()(x)], [expected])
