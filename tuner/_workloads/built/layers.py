"""Reads a built model's weight matrices as layers."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tuner._core.errors import InputError
from tuner._core.experts import gate_of
from tuner._workloads.architectures import Layer, Model, Routing, Rows
from tuner._workloads.built.building import build, make_config, quietly
from tuner._workloads.built.rows import traced_rows
from tuner._workloads.workload import Note, Skip

# Siblings that servers run as one product.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ROUTERS = ("gate", "router")
_ONE_SEQUENCE = Note("Layers that do not see every token are listed for one sequence. Use tune record for a batch.")
_UNTRACED = Note("Every layer is listed with a row for each token, which may not hold here. tune record is exact.")


def read_layers(document: Mapping[str, Any], model: Model) -> Iterator[Layer | Skip | Note]:
    """`model` has the ranks, and says whether to fuse."""
    config = make_config(document)
    built = build(config)
    modules, splits = dict(_text_modules(built)), _Splits(built, model)
    matrices = {name: layer for name, module in modules.items() if (layer := _matrix(name, module))}
    calls: dict[Any, list[Rows]] | None = None
    if config.is_encoder_decoder or not (built.can_generate() or hasattr(config, "text_config")):
        calls = traced_rows(built, [modules[name] for name in matrices])
        if calls is None or any(rows != Rows() for own in calls.values() for rows in own):
            yield _ONE_SEQUENCE if calls else _UNTRACED
    layers = {
        (name, call): splits.of(f"{name}.weight", layer)._replace(rows=rows, paths=(name,))
        for name, layer in matrices.items()
        for call, rows in enumerate(calls[modules[name]] if calls else [Rows()])
    }
    found = list((_fuse(layers) if model.fused else layers).values())
    experts = [splits.of(*pair) for name, module in modules.items() for pair in _experts(name, module, config)]
    for kind in dict.fromkeys(
        type(x).__name__ for name, x in modules.items() if name not in matrices and _is_unread(x)
    ):
        yield Skip("its products cannot be read from its weights; tune record finds them", kind)
    if model.ranks > 1:
        yield Note("--tp follows Transformers' own plan for this model, from which a server's may differ.")
    alike: dict[Layer, list[str]] = {}
    for layer in found + experts:
        alike.setdefault(layer._replace(paths=()), []).extend(layer.paths)
    yield from (layer._replace(paths=tuple(paths)) for layer, paths in alike.items())


def _text_modules(built: Any) -> Iterator[tuple[str, Any]]:
    """Leaves out a multimodal model's towers and their projectors, and its layers for speculative decoding."""
    text = built.config.get_text_config()
    if text is built.config or built.config.is_encoder_decoder:
        yield from ((name, module) for name, module in built.named_modules() if "mtp" not in name.split("."))
        return
    inner = {
        inner for module in built.modules() if getattr(module, "config", None) is text for inner in module.modules()
    }
    yield from ((name, x) for name, x in built.named_modules() if x in inner or x is built.get_output_embeddings())


def _is_unread(module: Any) -> bool:
    matrices = (name for name, x in module.named_parameters(recurse=False) if x.ndim == 2 and "bias" not in name)
    return any(matrices) and not isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _matrix(name: str, module: Any) -> Layer | None:
    weight, last = module._parameters.get("weight"), name.rpartition(".")[2]
    if weight is None or weight.ndim != 2 or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return None
    label = "router" if last in _ROUTERS else last
    if type(module).forward is nn.Linear.forward:
        return Layer(label, weight.shape[0], weight.shape[1], (), bias=module.bias is not None)
    return _probed(label, module, weight)


class _FirstProduct(TorchDispatchMode):  # type: ignore[misc]
    found: tuple[Any, bool] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.found is None and op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.found = args[-1], len(args) == 3
        return result


def _probed(label: str, module: Any, weight: Any) -> Layer | None:
    """Calls a module with a forward of its own, such as a router or a Conv1D, to see which product it makes."""
    arguments = inspect.signature(module.forward).parameters.values()
    required = sum(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in arguments)
    for k in reversed(weight.shape):
        # What follows the product may fail for want of data.
        with _FirstProduct() as mode, torch.no_grad(), contextlib.suppress(InputError), quietly("call this layer"):
            module(weight.new_empty(1, 2, k), *[None] * (required - 1))
        if mode.found and (b := mode.found[0]).shape[0] == k and b.numel() == weight.numel():
            layout, is_wide = "nt" if b.stride(0) == 1 else "nn", b.dtype == torch.float32
            return Layer(label, b.shape[1], k, (), layout=layout, bias=mode.found[1], dtype="fp32" if is_wide else None)
    return None


def _experts(name: str, module: Any, config: Any) -> Iterator[tuple[str, Layer]]:
    """They are three-dimensional parameters, as [E, N, K] unless the module says otherwise."""
    text = config.get_text_config()
    keys = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "top_k"
    per_token = next((value for key in keys if isinstance(value := getattr(text, key, None), int)), 1)
    weights = {key: x for key, x in module.named_parameters(recurse=False) if x.ndim == 3 and "experts" in name}
    for key, weight in weights.items():
        side = 1 if "down" in key else 2  # where [E, N, K] has the hidden size
        is_k_first = getattr(
            module, "is_transposed", weight.shape[side] != getattr(module, "hidden_size", weight.shape[side])
        )
        (experts, n, k), bias = (weight.mT if is_k_first else weight).shape, f"{key}_bias" in module._parameters
        routing = Routing(experts, min(experts, per_token))
        layer = Layer(f"expert_{key}", n, k, (f"{name}.{key}",), routing, "nn" if is_k_first else "nt", bias)
        yield f"{name}.{key}", layer._replace(gate=None if "down" in key else gate_of(module))


def _fuse(layers: dict[tuple[str, int], Layer]) -> dict[tuple[str, int], Layer]:
    fused = dict(layers)
    for (name, call), layer in layers.items():
        for label, parts in _FUSED.items():
            keys = [(f"{name.rpartition('.')[0]}.{part}", call) for part in parts]
            own = [layers.get(key) for key in keys]
            if keys[0] == (name, call) and all(x and (x.k, x.rows) == (layer.k, layer.rows) for x in own):
                merged = [fused.pop(key) for key in keys]
                n, bias = sum(x.n for x in merged), any(x.bias for x in merged)
                fused[keys[0]] = layer._replace(name=label, n=n, bias=bias)
    return fused


class _Splits:
    """Divides layers among tensor-parallel ranks by the model's own plan. A layer that it omits is whole on each."""

    def __init__(self, built: Any, model: Model) -> None:
        self._model, self._plan = model, dict(getattr(built, "tp_plan", None) or {}) if model.ranks > 1 else {}
        if model.ranks > 1 and not any("rowwise" in style for style in self._plan.values()):
            raise InputError(
                f"--tp cannot be worked out for {type(built).__name__}, since Transformers has no plan that divides "
                "its layers. Leave it out, or use tune record on the program."
            )

    def of(self, parameter: str, layer: Layer) -> Layer:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", parameter)
        style = self._plan.get(pattern) or self._plan.get(pattern.removesuffix(".weight"), "")
        if "colwise" in style:
            return layer._replace(n=self._model.share(layer.n, f"N of {layer.name}"))
        if "rowwise" in style:
            return layer._replace(k=self._model.share(layer.k, f"K of {layer.name}"))
        return layer
