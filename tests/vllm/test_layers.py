import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.checkpoints.recorded import FOLDER
from tests.vllm.models import TOKENS, assert_logits, plain, with_blocks, with_experts
from tests.vllm.running import Server
from tests.vllm.stand_ins import DEVICE, products

EXPERTS = {"kind": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.mark.parametrize("is_tied", [False, True])
def test_dense_layers_run_on_the_table_only_where_it_won(tmp_path, tune, log, is_tied):
    report = tune(folder := plain(tmp_path / "model", tie_word_embeddings=is_tied), tokens=(4, 8))
    server = Server(folder)
    assert log == ["gemm-tuner serves 5 of 5 layers."]
    assert_logits(server.logits(TOKENS), folder)
    assert report().hits == 5
    assert_logits(server.logits(TOKENS * 9), folder, TOKENS * 9)
    assert (report().hits, report().misses) == (5, 5)


def test_a_layer_that_cublaslt_won_is_not_touched(tmp_path, tune, log):
    report = tune(folder := plain(tmp_path / "model"), backend="cublaslt")
    Server(folder).logits(TOKENS)
    assert (log[0], report().calls) == ("gemm-tuner serves 0 of 5 layers.", 0)


@pytest.mark.parametrize("name", ["awq", "compressed-int4", "compressed-int8"])
def test_packed_layers_hold_their_weight_once(tune, log, name):
    tune(FOLDER / name)
    server = Server(FOLDER / name)
    assert log == ["gemm-tuner serves 5 of 5 layers."]
    assert_logits(server.logits(TOKENS), FOLDER / name)
    assert not any(x.numel() for x in server.model.parameters() if x.dtype == torch.int32)


@pytest.mark.parametrize(
    ("name", "tokens", "reason"),
    [
        ("awq", (1, 64), "was not tuned at M=128"),
        # vLLM drops the scales of a last group that is not whole.
        ("gptq", (1, 4096), "its scales is [1, 128], and the layer and its settings call for [2, 128]"),
    ],
)
def test_a_packed_layer_that_is_left_has_vllms_own_tensors(tune, log, name, tokens, reason):
    own = Server(FOLDER / name).model.model.layers[0].mlp.down_proj.state_dict()
    tune(FOLDER / name, tokens)
    left = Server(FOLDER / name).model.model.layers[0].mlp.down_proj.state_dict()
    assert any("down_proj" in line and reason in line for line in log)
    torch.testing.assert_close(left, own, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["compressed-fp8-rows", "compressed-fp8", "modelopt-fp8", "compressed-w8a8"])
def test_eight_bit_products_go_back_to_cutlass_at_other_ms(tune, log, name):
    tune(FOLDER / name, tokens=(8, 8))
    server = Server(FOLDER / name)
    assert log == ["gemm-tuner serves 5 of 5 layers."]
    assert_logits(server.logits(TOKENS), FOLDER / name, tolerance=0.12)
    assert products == []
    assert_logits(server.logits(TOKENS[:7]), FOLDER / name, TOKENS[:7], tolerance=0.12)
    assert products == ["cutlass"] * 4


def test_fp8_with_block_scales(tmp_path, tune, log):
    folder = with_blocks(plain(tmp_path / "model", "llama", hidden_size=256))
    tune(folder)
    assert_logits(Server(folder).logits(TOKENS), folder, tolerance=0.12)
    assert (log, products) == (["gemm-tuner serves 5 of 5 layers."], [])


@pytest.mark.parametrize("name", ["gptq-experts", "awq", "compressed-int4", "compressed-int8"])
def test_packed_experts(tmp_path, tune, log, name):
    folder = FOLDER / name if "experts" in name else with_experts(tmp_path / "model", name)
    tune(folder)
    assert_logits(Server(folder).logits(TOKENS), folder)
    assert not any("experts" in line for line in log)


@pytest.mark.parametrize(("is_forced", "tokens", "ran"), [(False, 8, ["triton"]), (False, 384, []), (True, 8, [])])
def test_dense_experts_are_served_with_many_rows_each(tmp_path, tune, is_forced, tokens, ran):
    tune(folder := plain(tmp_path / "model", **EXPERTS), forced=is_forced)
    logits = Server(folder, moe_backend="triton").logits(TOKENS * (tokens // 8))
    assert products == ran
    assert_logits(logits[:8], folder)


@pytest.mark.parametrize("name", ["awq", "compressed-int4"])
def test_new_weights_reach_the_packed_layers(tmp_path, tune, name):
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    tune(first := with_experts(tmp_path / "first", name))
    server, second = Server(first), with_experts(tmp_path / "second", name, factor=0.5)
    with server.running(1), torch.device(DEVICE):
        initialize_layerwise_reload(server.model)
        server.model.load_weights(load_file(second / "model.safetensors").items())
        finalize_layerwise_reload(server.model, server.config.model_config)
    assert_logits(server.logits(TOKENS), second)


@pytest.mark.parametrize("name", ["plain", "compressed-fp8-rows", "gptq-experts"])
def test_one_compiled_graph_serves_every_m(tmp_path, tune, monkeypatch, name):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder = plain(tmp_path / "model") if name == "plain" else FOLDER / name
    report = tune(folder)
    server = Server(folder, "VLLM_COMPILE")
    for tokens in (TOKENS, TOKENS[:1], TOKENS[:5]):
        assert_logits(server.logits(tokens), folder, tokens, tolerance=0.12 if "fp8" in name else 0.03)
    assert list((tmp_path / "cache").rglob("computation_graph.py"))
    assert report().hits >= (15 if name == "plain" else 3)
