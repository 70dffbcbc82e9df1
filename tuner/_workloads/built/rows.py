"""Finds how many rows each layer gets, in a model that is more than a stack of decoder blocks over its tokens."""

import inspect
import math
from collections.abc import Collection
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tuner._core.errors import InputError
from tuner._workloads.architectures import Rows
from tuner._workloads.built.building import quietly

_TOKENS = 8, 16


def traced_rows(model: Any, layers: Collection[Any]) -> dict[Any, list[Rows]] | None:
    """Runs one sequence or image through it with no data, at two lengths. Returns each layer's calls, or None."""
    try:
        with quietly("trace this model"):
            short, long = (_rows_at(model, layers, tokens) for tokens in _TOKENS)
    except InputError:
        return None
    if any(len(short[layer]) != len(long[layer]) for layer in layers):
        return None
    # A model with no tokens of its own, such as ViT, takes as many images as have about that many patches.
    item = max((rows for calls in short.values() for rows in calls), default=1) if short == long else 0
    return {layer: [_line(*pair, item) for pair in zip(short[layer], long[layer], strict=True)] for layer in layers}


def _line(short: int, long: int, item_tokens: int) -> Rows:
    per_token = (long - short) // (_TOKENS[1] - _TOKENS[0])
    return Rows(per_token, short - per_token * _TOKENS[0], item_tokens)


def _rows_at(model: Any, layers: Collection[Any], tokens: int) -> dict[Any, list[int]]:
    rows: dict[Any, list[int]] = {layer: [] for layer in layers}

    def note(layer: Any, inputs: tuple[Any, ...]) -> None:
        rows[layer].append(math.prod(inputs[0].shape[:-1]))

    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"), torch.no_grad():
            model(**_inputs(model, tokens))
    finally:
        for hook in hooks:
            hook.remove()
    return rows


def _inputs(model: Any, tokens: int) -> dict[str, Any]:
    config, name, ids = model.config, model.main_input_name, torch.zeros(1, tokens, dtype=torch.long)
    if name == "pixel_values":
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        inputs = {name: torch.zeros(1, config.num_channels, *sides, dtype=model.dtype)}
    elif name == "input_features":
        inputs = {name: torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)}
    else:
        inputs = {name: ids}
    return inputs | (
        {"decoder_input_ids": ids} if "decoder_input_ids" in inspect.signature(model.forward).parameters else {}
    )
