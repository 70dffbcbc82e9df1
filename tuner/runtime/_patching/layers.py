"""Counts the layers of a patched model whose products can be reached."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from tuner.runtime._patching.packed_layers import PackedLayer
from tuner.runtime._patching.products import FLOAT_DTYPES
from tuner.runtime._routing import is_experts


def survey_layers(model: Any, entry_points: Collection[Any]) -> tuple[int, dict[str, str]]:
    """Returns how many linear layers are reached, and by its name why each other one is not."""
    inside = {module for entry in entry_points for module in entry.modules()}
    reached, others = 0, {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer):
            reached, reason = reached + 1, None
        elif isinstance(module, torch.jit.ScriptModule):
            reason = "it is TorchScript" if module.original_name == "Linear" else None
        elif (weight := _weight(module)) is None:
            continue
        elif not (reason := _why_unreached(module, weight, module in inside)):
            reached += 1
        if reason:
            others[name or type(module).__name__] = reason
    return reached, others


def _weight(module: Any) -> Any:
    """Attention's three input projections count as one layer, as do a block's experts.

    A parametrised weight is not worked out.
    """
    if isinstance(module, nn.Linear) or (type(module).__name__ == "Conv1D" and hasattr(module, "nf")):
        return module._parameters.get("weight", next(module.parameters(), None))
    is_layer = isinstance(module, nn.MultiheadAttention) or is_experts(module)
    return next(module.parameters(), None) if is_layer else None


def _why_unreached(module: Any, weight: Any, is_inside: bool) -> str | None:
    if not is_inside:
        return "no module around it can be patched"
    if type(weight) not in (torch.Tensor, nn.Parameter, nn.UninitializedParameter):
        return f"its weight is a {type(weight).__name__}, which brings its own product"
    if weight.layout != torch.strided or weight.dtype not in FLOAT_DTYPES:
        return f"no kernel takes a weight that is {weight.dtype if weight.layout == torch.strided else weight.layout}"
    if isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward:
        return "it has a forward of its own, in which only PyTorch's ordinary products are reached"
    return None
