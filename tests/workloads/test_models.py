import json
import sys

import pytest

from tests.workloads.reading import LLAMA, calls, read, skipped
from tuner._core.errors import InputError
from tuner._workloads.architectures import ARCHITECTURES
from tuner._workloads.huggingface import Deployment
from tuner._workloads.importer import read_workload

# Sizes that all differ, so that one used in another's place shows.
SMALL = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 7,
    "vocab_size": 501,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 56}
QWEN_MOE = EXPERTS | {"num_experts": 10, "decoder_sparse_step": 2, "mlp_only_layers": [1, 2]}
DEEPSEEK = EXPERTS | {"n_routed_experts": 10, "n_shared_experts": 3, "first_k_dense_replace": 2, "kv_lora_rank": 20}
DEEPSEEK |= {"qk_nope_head_dim": 18, "qk_rope_head_dim": 8, "v_head_dim": 14, "num_key_value_heads": 6}
EXTRAS = {
    **{
        kind: {"head_dim": 24}
        for kind in ("llama", "mistral", "qwen3", "qwen3_vl_text", "gemma", "gemma2", "gemma3_text")
    },
    "mixtral": {"num_local_experts": 10, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 10, "num_experts_per_tok": 2},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 72},
    "qwen3_moe": QWEN_MOE | {"head_dim": 24},
    "qwen3_vl_moe_text": QWEN_MOE | {"head_dim": 24},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 44},
}


def layers(folder, config, tokens=16, **options):
    workload = read(folder, config, Deployment([tokens], **options))
    return {name: (d.problem.shape, d.calls) for d in workload.demands for name in d.layers}


def test_llama_at_four_token_counts_is_twenty_problems(tmp_path):
    workload = read(tmp_path, LLAMA, Deployment([1, 16, 64, 4096]))
    assert (len(workload.demands), workload.groups) == (20, ["1 token", "16 tokens", "64 tokens", "4096 tokens"])
    assert layers(tmp_path, LLAMA) == {
        "qkv": ("16x6144x4096", 32),
        "o": ("16x4096x4096", 32),
        "gate_up": ("16x28672x4096", 32),
        "down": ("16x4096x14336", 32),
        "lm_head": ("16x128256x4096", 1),
    }


def test_ranks_split_the_layers_and_copy_scarce_key_heads(tmp_path):
    assert [shape for shape, _ in layers(tmp_path, LLAMA | {"vocab_size": 1601}, ranks=16).values()] == [
        "16x512x4096",
        "16x4096x256",
        "16x1792x4096",
        "16x4096x896",
        "16x101x4096",
    ]


def test_unfused_layers_of_one_shape_merge(tmp_path):
    found = layers(tmp_path, LLAMA, fused=False)
    assert found["q"] == found["o"] == ("16x4096x4096", 64)
    assert (found["k"], found["up"]) == (("16x1024x4096", 64), ("16x14336x4096", 64))


@pytest.mark.parametrize(("tokens", "m", "busy"), [(1, 1, 2), (5, 1, 8), (16, 4, 8), (4096, 1024, 8)])
def test_an_expert_gets_its_share_of_the_tokens_and_never_none(tmp_path, tokens, m, busy):
    found = layers(tmp_path, MIXTRAL, tokens, fused=False)
    assert (found["expert_down"], found["router"]) == ((f"{m}x4096x14336", 32 * busy), (f"{tokens}x8x4096", 32))


MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("quantisation", "problem", "count"),
    [
        (None, "32x4096x14336 bf16 nt 8 experts", 32),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "32x4096x14336 e4m3 nt 8 experts block scales", 32),
        ({"quant_method": "gptq", "bits": 4}, "32x4096x14336 bf16 nt by int4 g128 8 experts", 32),
    ],
)
def test_an_expert_layer_is_one_grouped_call_where_a_kernel_takes_it(tmp_path, quantisation, problem, count):
    assert calls(read(tmp_path, MIXTRAL | {"quantization_config": quantisation}, Deployment([16])))[problem] == count


