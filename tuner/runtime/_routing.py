"""A layer of experts around its two grouped products. Nothing waits for the device, so a CUDA graph can hold it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tuner.runtime._fusing import fused

# Up to this many choices, comparing each with every other is quicker than a sort, which takes twice the launches.
_FEW_CHOICES = 1024


def through_experts(x: Any, choices: Any, weights: Any, experts: int, run: Callable[[Any, Any], Any]) -> Any:
    """Gives each token of `x` to the experts that it chose, and returns the weighted sum of what they make of it.

    `choices` and `weights` are [tokens, experts for each]. A choice outside 0 to `experts` adds nothing, which is how
    a rank marks another rank's experts. `run` takes the rows in the order of their experts, and each expert's count.
    """
    rows, counts, places = fused(_sorted_rows, x, choices, experts)
    return fused(_weighted_sum, run(rows, counts), places, weights)


def _sorted_rows(x: Any, choices: Any, experts: int) -> tuple[Any, Any, Any]:
    """Returns the rows, each expert's count of them, and the row for each choice, which is -1 if it has none."""
    is_here = (choices >= 0) & (choices < experts)
    arrange = _by_counting if statically_known_true(choices.numel() <= _FEW_CHOICES) else _by_sorting
    rows, counts, places = arrange(x, torch.where(is_here, choices, experts), experts)
    return rows, counts, torch.where(is_here, places, -1)


def _by_sorting(x: Any, owners: Any, experts: int) -> tuple[Any, Any, Any]:
    ordered, order = owners.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=owners.dtype, device=x.device), out_int32=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    return x[order // owners.shape[1]], starts[1:] - starts[:-1], places.view(owners.shape)


def _by_counting(x: Any, owners: Any, experts: int) -> tuple[Any, Any, Any]:
    """A choice's place is the number of those that come before it."""
    flat = owners.flatten()
    keys = flat.long() * flat.shape[0] + torch.arange(flat.shape[0], device=x.device)
    places = (keys < keys.unsqueeze(1)).sum(1).view(owners.shape)
    counts = (flat == torch.arange(experts, device=x.device).unsqueeze(1)).sum(1, dtype=torch.int32)
    return x.new_empty(flat.shape[0], x.shape[1]).index_put_((places,), x.unsqueeze(1)), counts, places


def _weighted_sum(results: Any, places: Any, weights: Any) -> Any:
    """A kernel leaves the rows of no expert unwritten, so they may hold anything."""
    chosen = torch.where(places.unsqueeze(2) >= 0, results[places], 0)
    return (chosen * weights.unsqueeze(2)).sum(1).to(results.dtype)


def product_names(module: Any) -> tuple[str, str]:
    """Returns the attributes that hold the two weights of a module of experts in Transformers."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def run_module(
    module: Any, x: Any, choices: Any, weights: Any, gate: str | None, product: Callable[..., Any], experts: int
) -> Any:
    """Runs a module of experts in Transformers. `gate` is the activation to fuse, or None for the module's own.

    `product` takes the module, a weight's name, the rows, the bias, the activation and the experts' counts.
    """
    first, second = names = product_names(module)
    first_bias, second_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)

    def run(rows: Any, counts: Any) -> Any:
        hidden = product(module, first, rows, first_bias, gate, counts)
        if gate is None:
            hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        return product(module, second, hidden, second_bias, None, counts)

    return through_experts(x, choices, weights, experts, run)


def is_class_of_experts(kind: type) -> bool:
    return hasattr(kind, "_apply_gate")


def is_experts(module: Any) -> bool:
    """Whether it is one that Transformers lets a backend run, with dense weights, in a release that describes it."""
    is_marked = is_class_of_experts(type(module)) and hasattr(module, "is_concatenated")
    return is_marked and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in product_names(module))
