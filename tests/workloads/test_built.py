"""Models that Transformers builds."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.workloads.reading import LLAMA, calls, read
from tuner._core.errors import InputError
from tuner._workloads.huggingface import Deployment
from tuner._workloads.importer import read_workload

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.pretend_gpu import pretend_gpu  # noqa: E402
from tuner._programs.autotuning import record  # noqa: E402

TOKENS = 5
FOR_TRANSFORMERS = Deployment([TOKENS], fused=False, framework="transformers")
TEXT = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 101}
DECODER = TEXT | {"num_key_value_heads": 2, "pad_token_id": 0}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
WHISPER = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 20, "num_mel_bins": 8}
SMALL = {
    "LlamaForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "Gemma3ForCausalLM": DECODER | {"head_dim": 16},
    "GPTNeoXForCausalLM": TEXT,
    "GPT2LMHeadModel": {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": 101},
    "GptOssForCausalLM": DECODER | {"num_local_experts": 8},
    "DeepseekV3ForCausalLM": DECODER | LATENT | {"n_routed_experts": 16, "moe_intermediate_size": 32},
    "BertModel": TEXT,
    "AlbertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"d_model": 48, "d_ff": 80, "num_layers": 2, "vocab_size": 101},
    "WhisperForConditionalGeneration": WHISPER,
    "ViTForImageClassification": TEXT | {"image_size": 32},
}


@pytest.mark.parametrize("name", SMALL)
def test_the_listing_is_what_a_real_forward_pass_asks_for(tmp_path, monkeypatch, name):
    pretend_gpu(monkeypatch)
    kind, ids = getattr(transformers, name), torch.ones(1, TOKENS, dtype=torch.long)
    config = kind.config_class(**SMALL[name], architectures=[name])
    model = kind(config).eval().bfloat16().requires_grad_(False)
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.ones(1, 3, 32, 32).bfloat16(),
        "input_features": torch.ones(1, 8, 40).bfloat16(),
    }
    given = {kind.main_input_name: inputs[kind.main_input_name]} | (
        {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    )
    recorded = record(model, lambda m: m(**given)).gpu_counts
    listed = read(tmp_path, config.to_json_string(), FOR_TRANSFORMERS).demands
    weights = Counter(
        {p: count for p, count in recorded.items() if p.batch == 1 and p.k > 1}
    )  # less attention and RoPE
    assert {demand.problem: demand.calls for demand in listed} == weights


@pytest.mark.parametrize(
    "kind", ["bert", "t5", "whisper", "vit", "gpt_oss", "llama4", "qwen3_next", "nemotron_h", "mamba"]
)
def test_a_default_config_lists(tmp_path, kind):
    workload = read(tmp_path, transformers.AutoConfig.for_model(kind).to_json_string())
    assert len(workload.demands) >= 3
    assert any("--for transformers" in note for note in workload.notes)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("fused", [False, True])
def test_it_agrees_with_our_own_reading_of_llama(tmp_path, ranks, fused):
    deployment = Deployment([16], ranks, fused)
    renamed = LLAMA | {"model_type": "not_in_any_list", "architectures": ["LlamaForCausalLM"]}
    assert calls(read(tmp_path, renamed, deployment)) == calls(read(tmp_path, LLAMA, deployment))


@pytest.mark.parametrize("framework", ["vllm", "transformers"])
def test_experts_are_grouped(tmp_path, framework):
    found = calls(read(tmp_path, transformers.GptOssConfig().to_json_string(), Deployment([16], framework=framework)))
    assert found["64x5760x2880 bf16 nn 128 experts with bias"] == 36


def test_vllm_pads_the_vocabulary_and_its_plugin_fuses_the_gate(tmp_path):
    config = transformers.Qwen3MoeConfig(vocab_size=50257, head_dim=64).to_json_string()
    found = calls(read(tmp_path, config, Deployment([16], ranks=2, framework="vllm")))
    assert found["16x25152x2048 bf16 nt"] == 1
    assert found["128x768x2048 bf16 nt 128 experts with gated_silu"] == 24


def test_sizes_that_a_nested_config_leaves_out_come_from_transformers(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16, "num_key_value_heads": 8}
    workload = read(
        tmp_path, {"model_type": "gemma3", "text_config": text | {"num_hidden_layers": 48}}, Deployment([1])
    )
    assert calls(workload)["1x8192x3840 bf16 nt"] == 48
    assert any("defaults were used" in note for note in workload.notes)


def test_phi3s_fused_layers_stay_whole(tmp_path):
    found = calls(
        read(tmp_path, transformers.Phi3Config().to_json_string(use_diff=False), Deployment([1], fused=False))
    )
    assert (found["1x9216x3072 bf16 nt"], found["1x16384x3072 bf16 nt"]) == (32, 32)


@pytest.mark.parametrize(
    ("config", "ranks", "cause"),
    [
        ({"model_type": "bert"}, 2, "--tp cannot be worked out for BertModel"),
        ({"model_type": "glm4"}, 3, "--tp 3 does not divide"),
        ({"model_type": "bert", "num_hidden_layers": 10**9}, 1, "2,000 at the most"),
        ({"model_type": "bert", "hidden_size": "wide"}, 1, "cannot read this config"),
        ({"model_type": "bert", "hidden_size": 769}, 1, "cannot build this model"),
        ({"architectures": ["pipeline"]}, 1, "is not known to Transformers"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_cause(tmp_path, config, ranks, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, config, Deployment(ranks=ranks))


@pytest.mark.parametrize("kind", ["bert", "own"])
def test_a_repositorys_code_is_never_run(tmp_path, kind):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "auto_map": auto_map}))
    if kind == "own":
        with pytest.raises(InputError, match="never run"):
            read_workload(tmp_path)
    else:
        assert read_workload(tmp_path).demands
    assert not (tmp_path / "ran").exists()


def test_a_hub_id_is_read_and_a_mistyped_path_is_not_taken_for_one(tmp_path, monkeypatch):
    asked = []
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or tmp_path / "config.json"
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert read_workload(Path("owner/Llama-3.1-8B")).demands
    for mistake in ("shapes", "absent/shapes.csv", "models/absent"):
        with pytest.raises(InputError):
            read_workload(Path(mistake))
    assert asked[0] == ("owner/Llama-3.1-8B", "config.json")
    assert {model for model, _ in asked} == {"owner/Llama-3.1-8B"}
