"""`patch(model, fuse=True)`. On a CPU the fused products are PyTorch's, from the same arguments that a kernel gets."""

import copy
from dataclasses import replace

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.runtime.patching.models import assert_close  # noqa: E402
from tests.runtime.patching.test_lossless import bits, packed_names  # noqa: E402
from tuner._core.blocks import MODEL_TYPES  # noqa: E402
from tuner._programs.autotuning import record  # noqa: E402
from tuner._workloads.huggingface import Deployment  # noqa: E402
from tuner._workloads.importer import read_workload  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:Fused weights have moved")

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
FUSED = [None, None, "gated_silu", None] * 2


def make(device, kind="llama", **changes):
    """Its norms and biases are random, and its weights large enough for each part to move the logits."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.uniform_(0.3, 1.5) if "norm" in name else parameter.normal_(0, 0.07 if parameter.ndim == 2 else 0.5)
    return model.to(device).eval()


def logits(model, tokens=6):
    return model(torch.arange(2 * tokens, device=model.device).view(2, -1) + 1).logits


def fused_problems(model, tokens=6, **changes):
    counted = record(model, lambda m: logits(m, tokens), fuses=True).gpu_counts
    return [replace(x, **changes) for x in counted if x.has_prologue or "beta" in x.terms]


@pytest.mark.parametrize(("kind", "changes"), [*((kind, {}) for kind in MODEL_TYPES), ("llama", {"mlp_bias": True})])
def test_a_block_is_four_products_at_a_tuned_m_and_untouched_at_another(
    device, table_for, calls, tmp_path, kind, changes
):
    model = make(device, kind, attention_bias=bool(changes), **changes)
    expected, state, parameters = [logits(model), logits(model, 7)], bits(model), list(model.parameters())
    (table := table_for(problems := fused_problems(model))).patch(model, fuse=True)
    assert_close([logits(model)], expected[:1])
    assert (calls, table.report().layers_left_alone) == (FUSED, {})
    assert torch.equal(logits(model, 7), expected[1])
    assert (bits(model), list(map(id, model.parameters()))) == (state, list(map(id, parameters)))
    model.save_pretrained(tmp_path / "saved")
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")) == state
    listed = read_workload(tmp_path / "saved", Deployment([12], framework="transformers", fuses_blocks=True))
    assert {demand.problem for demand in listed.demands if demand.layers != ["lm_head"]} == set(problems)
    table.unpatch(model)
    assert torch.equal(logits(model), expected[0])


@pytest.mark.parametrize("lossless", [False, True])
def test_it_compiles_whole_and_decodes_from_a_cache(device, table_for, calls, lossless):
    def decode(forward):
        cache, ids = transformers.StaticCache(model.config, 16), torch.arange(12, device=device).view(2, -1)
        model(ids, past_key_values=cache)
        calls.clear()
        return [forward(ids[:, step, None], past_key_values=cache).logits for step in range(2)]

    model = make(device, "qwen2")
    expected = decode(model)
    table_for(fused_problems(model, 1, weights="bf12" if lossless else "dense")).patch(
        model, fuse=True, lossless=lossless
    )
    assert_close(decode(torch.compile(model, fullgraph=True)), expected)
    assert calls == 2 * FUSED


def test_it_is_not_used_where_its_entries_lose(device, table_for, calls):
    model = make(device)
    table_for(fused_problems(model), gain_us=-1).patch(model, fuse=True)
    logits(model)
    assert calls == []


def test_hooks_gradients_and_autocast_get_the_blocks_own_forward(device, table_for, calls):
    model, seen = make(device), []
    table_for(fused_problems(model)).patch(model, fuse=True)
    first = model.model.layers[0]
    first.register_forward_hook(lambda *_: seen.append("block"))
    for part in (first.self_attn.k_proj, first.mlp, first.mlp.act_fn, first.input_layernorm):
        with part.register_forward_pre_hook(lambda *_: seen.append("part")):
            logits(model)
    assert (seen, len(calls)) == (["part", "block"] * 4, 4 * 4)
    calls.clear()
    with torch.autocast(device, torch.float16):
        logits(model)
    first.mlp.up_proj.weight.requires_grad_()
    logits(model).sum().backward()
    assert (calls, bool(first.mlp.up_proj.weight.grad.any())) == ([], True)


def test_weights_may_be_written_loaded_moved_copied_or_replaced(device, table_for, calls):
    model, other = make(device), make(device)
    table_for(fused_problems(model)).patch(model, fuse=True)
    model.load_state_dict(other.state_dict())
    for either in (model, other):
        either.model.layers[1].self_attn.v_proj.weight.neg_()
    expected = [logits(other)]
    assert_close([logits(model)], expected)
    assert_close([logits(copy.deepcopy(model))], expected)
    assert_close([logits(model.float().bfloat16())], expected)
    model.load_state_dict(other.state_dict(), assign=True)
    with pytest.warns(RuntimeWarning, match="have moved"):
        assert_close([logits(model)], expected)
    assert calls == 4 * FUSED


def test_a_block_that_is_not_recognised_is_left_alone_and_named(device, table_for, calls):
    model = make(device, num_hidden_layers=4)
    table, layers = table_for(fused_problems(model)), model.model.layers
    layers[0].input_layernorm.forward = lambda x: x
    layers[1].mlp.act_fn = torch.nn.ReLU()
    layers[2].mlp.up_proj = torch.nn.Sequential(layers[2].mlp.up_proj)
    expected = logits(model)
    table.patch(model, fuse=True)
    assert_close([logits(model)], [expected])
    assert calls == FUSED[:4]
    for other in (make(device, "gemma"), make(device, num_hidden_layers=1, intermediate_size=64)):
        table.patch(other, fuse=True)
    assert table.report().layers_left_alone == {
        "model.layers.0": "it is not fused, since its four products were not all tuned",
        "model.layers.1": "it is not fused, since it is not as Transformers wrote it",
        "model.layers.2": "it is not fused, since its projections are not plain linear layers",
        "GemmaForCausalLM": "it has no block that can be fused",
    }


def test_a_lossless_block_has_four_weights_which_serve_every_m(device, table_for, calls):
    model, other = make(device, "qwen2"), make(device, "qwen2")
    expected, state = [logits(model, tokens) for tokens in (6, 1, 40)], bits(model)
    (table := table_for(fused_problems(model, weights="bf12"))).patch(model, fuse=True, lossless=True)
    assert [name.rpartition(".")[2] for name in packed_names(model)] == [
        "q_proj",
        "o_proj",
        "gate_proj",
        "down_proj",
    ] * 2
    assert_close([logits(model, tokens) for tokens in (6, 1, 40)], expected)
    assert (calls, bits(model)) == (3 * FUSED, state)
    with (
        model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *_: None),
        pytest.warns(RuntimeWarning, match="slowly unpacked"),
    ):
        assert_close([logits(model)], expected[:1])
    model.load_state_dict(other.state_dict())
    assert_close([logits(model), logits(copy.deepcopy(model))], [logits(other)] * 2)
    assert len(packed_names(model)) == 8
    with pytest.warns(RuntimeWarning, match="dense again"):
        assert model.model.layers[0].mlp.up_proj.weight.ndim == 2
    assert len(packed_names(model)) == 4
    table.unpatch(model)
    assert (bits(model), packed_names(model)) == (bits(other), [])


def test_a_compiled_block_follows_a_varying_m_and_an_export_is_the_plain_one(device, table_for, calls):
    model = make(device, num_hidden_layers=1, use_cache=False)
    expected = {tokens: logits(model, tokens) for tokens in (3, 5, 6, 9)}
    table_for(fused_problems(model), span=(9, 12)).patch(model, fuse=True)
    exported = torch.export.export(model, (torch.ones(2, 6, dtype=torch.long, device=device),), strict=False)
    assert "merged" not in str(exported.graph)
    compiled = torch.compile(model, dynamic=True, fullgraph=True)
    for tokens, wanted in expected.items():
        calls.clear()
        assert_close([logits(compiled, tokens)], [wanted])
        assert len(calls) == 4 * (tokens in (5, 6))


@pytest.mark.parametrize("on_class", [False, True])
def test_a_block_whose_own_forward_was_replaced_keeps_its_weights_and_is_named(
    device, table_for, monkeypatch, on_class
):
    model = make(device, num_hidden_layers=1)
    table, (layer,) = table_for(fused_problems(model, weights="bf12")), model.model.layers
    owner = type(layer) if on_class else layer
    expected, forward = logits(model), owner.forward
    monkeypatch.setattr(owner, "forward", lambda *arguments, **keywords: forward(*arguments, **keywords))
    table.patch(model, fuse=True, lossless=True)
    assert packed_names(model) == []
    assert table.report().layers_left_alone["model.layers.0"].endswith("not as Transformers wrote it")
    assert torch.equal(logits(model), expected)
