"""`patch(model, lossless=True)`. On a CPU a packed layer's product is PyTorch's, from the unpacked weight."""

import copy
import gc
import io
import weakref
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.runtime.patching.models import assert_close, products, randn  # noqa: E402
from tests.runtime.patching.test_experts import each_kind, experts, routed  # noqa: E402, F401
from tuner._core.problem import make_problem  # noqa: E402

LAYERS = [
    make_problem((8, 128, 256), weights="bf12", epilogue="bias"),
    make_problem((8, 256, 128), weights="bf12"),
]


@pytest.fixture
def model(device):
    layers = nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 256, bias=False), nn.Linear(256, 64)
    return nn.Sequential(*layers).to(device, torch.bfloat16).eval()


def packed_names(model):
    return [name.rpartition(".")[0] for name, _ in model.named_buffers() if name.endswith("_bf12")]


def bits(model):
    return {name: x.view(torch.int16).tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tuned_layers_shrink_and_give_the_same_results_at_any_m(device, table_for, model, is_compiled):
    table, inputs = table_for(LAYERS), [randn(device, *rows, 256) for rows in [(1,), (3, 50), (0,)]]
    expected, state, dense = [model(x).detach() for x in inputs], bits(model), weakref.ref(model[0].weight)
    order, seen = [name for name, _ in model.named_parameters()], []
    model[0].register_forward_hook(lambda *_: None if torch.compiler.is_compiling() else seen.append(1))
    assert table.patch(model, lossless=True) == 3
    gc.collect()
    assert (packed_names(model), dense()) == (["0", "2"], None)
    assert model[0].weight_bf12.nbytes < 0.8 * 2 * 128 * 256
    assert table.report().layers_left_alone == {"3": "it stays dense, since no bf12 kernel was tuned for it"}
    with torch.no_grad():
        run = torch.compile(model, fullgraph=True) if is_compiled else model
        assert_close([run(x) for x in inputs[:2]], expected[:2])
        assert run(inputs[2]).shape == (0, 64)
    assert len(seen) == 3 * (not is_compiled)
    assert list(bits(model).items()) == list(state.items())
    table.unpatch(model)
    assert (type(model[0]), packed_names(model), bits(model)) == (nn.Linear, [], state)
    assert [name for name, x in model.named_parameters() if x.requires_grad] == order
    assert torch.equal(model(inputs[1]), expected[1])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_pass_through_and_training_is_warned_of(device, table_for, model, is_compiled):
    x = randn(device, 2, 5, 256).requires_grad_()
    expected = torch.autograd.grad(model(x).square().sum(), [x, model[0].bias])
    table_for(LAYERS).patch(model, lossless=True)
    run = torch.compile(model, fullgraph=True) if is_compiled else model
    assert_close(torch.autograd.grad(run(x).square().sum(), [x, model[0].bias]), expected)
    with pytest.warns(RuntimeWarning, match="gets no gradient"):
        model.train()(x)


def test_autocast_and_other_types_mean_what_they_did(device, table_for, model):
    plain, x = copy.deepcopy(model), randn(device, 4, 256)
    table_for(LAYERS).patch(model, lossless=True)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            found, expected = model(x.float()), plain(x.float())
        assert found.dtype == dtype
        assert_close([found], [expected])
    with pytest.raises(RuntimeError, match="dtype"):
        model(x.float())
    assert packed_names(model.to(device, torch.bfloat16)) == ["0", "2"]
    assert torch.equal(model.float()[0].weight, plain.float()[0].weight)
    assert packed_names(model) == []


def test_a_write_to_a_weight_is_not_lost(device, table_for, model):
    table_for(LAYERS).patch(model, lossless=True)
    with pytest.warns(RuntimeWarning, match="dense again, since its weight was read"):
        model[2].weight.data.zero_()
    assert torch.equal(model(randn(device, 2, 256)), model[3].bias.expand(2, -1))
    with pytest.warns(RuntimeWarning, match="dense again"):
        model[0].weight = given = nn.Parameter(randn(device, 128, 256))
    assert (model[0].weight is given, packed_names(model)) == (True, [])


def test_a_state_dict_loads_and_is_packed_again(device, table_for, model):
    other, x = copy.deepcopy(model), randn(device, 4, 256)
    other[0].reset_parameters()
    other[2].weight.data[:, ::2] *= 1e20
    table_for(LAYERS).patch(model, lossless=True)
    assert sorted(model.load_state_dict({}, strict=False).missing_keys) == sorted(other.state_dict())
    with pytest.warns(RuntimeWarning, match="'2' is dense again, since .* do not fit"):
        model.load_state_dict(other.state_dict())
    assert (packed_names(model), bits(model)) == (["0"], bits(other))
    assert_close([model(x) / 1e20], [other(x) / 1e20])


def test_copies_pickles_and_traces_are_packed_too(device, table_for, model):
    table_for(LAYERS).patch(model, lossless=True)
    x, file = randn(device, 4, 256), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), torch.fx.symbolic_trace(model)):
        assert packed_names(other) == ["0", "2"]
        assert torch.equal(other(x), model(x))


def test_a_layer_stays_dense_and_says_why(device, table_for):
    class Own(nn.Linear):
        pass

    names = "tied", "wrapped", "wide", "uneven", "packed"
    layers = {name: nn.Linear(128, 256, bias=False) for name in names}
    model = nn.ModuleDict(layers | {"own": Own(128, 256, bias=False), "table": nn.Embedding(256, 128)})
    model.to(device, torch.bfloat16).wide.float()
    model.table.weight, model.wrapped.forward = model.tied.weight, model.wrapped.forward
    model.uneven.weight.data[:, 0] = 1e9
    (table := table_for(LAYERS)).patch(model, lossless=True)
    assert packed_names(model) == ["packed"]
    assert {name: why.partition("since ")[2] for name, why in table.report().layers_left_alone.items()} == {
        "tied": "it shares a parameter",
        "wrapped": "it is not run by its class's ordinary forward",
        "own": "it is not run by its class's ordinary forward",
        "wide": "its weight is not an ordinary bf16 parameter",
        "uneven": "0.78% of its values do not fit 12 bits",
    }


def lossless(problems):
    return [replace(x, weights="bf12", layout="nt") for x in problems if x.batch == 1 and x.k % 32 == 0]


@each_kind
@pytest.mark.parametrize("is_compiled", [False, True])
def test_experts_are_packed_as_one_weight(device, table_for, experts, kind, is_compiled):  # noqa: F811
    inputs, state = routed(device, 8), bits(experts)
    expected, table = experts(*inputs), table_for(lossless(products(experts, lambda m: m(*inputs))))
    assert table.patch(experts, lossless=True) == 1
    assert [name for name, _ in experts.named_buffers()] == ["gate_up_proj_bf12", "down_proj_bf12"]
    assert experts._gate == ("gated_silu" if kind == "qwen3_moe" else None)
    assert_close([(torch.compile(experts, fullgraph=True) if is_compiled else experts)(*inputs)], [expected])
    table.unpatch(experts)
    assert bits(experts) == state
    assert torch.equal(experts(*inputs), expected)


def test_a_llama_generates_and_is_saved_as_it_was(device, table_for, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=96)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    ids, state = torch.arange(6, device=device)[None], bits(model)
    with torch.no_grad():
        expected, table = model(ids).logits, table_for(lossless(products(model, lambda m: m(ids))))
        assert table.patch(model, lossless=True) == 15
        assert_close([model(ids).logits], [expected])
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 8)
    model.save_pretrained(tmp_path / "saved")
    assert len(packed_names(model)) == 15
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")) == state
