"""Checkpoints that are damaged, or that writers other than the recorded ones lay out a little differently."""

import json

import pytest

from tests.runtime.checkpoints.recorded import FOLDER, assert_is_the_recorded_model, logits, weight_of

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

BLOCK = "model.layers.0."
DOWN = f"{BLOCK}mlp.down_proj."


def change(key, how):
    return lambda tensors: tensors.update({key: how(tensors.get(key))})


def without(*parts):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if any(part in key for part in parts)]


def settings(**changes):
    return lambda config: config["quantization_config"].update(changes)


def nan(x):
    return torch.full_like(x.float(), torch.nan).to(x.dtype)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("gptq", without(f"{DOWN}scales"), f"{DOWN}scales is missing"),
        ("gptq", without(f"{DOWN}qweight"), f"{DOWN}qweight is missing"),
        ("gptq", without(DOWN), f"{DOWN}weight is missing"),
        ("gptq", without("model.norm"), "model.norm.weight is missing"),
        ("gptq", without("q_proj.bias"), "q_proj.bias is missing"),
        ("gptq", change("model.norm.weight", lambda x: x[:5]), r"model.norm.weight is \[5\]"),
        ("gptq", change(f"{DOWN}qweight", lambda x: x[:, :64]), rf"{DOWN}scales is \[2, 128\]"),
        ("gptq", change(f"{DOWN}qweight", lambda x: x.float()), f"{DOWN}qweight is torch.float32"),
        ("gptq", change(f"{DOWN}qzeros", lambda x: x + 1), f"{DOWN}qzeros is not the middle"),
        ("gptq", change(f"{DOWN}g_idx", lambda x: x * 0), f"{DOWN}g_idx does not put 128"),
        ("gptq", change(f"{DOWN}scales", nan), f"{DOWN}scales holds a value that is not finite"),
        ("gptq", change(f"{DOWN}bias", lambda _: torch.ones(128)), f"{DOWN}bias has no place"),
        ("gptq", change("extra.qweight", lambda _: torch.ones(1)), "extra.weight has no place"),
        ("gptq-experts", without("experts.1.up_proj"), "experts.1.up_proj is missing"),
        ("gptq-experts", without("experts.2."), "experts.2.down_proj is missing"),
        ("awq", change(f"{DOWN}pre_quant_scale", lambda _: torch.ones(1)), f"{DOWN}pre_quant_scale has no place"),
        ("compressed-int4", change(f"{DOWN}weight_shape", lambda x: x * 2), f"{DOWN}weight_packed is"),
        ("compressed-w4a8", change(f"{DOWN}weight", lambda x: x * 3), "down_proj cannot be packed.*outside -8"),
        ("compressed-w8a8", without(f"{DOWN}weight_scale"), f"{DOWN}weight_scale is missing"),
        ("compressed-w8a8", change(f"{DOWN}input_zero_point", lambda _: torch.ones(1)), "input_zero_point has no"),
        ("compressed-fp8", without(f"{DOWN}input_scale"), f"{DOWN}input_scale is missing"),
        ("compressed-fp8", change(f"{DOWN}input_scale", lambda x: x * 0), f"{DOWN}input_scale is not above zero"),
        ("compressed-fp8", change(f"{DOWN}weight", nan), f"{DOWN}weight is NaN"),
        ("compressed-sparse", change(f"{DOWN}bitmask", lambda x: x | 15), f"{DOWN}bitmask does not keep two"),
        ("compressed-nvfp4", change(f"{DOWN}weight_global_scale", lambda x: x * 0), "down_proj cannot be packed"),
        ("mxfp4-experts", without("down_proj_scales"), "down_proj_scales is missing"),
        ("mxfp4-experts", change(f"{BLOCK}mlp.experts.down_proj_scales", lambda x: x[:2]), "down_proj_blocks is"),
        ("mxfp4-experts", change(f"{BLOCK}mlp.experts.down_proj_scales", lambda x: x | 255), "cannot be packed"),
    ],
)
def test_a_faulty_tensor_is_named(table, edited, name, edit, cause):
    with pytest.raises(ValueError, match=cause):
        table.from_pretrained(edited(name, edit), device="cpu")


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("gptq", settings(quant_method="hqq"), "'hqq'.*no kernel takes"),
        ("gptq", settings(bits=8), r"_proj\.(scales|qzeros|g_idx) is"),
        ("gptq", settings(group_size=64), r"_proj\.scales is"),
        ("gptq", settings(checkpoint_format="gptq_v2"), "qzeros is not the middle"),
        ("awq", settings(version="gemv"), "version is 'gemv'"),
        ("awq", settings(modules_to_not_convert=["mlp"]), "down_proj is quantised .* exempt"),
        ("awq", lambda config: config.update(intermediate_size=256), r"down_proj is \[128, 192\].*\[128, 256\]"),
        ("awq", lambda config: config.update(num_hidden_layers=2), "layers.1.* is missing"),
        ("awq", lambda config: config.update(model_type="own"), "cannot read"),
        ("awq", lambda config: config.pop("quantization_config"), "qweight is quantised, and no settings"),
        ("compressed-fp8", lambda config: config.pop("quantization_config"), "down_proj.* is quantised"),
        ("gptq-experts", lambda config: config.update(num_local_experts=2, num_experts=2), "experts.2.* one too many"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_refused(table, edited, name, edit, cause):
    with pytest.raises(ValueError, match=cause):
        table.from_pretrained(edited(name, config=edit), device="cpu")


@pytest.mark.parametrize(("kept", "cause"), [(-10, r"so \S+ cannot be read"), (20, "cut short"), (0, "cut short")])
def test_a_file_that_is_cut_short_is_refused(table, edited, kept, cause):
    file = edited("awq") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=cause):
        table.from_pretrained(file.parent, device="cpu")


