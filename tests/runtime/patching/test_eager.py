"""A patched model outside the compiler."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
from tests.runtime.patching.models import EveryProduct, assert_close, mlp, outputs_and_gradients, products, randn  # noqa: E402
from tuner.runtime._patching.interception import interceptor  # noqa: E402
from tuner.runtime._patching.serving import TOO_SMALL  # noqa: E402


def test_every_kind_of_product_is_reached_forward_and_backward(device, table_for):
    model, x = EveryProduct().to(device, torch.bfloat16), randn(device, 2, 16, 64)
    expected, counts = outputs_and_gradients(model, x), products(model, lambda m: outputs_and_gradients(m, x))
    assert counts.total() == 3 * 8
    assert {(p.layout, p.batch > 1) for p in counts} == {
        (layout, b) for layout in ("nt", "nn", "tn") for b in (False, True)
    }
    table = table_for(counts)
    assert table.patch(model) == 4
    ours = outputs_and_gradients(model, x)
    assert_close(ours, expected)
    assert (table.report().hits, table.report().calls) == (24, 24)


@pytest.mark.parametrize(("changes", "field"), [({"backend": "cublaslt"}, "cublaslt"), (None, "misses")])
@pytest.mark.filterwarnings("ignore:gemm-tuner falls back")
def test_what_we_do_not_win_is_pytorchs_own_to_the_bit(device, table_for, changes, field):
    model, x = mlp(device), randn(device, 16, 64)
    expected = outputs_and_gradients(model, x)
    tuned_on = x if changes else randn(device, 256, 64)
    table = table_for(products(model, lambda m: outputs_and_gradients(m, tuned_on)), **changes or {})
    table.patch(model)
    ours = outputs_and_gradients(model, x)
    assert all(map(torch.equal, ours, expected))
    assert type(ours[0].grad_fn) is type(expected[0].grad_fn)
    assert getattr(table.report(), field) == table.report().calls == 6
    assert sum(table.misses.values()) == table.report().misses


def test_a_gain_below_the_hosts_cost_is_left_alone_and_the_watching_stops(device, table_for):
    model, x = mlp(device), randn(device, 16, 64)
    table = table_for(products(model, lambda m: m(x)), gain_us=2)
    table.patch(model)
    for _ in range(8):
        model(x)
    assert (table.report().hits, table.report().left_alone) == (0, {TOO_SMALL: 4})
    assert not interceptor.is_registered
    model(randn(device, 500, 64))
    assert table.report().misses == 2


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cuda_graph_takes_a_small_gain_even_after_the_watching_has_stopped(device, table_for):
    model, x, graph = mlp(device).requires_grad_(False), randn(device, 16, 64), torch.cuda.CUDAGraph()
    table = table_for(products(model, lambda m: m(x)), gain_us=2)
    table.patch(model)
    expected = [model(x) for _ in range(8)][-1]
    with torch.cuda.graph(graph):
        y = model(x)
    graph.replay()
    assert_close([y], [expected])
    assert table.report().hits == 2


def test_a_bare_kernel_takes_a_bias_only_if_its_lead_covers_the_second_pass(device, table_for):
    layer, x = mlp(device)[0], randn(device, 16, 64)
    bare = products(bias_free := torch.nn.Linear(64, 128, False, device, torch.bfloat16), lambda m: bias_free(x))
    expected = layer(x)
    for gain_us, hits in ((100, 1), (1, 0)):
        table = table_for(bare, gain_us)
        table.patch(layer)
        assert_close([layer(x)], [expected])
        assert table.report().hits == hits


def test_only_the_patched_model_is_served_and_unpatch_restores_it(device, table_for):
    model, x = mlp(device), randn(device, 16, 64)
    twin, types = copy.deepcopy(model), [type(module) for module in model.modules()]
    table = table_for(products(model, lambda m: outputs_and_gradients(m, x)))
    assert table.patch(model) == table.patch(model) == 2
    (model(x).square() + twin(x).square()).sum().backward()
    torch.mm(x, model[0].weight.t())
    assert table.report().calls == 5
    table.unpatch(model)
    outputs_and_gradients(model, x)
    assert (table.report().calls, interceptor.is_registered) == (5, False)
    assert [type(module) for module in model.modules()] == types


def test_a_direct_call_of_forward_and_a_checkpointed_block_are_reached(device, table_for):
    model, x = mlp(device), randn(device, 16, 64).requires_grad_()
    table = table_for(products(model, lambda m: outputs_and_gradients(m, x)))
    table.patch(model)
    model.forward(x)
    assert table.report().hits == 2
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).square().sum().backward()
    assert table.report().hits >= 2 + 2 + 1 + 4


def test_every_threads_calls_are_served(device, table_for):
    model, x = mlp(device), randn(device, 16, 64)
    table, expected = table_for(products(model, lambda m: m(x))), model(x)
    table.patch(model)
    model(x)  # until a call has shown a gain, only two are served
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(model, [x] * 29)), [expected] * 29)
        table.unpatch(model)
    assert (table.report().hits, interceptor.is_registered) == (60, False)


def test_the_kernels_stay_registered_while_another_thread_is_in_the_model(device, table_for):
    model, x, meeting = mlp(device), randn(device, 16, 64), threading.Barrier(2, timeout=60)
    table = table_for(products(model, lambda m: m(x)))
    table.patch(model)
    model[1].register_forward_hook(lambda *_: [meeting.wait(), meeting.wait(), None][-1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, x)
        meeting.wait()
        table.unpatch(model)
        assert interceptor.is_registered
        meeting.wait()


def test_a_broadcast_operand_is_left_alone(device, table_for):
    class Batched(torch.nn.Module):
        forward = staticmethod(torch.bmm)

    model, a, b = Batched(), randn(device, 2, 16, 64), randn(device, 2, 64, 32)
    table = table_for(products(model, lambda m: m(a, b)))
    table.patch(model)
    for left, right in ((a, b), (a, b[:1].expand_as(b)), (a[:, :1].expand_as(a), b)):
        assert_close([model(left, right)], [left @ right])
    assert (table.report().hits, len(table.report().left_alone)) == (1, 2)


def test_a_mistake_raises_pytorchs_own_error(device, table_for):
    model = mlp(device)
    table_for(products(model, lambda m: m(randn(device, 16, 64)))).patch(model)
    for x, words in ((randn(device, 16, 63), "cannot be multiplied"), (randn(device, 16, 64).float(), "dtype")):
        with pytest.raises(RuntimeError, match=words):
            model(x)
