"""Whole programs: plain, through `tuner.autotune`, and by a plain `table.patch` of the bundle that it saves.

python -m benchmarks.programs vit vit-compiled --db programs.db

A speed-up is printed as its median and the ends of its 90% interval.
It needs timm, transformers and peft. The weights are random. Run it with nothing else on the GPU or the host.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tuner
from benchmarks.timing import graph_ms
from tuner._programs.timing import race_steps
from tuner.runtime import load

Program = tuple[Any, Callable[[Any], object]]
SMALL_LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
PROMPT_TOKENS, NEW_TOKENS = 128, 64
RACE_S = 5


def vit(mode: str | None = None) -> Program:
    import timm

    model, images = timm.create_model("vit_base_patch16_224").eval(), torch.randn(32, 3, 224, 224)
    forward = torch.compile(model, mode=mode) if mode else model
    return model, torch.no_grad()(lambda _: forward(images))


def training(model: Any, batch: int, *, compiled: bool = False) -> Program:
    ids, forward = torch.randint(32000, (batch, 1024)), torch.compile(model) if compiled else model

    def step(_: Any) -> None:
        model.zero_grad()
        forward(input_ids=ids, labels=ids).loss.backward()

    return model.train(), step


def llama(**sizes: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**sizes))


def lora() -> Program:
    from peft import LoraConfig, get_peft_model

    return training(get_peft_model(llama(**SMALL_LLAMA), LoraConfig(r=16, target_modules="all-linear")), 8)


def gpt2() -> Program:
    from transformers import GPT2Config, GPT2LMHeadModel

    return training(GPT2LMHeadModel(GPT2Config()), 16)


def generation(batch: int) -> Program:
    """With a static cache, Transformers compiles the decoding step itself."""
    model, prompt = llama(**LLAMA_8B).eval(), torch.randint(3, 32000, (batch, PROMPT_TOKENS))
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    return model, lambda model: model.generate(prompt, cache_implementation="static", **options)


PROGRAMS: dict[str, Callable[[], Program]] = {
    "vit": vit,
    "vit-compiled": partial(vit, "default"),
    "vit-max-autotune": partial(vit, "max-autotune-no-cudagraphs"),
    "training": lambda: training(llama(**SMALL_LLAMA), 8),
    "training-compiled": lambda: training(llama(**SMALL_LLAMA), 8, compiled=True),
    "lora": lora,
    "gpt2": gpt2,
    **{f"generate-{batch}": partial(generation, batch) for batch in (1, 5, 16)},
}


def measure(name: str, database: Path) -> dict[str, Any]:
    """The figures come from races of their own, after `autotune` has made its choice."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model, step = PROGRAMS[name]()
    torch.set_default_dtype(torch.float32)
    report = tuner.autotune(model, step, db=database)
    print(report, file=sys.stderr)
    chosen = {module: type(module) for module in model.modules()}
    with tempfile.TemporaryDirectory() as folder:
        report.save(folder)
        table = load(folder)
    table.patch(model)
    plainly_patched = {module: type(module) for module in model.modules()}

    def restore(classes: dict[Any, type]) -> None:
        table.unpatch(model)
        for module, kind in classes.items():
            module.__class__ = kind

    arrangements = [partial(restore, classes) for classes in ({}, chosen, plainly_patched)]
    plain, autotuned, patched = race_steps(partial(step, model), arrangements, RACE_S)
    figures = {"plain_ms": 1e3 * plain.median_s, "autotune": autotuned.speedup_over(plain)}
    figures["patch"] = patched.speedup_over(plain)
    return {
        "program": name,
        **figures,
        "graph_ms": [graph_ms(arrange, partial(step, model)) for arrange in arrangements],
        "reported": report.speedup,
        "tuned": report.tuned,
        "usage": table.report().summary,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="+", choices=PROGRAMS)
    parser.add_argument("--db", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.programs:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), **measure(name, arguments.db)}), flush=True)


if __name__ == "__main__":
    main()
