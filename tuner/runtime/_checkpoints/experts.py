"""The backend by which Transformers runs a module of experts whose weights are quantised."""

import copy
from dataclasses import replace
from typing import Any

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tuner._core.experts import gate_of, with_gate
from tuner._core.problem import Problem
from tuner.runtime._quantised.linear import product
from tuner.runtime._routing import product_names, run_module

_BACKEND = "gemm_tuner"


class _Backend:
    """Stands for the module's config. `generate` switches the model's backend, and must not reach this one."""

    _experts_implementation = _BACKEND

    def __init__(self, config: Any, gate: str | None) -> None:
        vars(self).update(copy.copy(vars(config)), fused_gate=gate)


def install(module: Any, tuned: set[Problem]) -> list[Problem]:
    """`tuned` has the table's layers. Returns the module's two. The gate is fused unless only the bare one is tuned."""
    first, second = (getattr(module, name).problem for name in product_names(module))
    first, second = (replace(x, epilogue="bias" if module.has_bias else "none") for x in (first, second))
    fused = with_gate(first, gate_of(module))
    first = first if first in tuned and fused not in tuned else fused
    module.config = _Backend(module.config, first.activation if first.is_gated else None)
    return [first, second]


def _forward(module: Any, hidden_states: Any, top_k_index: Any = None, top_k_weights: Any = None) -> Any:
    gate, experts = module.config.fused_gate, module.down_proj.experts
    return run_module(module, hidden_states, top_k_index, top_k_weights, gate, _product, experts)


def _product(module: Any, name: str, *arguments: Any) -> Any:
    return product(getattr(module, name), *arguments)


ALL_EXPERTS_FUNCTIONS.register(_BACKEND, _forward)