def test_a_layer_may_span_shards_and_a_lost_shard_is_named(table, edited):
    folder = edited("awq")
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    homes = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    (folder / "model.safetensors").unlink()
    for file in set(homes.values()):
        save_file({key: x for key, x in tensors.items() if homes[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_is_the_recorded_model(table.from_pretrained(folder, device="cpu"), "awq")
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"part-1.safetensors is missing.* so model\.\S+ cannot be read"):
        table.from_pretrained(folder, device="cpu")


def as_second_format(tensors):
    tensors.update({key: x + 0x11111111 for key, x in tensors.items() if key.endswith("qzeros")})


@pytest.mark.parametrize(
    ("name", "tensors", "config"),
    [
        ("gptq", without("g_idx"), settings()),
        ("gptq", change(f"{DOWN}bias", lambda _: torch.zeros(128)), settings()),
        ("gptq", change(f"{BLOCK}self_attn.rotary_emb.inv_freq", lambda _: torch.ones(4)), settings()),
        ("gptq", as_second_format, settings(checkpoint_format="gptq_v2")),
        ("compressed-int8", change(f"{DOWN}weight_g_idx", lambda _: torch.full((192,), -1)), settings()),
        ("compressed-w8a8", change(f"{DOWN}weight_zero_point", lambda _: torch.zeros(128, 1)), settings()),
        ("modelopt-fp8", change(f"{BLOCK}self_attn.k_proj.k_scale", lambda _: torch.ones(())), settings()),
        ("modelopt-fp8", without(), lambda config: config.pop("quantization_config")),
        ("modelopt-fp8", without(), settings(quant_method="fp8", activation_scheme="static")),
        ("modelopt-fp8", without("input_scale"), settings(quant_method="fp8", activation_scheme="dynamic")),
        ("compressed-fp8-rows", without(), settings(quant_method="fbgemm_fp8")),
    ],
)
def test_other_writers_habits_change_nothing(table, edited, name, tensors, config):
    assert_is_the_recorded_model(table.from_pretrained(edited(name, tensors, config), device="cpu"), name)


def test_a_2_of_4_layer_may_be_stored_dense(table, edited):
    model = table.from_pretrained(FOLDER / (name := "compressed-sparse"), device="cpu")

    def expand(tensors):
        without(DOWN)(tensors)
        tensors[f"{DOWN}weight"] = weight_of(model, f"{DOWN}weight")

    loaded = table.from_pretrained(edited(name, expand), device="cpu")
    assert loaded.get_submodule(DOWN[:-1]).problem.weights == "2:4"
    assert_is_the_recorded_model(loaded, name)


@pytest.mark.parametrize("layers", [["gate_proj", "up_proj", "down_proj"], ["gate_proj"]])
def test_each_expert_may_reorder_its_input(table, edited, layers):
    """A gate and an up that differ cannot share a product, so those experts are held dequantised."""
    name, generator = "gptq-experts", torch.Generator().manual_seed(0)
    wanted = table.from_pretrained(FOLDER / name, device="cpu")
    plain = transformers.AutoModelForCausalLM.from_config(wanted.config, dtype=wanted.dtype)
    state = {key: weight_of(wanted, key) for key in plain.state_dict()}

    def reorder(tensors):
        for expert in range(3):
            groups = (torch.arange(128) // 64)[torch.randperm(128, generator=generator)].int()
            for layer in layers:
                prefix = f"{BLOCK}mlp.experts.{expert}.{layer}."
                tensors[f"{prefix}g_idx"] = groups.clone()
                codes = (tensors[f"{prefix}qweight"].t()[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
                stack = state[f"{BLOCK}mlp.experts.{'down_proj' if layer == 'down_proj' else 'gate_up_proj'}"]
                stack[expert].split(128)[layer == "up_proj"].copy_(codes * tensors[f"{prefix}scales"].t()[:, groups])

    model = table.from_pretrained(edited(name, reorder), device="cpu")
    plain.load_state_dict(state)
    assert all(torch.equal(weight_of(model, key), weight) for key, weight in state.items())
    torch.testing.assert_close(logits(model, name), logits(plain, name), atol=0.02, rtol=0)
    assert ("reorder their input differently" in str(table.report())) == (len(layers) == 1)