def test_latent_vectors_are_whole_on_every_rank(tmp_path):
    found = layers(tmp_path, SMALL | EXTRAS["deepseek_v3"] | {"model_type": "deepseek_v3"}, ranks=2)
    assert [found[name][0] for name in ("qkv_a", "q_b", "kv_b", "o")] == [
        "16x72x96",
        "16x78x44",
        "16x96x20",
        "16x96x42",
    ]


def test_gpt2_keeps_its_weights_the_other_way_round(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257, "n_inner": None}
    assert calls(read(tmp_path, config, Deployment([4]), dtype="half")) == {
        "4x2304x768 fp16 nn with bias": 12,
        "4x768x768 fp16 nn with bias": 12,
        "4x3072x768 fp16 nn with bias": 12,
        "4x768x3072 fp16 nn with bias": 12,
        "4x50257x768 fp16 nt": 1,
    }
    assert "names no type" in "".join(read(tmp_path, config).notes)


def test_a_folder_with_a_nested_quantised_model_says_what_was_left_out(tmp_path):
    outer = {"model_type": "llava", "vision_config": {"depth": 2}, "quantization_config": {"quant_method": "hqq"}}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": LLAMA | {"dtype": "float16"}}))
    workload = read_workload(tmp_path)
    assert calls(workload)["64x6144x4096 fp16 nt"] == 32
    assert ["the vision tower"] in skipped(workload).values()
    assert "quantised ('hqq')" in "".join(workload.notes)


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}


def compressed(kind, weights, inputs):
    sides = {"weights": weights, "input_activations": inputs}
    group = {name: side and {"num_bits": 8, "type": kind} | side for name, side in sides.items()}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, "e4m3 nt block scales"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "e4m3 nt"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "bf16 nt"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "e4m3 nt row scales"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "bf16 nt by nvfp4"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"sparsity_structure": "2:4"}}, "bf16 nt by 2:4"),
        ({"quant_method": "fbgemm_fp8"}, "e4m3 nt row scales"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "e4m3 nt"),
        (compressed("int", {"strategy": "channel"}, {"strategy": "token"}), "int8 nt to bf16 row scales"),
        (compressed("float", {"strategy": "tensor"}, {"strategy": "tensor"}), "e4m3 nt"),
        (compressed("int", {"strategy": "channel"}, None), "bf16 nt by int8 g128"),
        (compressed("float", {"strategy": "channel"}, None), "bf16 nt by e4m3 g128"),
        (compressed("int", INT4, {"strategy": "token"}), "int8 nt by int4 g64 row scales"),
        (compressed("int", INT4 | {"symmetric": False}, None), "bf16 nt by int4 g64 zero points"),
        (compressed("int", INT4 | {"actorder": "group"}, None), "bf16 nt by int4 g64"),
        (compressed("float", INT4 | {"group_size": 32}, None), "bf16 nt by mxfp4"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "bf16 nt by int4 g128 zero points"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": True}, "bf16 nt by int8 g128"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}, "bf16 nt by int4 g32 zero points"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "bf16 nt by int4 g128"),
        ({"quant_method": "gptq", "bits": 3}, "bf16 nt by int4 g128"),
        ({"quant_method": "gptq", "group_size": [16]}, "bf16 nt"),
    ],
)
def test_a_quantization_config_selects_the_type_of_all_but_the_head(tmp_path, config, kind):
    found = calls(read(tmp_path, LLAMA | {"quantization_config": config}, Deployment([4])))
    assert (found[f"4x6144x4096 {kind}"], found["4x128256x4096 bf16 nt"]) == (32, 1)


def kinds(folder, config, **options):
    workload = read(folder, config, Deployment([4], **options))
    return {(name, d.problem.weights): d.calls for d in workload.demands for name in d.layers}


