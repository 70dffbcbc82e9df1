"""Decides which of a model's layers are held as bf12."""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from tuner._core.experts import gate_of, with_gate
from tuner._core.formats import BF12
from tuner._core.problem import Problem, make_problem
from tuner.runtime._lossless import Unshrinkable
from tuner.runtime._patching.blocks import Block, problems_of
from tuner.runtime._patching.packed_layers import PackedLayer, hold, matrix_of, weight_names
from tuner.runtime._routing import is_experts


def pack_layers(model: Any, table: Any) -> dict[str, str]:
    """Packs each layer that the table has bf12 kernels for, and returns by its name why each other one stays dense."""
    shared, dense = shared_addresses(model), {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer) or not (isinstance(module, nn.Linear) or is_experts(module)):
            continue
        if reason := "it shares a parameter" if _has_any(module, shared) else _pack_layer(module, table):
            dense[name or type(module).__name__] = f"it stays dense, since {reason}"
    return dense


def pack_block(block: Block, table: Any, shared: set[int]) -> bool:
    """Packs a block as its four fused products, if it can. Otherwise its layers may still be packed one by one."""
    device = block.parameters[0].device
    if device.type == "meta" or _has_any(block.layer, shared):
        return False
    if all(is_tuned(table, device, x) for x in problems_of(*block.sizes, is_packed=True)):
        with contextlib.suppress(Unshrinkable):
            hold(block.groups, table)
            return True
    return False


def shared_addresses(model: Any) -> set[int]:
    """Finds the parameters that several modules have. It holds none, so each weight is freed once it is packed."""
    return {address for address, count in Counter(x.data_ptr() for x in _plain_parameters(model)).items() if count > 1}


def _has_any(module: Any, addresses: set[int]) -> bool:
    return any(x.data_ptr() in addresses for x in _plain_parameters(module))


def _plain_parameters(model: Any) -> list[Any]:
    """A parameter comes once for each module that has it."""
    every = (x for module in model.modules() for x in module._parameters.values())
    return [x for x in every if type(x) is nn.Parameter and x.layout == torch.strided and not x.is_meta]


def _pack_layer(module: Any, table: Any) -> str | None:
    """Returns the reason if it leaves the layer dense."""
    is_linear, names = isinstance(module, nn.Linear), weight_names(module)
    weights = [module._parameters.get(name) for name in names]
    if (is_linear and type(module) is not nn.Linear) or "forward" in vars(module):
        return "it is not run by its class's ordinary forward"
    if not all(type(x) is nn.Parameter and x.dtype == torch.bfloat16 and x.numel() and not x.is_meta for x in weights):
        return "its weight is not an ordinary bf16 parameter"
    has_bias, device = module.bias is not None if is_linear else module.has_bias, weights[0].device
    first, *others = (_problem(matrix_of(module, name).shape, has_bias) for name in names)
    gated = with_gate(first, None if is_linear else gate_of(module))
    first = gated if is_tuned(table, device, gated) else first
    if not all(is_tuned(table, device, problem) for problem in (first, *others)):
        return "no bf12 kernel was tuned for it"
    try:
        hold([[module]], table, first.activation)
    except Unshrinkable as reason:
        return str(reason)
    return None


def _problem(shape: tuple[int, ...], has_bias: bool) -> Problem:
    *experts, n, k = shape
    return make_problem((1, n, k), epilogue="bias" if has_bias else "none", weights=BF12, experts=sum(experts))


def is_tuned(table: Any, device: Any, problem: Problem) -> bool:
    """Any tuned M serves them all. A model that is not yet on a GPU may be moved to any of the table's."""
    dispatcher = table._dispatcher
    if device.type == "cuda":
        return dispatcher.find(device.index, problem, {}) is not None
    return any(dispatcher.index.find(card, problem).backend for card in dispatcher.index.cards)
