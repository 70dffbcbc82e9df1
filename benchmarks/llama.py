"""One decode step of a Hugging Face Llama with 8B's layer sizes, patched and not. Needs transformers.

python -m benchmarks.llama BUNDLE

The weights are random. Tune benchmarks/llama.csv first, for Transformers runs the projections unfused.
"""

import argparse
import copy
import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.timing import capture, race_us
from tuner.runtime import load

BATCHES = 1, 16
CONTEXT = 128


def decode_graph(
    model: LlamaForCausalLM, cache: StaticCache, token: torch.Tensor
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """The graph, and the logits that it writes. Every replay decodes the same position."""
    batch = len(token)
    position = torch.full((batch, 1), CONTEXT, device="cuda")
    mask = (torch.arange(2 * CONTEXT, device="cuda") <= CONTEXT).expand(batch, 1, 1, -1)
    # Some versions of the cache count positions on the device, and would move on at each replay.
    counters = [c for layer in cache.layers if isinstance(c := getattr(layer, "cumulative_length", None), torch.Tensor)]
    positions = [torch.full_like(counter, CONTEXT) for counter in counters]
    where = {} if counters else {"cache_position": position[0]}
    logits = torch.empty(batch, model.config.vocab_size, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        if counters:
            torch._foreach_copy_(counters, positions)
        output = model(token, attention_mask=mask, position_ids=position, past_key_values=cache, **where)
        logits.copy_(output.logits[:, -1])

    graph = capture(step)
    graph.kept = token, position, mask, positions  # the graph holds only their addresses
    return graph, logits


def distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    return ((logits.float() - reference.float()).norm() / reference.float().norm()).item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=arguments.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).eval()

    caches = {batch: StaticCache(config=config, max_cache_len=2 * CONTEXT) for batch in BATCHES}
    tokens = {batch: torch.randint(config.vocab_size, (batch, CONTEXT + 1), device="cuda") for batch in BATCHES}
    # The same weights in fp32 show how far bf16's own rounding moves the logits.
    precise = copy.deepcopy(model).float()
    exact = {batch: precise(tokens[batch], logits_to_keep=1).logits[:, -1] for batch in BATCHES}
    del precise
    for batch, cache in caches.items():
        model(tokens[batch][:, :-1], past_key_values=cache, logits_to_keep=1)
    plain = {batch: decode_graph(model, cache, tokens[batch][:, -1:]) for batch, cache in caches.items()}
    table = load(arguments.bundle)
    table.patch(model)
    for batch, cache in caches.items():
        (plain_graph, expected), (patched_graph, logits) = (
            plain[batch],
            decode_graph(model, cache, tokens[batch][:, -1:]),
        )
        figures = race_us({"plain_us": plain_graph, "patched_us": patched_graph})
        figures["speedup"] = figures["plain_us"] / figures["patched_us"]
        figures["logit_difference"] = distance(logits, expected)
        figures["plain_error"] = distance(expected, exact[batch])
        figures["patched_error"] = distance(logits, exact[batch])
        figures["same_top_token"] = (logits.argmax(-1) == expected.argmax(-1)).float().mean().item()
        missed = [key for key in table.misses if key[0] == batch]
        print(
            json.dumps({"gpu": torch.cuda.get_device_name(), "batch": batch, **figures, "missed": missed}), flush=True
        )


if __name__ == "__main__":
    main()
