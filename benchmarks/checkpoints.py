"""Compiled `generate` from a checkpoint on our kernels, beside the same model in plain bf16 Transformers.

python -m benchmarks.checkpoints llama-gptq llama-awq qwen3-moe gpt-oss --db checkpoints.db
python -m benchmarks.checkpoints llama-fused llama-lossless --db checkpoints.db

It writes each checkpoint with random weights, and tunes what the database lacks. With experts, the plain model runs
on each of Transformers' backends, and the quickest counts. Run it with nothing else on the GPU or the host.
"""

import argparse
import contextlib
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.programs import LLAMA_8B, NEW_TOKENS, PROMPT_TOKENS, RACE_S
from benchmarks.timing import graph_ms
from tuner._programs.timing import race_steps
from tuner.runtime import Table, load

BATCHES = 1, 16
GROUP = 128
_QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
_GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
_UNQUANTISED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
# Each option is also a flag of `tune workload`. A model that is not quantised is a copy of the plain one, patched once.
PATCH_OPTIONS = {
    "llama-gptq": ["fuse"],
    "llama-awq": ["fuse"],
    "llama-fused": ["fuse"],
    "llama-lossless": ["fuse", "lossless"],
}
# Each has Transformers' type of model, its sizes and its quantisation settings.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "llama-gptq": ("llama", LLAMA_8B, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}),
    "llama-awq": ("llama", LLAMA_8B, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}),
    **dict.fromkeys(("llama-fused", "llama-lossless"), ("llama", LLAMA_8B, None)),
    "qwen3-moe": ("qwen3_moe", _QWEN3_30B, None),
    "gpt-oss": ("gpt_oss", _GPT_OSS_20B, {"quant_method": "mxfp4", "modules_to_not_convert": _UNQUANTISED}),
}


def plain_model(name: str, device: str, **sizes: int) -> Any:
    kind, own_sizes, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **own_sizes | sizes)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _quantised(key: str, weight: Any, method: str) -> Iterator[tuple[str, Any]]:
    """Random codes, scaled to about the size of the weight that they stand for."""

    def codes(*shape: int) -> Any:
        return torch.randint(256, shape, dtype=torch.uint8, device=weight.device)

    if method == "mxfp4" and weight.ndim == 3:
        experts, k, n = weight.shape
        yield f"{key}_blocks", codes(experts, n, k // 32, 16)
        yield f"{key}_scales", torch.full((experts, n, k // 32), 127 - 7, dtype=torch.uint8)
    elif method != "mxfp4" and key.endswith("_proj.weight"):
        (n, k), layer = weight.shape, key.removesuffix("weight")
        words = codes(k // 8, 4 * n) if method == "gptq" else codes(k, n // 2)
        zeros = (
            torch.full((k // GROUP, n // 2), 0x77, dtype=torch.uint8) if method == "gptq" else codes(k // GROUP, n // 2)
        )
        yield f"{layer}qweight", words.view(torch.int32)
        yield f"{layer}qzeros", zeros.view(torch.int32)
        yield f"{layer}scales", torch.full((k // GROUP, n), 0.003, dtype=torch.float16)
    else:
        yield key, weight


def write_checkpoint(name: str, plain: Any, folder: Path) -> None:
    """A plain model is patched where it lies, so only its config is written."""
    config = plain.config.to_dict() | {"architectures": [type(plain).__name__]}
    if settings := MODELS[name][2]:
        pairs = (
            x for key, weight in plain.state_dict().items() for x in _quantised(key, weight, settings["quant_method"])
        )
        save_file({key: tensor.cpu() for key, tensor in pairs}, folder / "model.safetensors")
        config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def tuned_table(name: str, folder: Path, database: Path) -> Table:
    tokens = ",".join(str(batch * length) for batch in BATCHES for length in (1, PROMPT_TOKENS))
    for command in (
        [
            "workload",
            folder,
            "--for",
            "transformers",
            "--tokens",
            tokens,
            *(f"--{x}" for x in PATCH_OPTIONS.get(name, ())),
        ],
        ["export", "--format", "bundle", "--out", folder / "bundle"],
    ):
        subprocess.run([sys.executable, "-m", "tuner", *command, "--db", database], check=True, stdout=sys.stderr)
    return load(folder / "bundle")


def measure(name: str, plain: Any, folder: Path, table: Table) -> Iterator[dict[str, Any]]:
    is_quantised, has_experts = MODELS[name][2] is not None, not name.startswith("llama")
    patching = dict.fromkeys(PATCH_OPTIONS.get(name, ()), True)
    ours = table.from_pretrained(folder, device=plain.device, **patching) if is_quantised else plain
    if patching and not is_quantised:
        table.patch(ours := copy.deepcopy(plain), **patching)
    running = [plain]

    def use(model: Any, *, is_patched: bool, always_grouped: bool = False) -> None:
        """Transformers decodes with `batched_mm`, unless it is kept from switching."""
        running[0] = model
        if ours is plain:
            (table.patch if is_patched else table.unpatch)(model)
        vars(model).pop("_optimize_model_for_decode", None)
        if always_grouped:
            model._optimize_model_for_decode = contextlib.nullcontext

    ways: dict[str, Callable[[], None]] = {
        "ours": partial(use, ours, is_patched=True),
        "plain": partial(use, plain, is_patched=False),
        **({"grouped_mm": partial(use, plain, is_patched=False, always_grouped=True)} if has_experts else {}),
    }
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    for batch in BATCHES:
        torch.compiler.reset()
        prompt = torch.randint(3, plain.config.vocab_size, (batch, PROMPT_TOKENS), device=plain.device)

        def step(prompt: Any = prompt) -> None:
            running[0].generate(
                prompt, attention_mask=torch.ones_like(prompt), cache_implementation="static", **options
            )

        raced = race_steps(step, list(ways.values()), RACE_S)
        times = {way: 1e3 * x.median_s for way, x in zip(ways, raced, strict=True)}
        speedup = min(raced[0].speedup_over(rival) for rival in raced[1:])
        figures = {"ms": times, "speedup": speedup, "graph_ms": {way: graph_ms(ways[way], step) for way in ways}}
        yield {"model": name, "batch": batch, **figures, "usage": table.report().summary}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--layers", type=int, help="Fewer layers than the model has, to save memory and time.")
    arguments = parser.parse_args()
    for name in arguments.models:
        plain = plain_model(name, "cuda", **({"num_hidden_layers": arguments.layers} if arguments.layers else {}))
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(name, plain, folder := Path(scratch))
            for figures in measure(name, plain, folder, tuned_table(name, folder, arguments.db)):
                where = {"gpu": torch.cuda.get_device_name(), "layers": plain.config.num_hidden_layers}
                print(json.dumps(where | figures), flush=True)
        del plain
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
