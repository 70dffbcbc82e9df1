"""Says which part of a model each of a checkpoint's quantised layers is."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tuner._core.errors import InputError
from tuner.runtime._quantised.readers import MARKS
from tuner.runtime._routing import is_experts, product_names

SAVED_MARKS = "packed", "codes"
_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(\w+)")
# For each name of an expert's layer: which of the two products it is in, and whether it follows a gate there.
_PLACES = {"gate_proj": (0, 0), "w1": (0, 0), "up_proj": (0, 1), "w3": (0, 1), "down_proj": (1, 0), "w2": (1, 0)}
_STACKED = re.compile(r"(.*\.experts\.\w+)_(blocks|scales)")
_STACKED_PARTS = {"blocks": "weight_packed", "scales": "weight_scale"}
# These scale the attention's cache, which Transformers keeps in the model's own type.
_CACHE_SCALES = re.compile(r".*\.(?:[qkv]_(?:scale|zero_point)|kv_scale|prob_scale|[kv]_proj\.output_scale)")


class Place(NamedTuple):
    """`path` is a linear layer's, or that of the weight of a product of experts.

    There the matrix is `part` of the `parts` that make up an `expert`, or if that is None it is all the experts.
    """

    path: str
    is_expert: bool = False
    expert: int | None = None
    part: int = 0
    parts: int = 1


def split_layers(tensors: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns the tensors of each quantised layer, by its name and theirs, and then the plain ones and the biases."""
    layers: dict[str, dict[str, Any]] = {}
    plain = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part in (*MARKS, *SAVED_MARKS) or (part == "weight" and tensor.element_size() == 1):
            layers[name] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if stacked := _STACKED.fullmatch(key):
            layers.setdefault(stacked[1], {})[stacked[2]] = tensor
        elif _CACHE_SCALES.fullmatch(key):
            continue
        elif name in layers and part != "bias":
            layers[name][part] = tensor
        else:
            plain[key] = tensor
    return layers, plain


def unstacked(name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """gpt-oss holds all its experts in two tensors. Returns them as one layer's, with the rows of each in turn."""
    blocks, scales = (tensors.get(part) for part in _STACKED_PARTS)
    if blocks is None or scales is None:
        raise InputError(
            f"{name}_{'blocks' if blocks is None else 'scales'} is missing. Download the checkpoint again."
        )
    if (blocks.dtype, scales.dtype, scales.ndim) != (torch.uint8, torch.uint8, 3) or blocks.shape != (
        *scales.shape,
        16,
    ):
        raise InputError(
            f"{name}_blocks is {blocks.dtype} {list(blocks.shape)} and its scales are {scales.dtype} "
            f"{list(scales.shape)}. They must be uint8 [E, N, K/32, 16] and [E, N, K/32]."
        )
    return dict(zip(_STACKED_PARTS.values(), (blocks.flatten(2).flatten(0, 1), scales.flatten(0, 1)), strict=True))


class Names:
    """`skeleton` is the model on the meta device."""

    def __init__(self, skeleton: Any) -> None:
        self.skeleton, self.parameters = skeleton, skeleton.state_dict()
        mapping = get_model_conversion_mapping(skeleton)
        self._renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
        self._converters = [x for x in mapping if isinstance(x, WeightConverter)]

    def parameter(self, key: str, *, converted: bool = False) -> str | None:
        """Returns the model's name for a tensor. With `converted`, that may be one which is made from it."""
        prefix, converters = self.skeleton.base_model_prefix, self._converters * converted
        renamed, _ = rename_source_key(key, self._renamings, converters, prefix, self.parameters)
        return next((name for name in (renamed, key) if name in self.parameters), None)

    def place(self, name: str) -> Place | None:
        """Returns None unless a module of ours can stand for the layer."""
        if found := self.parameter(f"{name}.weight"):
            path = found.removesuffix(".weight")
            return Place(path) if self._is_linear(self.skeleton.get_submodule(path)) else None
        expert = _EXPERT.fullmatch(name)
        found = self.parameter(f"{expert[1] if expert else name.rpartition('.')[0]}.down_proj")
        if not found or not is_experts(module := self.skeleton.get_submodule(owner := found.rpartition(".")[0])):
            return None
        products = product_names(module)
        if expert is None:
            return Place(f"{owner}.{last}", True) if (last := name.rpartition(".")[2]) in products else None
        if expert[3] not in _PLACES or not module.is_concatenated:
            return None
        product, part = _PLACES[expert[3]]
        parts = 2 if module.has_gate and product == 0 else 1
        return Place(f"{owner}.{products[product]}", True, int(expert[2]), part % parts, parts)

    def shape(self, place: Place) -> tuple[int, int, int]:
        """Returns the experts, N and K. A linear layer has no experts."""
        if not place.is_expert:
            module = self.skeleton.get_submodule(place.path)
            n, k = (module.weight if isinstance(module, torch.nn.Linear) else module.weight.t()).shape
            return 0, n, k
        weight, module = self.parameters[place.path], self.skeleton.get_submodule(place.path.rpartition(".")[0])
        experts, n, k = (weight.mT if module.is_transposed else weight).shape
        return experts, n, k

    @staticmethod
    def _is_linear(module: Any) -> bool:
        return type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "Conv1D"