@pytest.mark.parametrize(
    "config",
    [
        compressed("int", INT4, None) | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"]},
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "gate"]},
        {"quant_method": "gptq", "dynamic": {"-:.*attn": {}}},
        {"quant_method": "gptq", "modules_in_block_to_quantize": [["block_sparse_moe.experts"]]},
    ],
)
def test_exempt_layers_keep_the_models_type(tmp_path, config):
    found = kinds(tmp_path, MIXTRAL | {"quantization_config": config})
    assert {name for name, weights in found if weights == "int4"} == {"expert_gate_up", "expert_down"}


def test_one_blocks_exemption_is_counted_apart(tmp_path):
    config = compressed("int", INT4, None) | {"ignore": ["model.layers.3.mlp.down_proj"]}
    found = kinds(tmp_path, LLAMA | {"quantization_config": config})
    assert (found["down", "int4"], found["down", "dense"]) == (31, 1)


def test_a_quantised_head_is_listed_so(tmp_path):
    config = {"quant_method": "gptq", "lm_head": True}
    assert ("lm_head", "int4") in kinds(tmp_path, LLAMA | {"quantization_config": config})


def test_a_rank_that_splits_a_group_gets_smaller_groups(tmp_path):
    config = LLAMA | {"intermediate_size": 29568, "quantization_config": {"quant_method": "awq", "group_size": 128}}
    assert "4x4096x14784 bf16 nt by int4 g64 zero points" in calls(read(tmp_path, config, Deployment([4], ranks=2)))


def test_settings_in_a_file_beside_the_config_are_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert calls(read_workload(tmp_path))["64x6144x4096 e4m3 nt"] == 32


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"gpt2", "qwen2_vl", "qwen2_5_vl"}))
def test_the_layers_are_those_that_transformers_builds(tmp_path, kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = SMALL | EXTRAS.get(kind, {})
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    weights = [weight for weight in model.parameters() if weight.ndim > 1]  # the embedding stands for the head
    config = sizes | {"model_type": kind}
    fused, apart = (read(tmp_path, config, Deployment([100], fused=fused)).demands for fused in (True, False))
    assert {tuple(weight.shape[-2:]) for weight in weights} <= {(d.problem.n, d.problem.k) for d in fused + apart}
    for demands in (fused, apart):
        elements = sum(d.calls * (d.problem.experts or 1) * d.problem.n * d.problem.k for d in demands)
        assert elements == sum(weight.numel() for weight in weights)


@pytest.mark.parametrize(
    ("changes", "ranks", "cause"),
    [
        ({"model_type": "mamba"}, 1, "architecture 'mamba' needs Transformers"),
        ({"model_type": None, "architectures": ["Odd"]}, 1, "Odd.* needs Transformers"),
        ({"model_type": ["llama"]}, 1, "model_type is"),
        ({"model_type": "gemma"}, 1, "no head_dim, which is never guessed"),
        ({"hidden_size": None}, 1, "no hidden_size"),
        ({"hidden_size": 4097}, 1, "no head_dim"),
        ({"hidden_size": True}, 1, "hidden_size is True"),
        ({"vocab_size": 1.5}, 1, "vocab_size is 1.5"),
        ({"intermediate_size": 2**30}, 1, "gate_up's N is 2147483648"),
        ({"dtype": "float7"}, 1, "Unknown dtype"),
        ({}, 3, "--tp 3 does not divide num_attention_heads"),
        ({"num_key_value_heads": 6}, 4, "--tp 4 does not divide num_key_value_heads"),
        ({"model_type": "mixtral", "num_experts": 2, "num_local_experts": 4}, 1, "disagree"),
        ({"model_type": "mixtral", "num_experts": 2, "num_experts_per_tok": 4}, 1, "only 2 experts"),
    ],
)
def test_without_transformers_a_config_that_cannot_be_trusted_is_refused(tmp_path, changes, ranks, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=f"input: .*{cause}"):
        layers(tmp_path, LLAMA | changes, ranks=ranks)
