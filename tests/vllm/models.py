"""Small models that vLLM can load, beside the recorded checkpoints."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.runtime.checkpoints.recorded import FOLDER
from tuner._deploy.lookup import Index
from tuner.runtime._api import Table
from tuner.runtime._dispatch import Dispatcher

TOKENS = [1, 5, 9, 30, 7, 7, 21, 3]
_SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def plain(folder, kind="qwen2", seed=0, **settings):
    torch.manual_seed(seed)
    settings = _SIZES | {"vocab_size": 32, "intermediate_size": 256, "initializer_range": 0.08} | settings
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=8192, **settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def with_blocks(folder):
    """Quantises a plain model to fp8. vLLM refuses the recorded ones, whose layers are not whole blocks."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        scales = (1 + torch.rand([size // 128 for size in tensors[key].shape])) / 500
        tensors[key] = (tensors[key] / scales.kron(torch.ones(128, 128))).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_experts(folder, name, factor=1):
    """A Mixtral whose experts are a recorded Llama's MLP, each with other scales, so its writer laid them out."""
    config = json.loads((FOLDER / name / "config.json").read_text())
    config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "attention_bias": False}
    config |= {"num_local_experts": 3, "num_experts_per_tok": 2}
    exempt = "ignore" if "compressed" in name else "modules_to_not_convert"
    config["quantization_config"][exempt] = ["lm_head", "model.layers.0.block_sparse_moe.gate"]
    tensors, prefix = {}, "model.layers.0.block_sparse_moe"
    for key, tensor in load_file(FOLDER / name / "model.safetensors").items():
        if found := re.search(r"mlp\.(gate|down|up)_proj\.(.*)", key):
            part = 1 + ["gate", "down", "up"].index(found[1])
            for expert in range(3):
                own = tensor * factor * (1 + expert / 4) if "scale" in found[2] else tensor.clone()
                tensors[f"{prefix}.experts.{expert}.w{part}.{found[2]}"] = own
        elif not key.endswith(".bias"):
            tensors[key] = tensor
    router = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    tensors[f"{prefix}.gate.weight"] = (router / 8).to(tensors["model.norm.weight"].dtype)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_logits(logits, folder, tokens=TOKENS, tolerance=0.03):
    """The reference is Transformers' model, with the weights that tests/runtime/checkpoints hold to each writer's."""
    model = Table(Dispatcher(Index([]), "")).from_pretrained(folder, device="cpu")
    with torch.no_grad():
        reference = model(torch.tensor([tokens])).logits[0, :, :32].float()
    assert ((logits - reference).norm(dim=1) / reference.norm(dim=1)).max() < tolerance
