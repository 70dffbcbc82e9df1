"""Records quantised checkpoints as their own libraries write them, for the tests of `from_pretrained`.

docs/development.md says what to install, and how to run it.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from writers import WRITERS, Weights

_TOKENS = [[5, 9, 3, 17, 30, 11, 8, 21]]
_SHOWN_LOGITS = 32
_SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_KINDS = {
    "llama": {"intermediate_size": 192, "attention_bias": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96},
}
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_KEPT = "config.json", "hf_quant_config.json", "model.safetensors", "expected.json"


def write_tiny_model(kind: str, folder: Path) -> None:
    config = AutoConfig.for_model(kind, **_SIZES | _HEADS | _IDS | _KINDS[kind], initializer_range=0.08)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w3"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2").save_pretrained(
        folder
    )


def _source_name(layer: str, tensors: Weights) -> str:
    """A library may rename Mixtral's experts."""
    owner, _, last = layer.rpartition(".")
    names = layer, f"{layer}.weight", f"{owner}.{_MIXTRAL.get(last)}.weight"
    return next(name for name in names if name in tensors)


def expectations(source: Path, folder: Path, weights: Weights, scratch: Path) -> dict[str, object]:
    """Loads the library's weights as a plain model. Returns a hash of each that was quantised, and some logits."""
    dtype = AutoConfig.from_pretrained(folder).dtype
    tensors = load_file(source / "model.safetensors")
    tensors |= {_source_name(name, tensors): weight for name, weight in weights.items()}
    save_file({name: x.to(dtype).contiguous() for name, x in tensors.items()}, scratch / "model.safetensors")
    (scratch / "config.json").write_text((source / "config.json").read_text())
    model, plain = (AutoModelForCausalLM.from_pretrained(path, dtype=dtype) for path in (scratch, source))
    hashes = {
        name: hashlib.sha256((weight.float() + 0).numpy().tobytes()).hexdigest()[:16]
        for name, weight in model.state_dict().items()
        if not torch.equal(weight, plain.state_dict()[name])
    }
    logits = model.float()(torch.tensor(_TOKENS)).logits[0, :, :_SHOWN_LOGITS]
    return {"weights": hashes, "tokens": _TOKENS, "logits": logits.double().round(decimals=3).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WRITERS)
    parser.add_argument("--model", type=Path, help="The folder of a real model, to use instead of a tiny one.")
    parser.add_argument("--out", type=Path, default=Path("tests/runtime/recorded/checkpoints"))
    arguments = parser.parse_args()
    (kind, write), folder = WRITERS[arguments.name], arguments.out / arguments.name
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if arguments.model is None:
            write_tiny_model(kind, Path(tiny))
        source = arguments.model or Path(tiny)
        expected = expectations(source, folder, write(source, folder), Path(scratch))
    (folder / "expected.json").write_text(json.dumps(expected))
    for path in folder.iterdir():
        if path.name not in _KEPT:
            path.unlink()


if __name__ == "__main__":
    main()
