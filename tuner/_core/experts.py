"""What a module of experts in Transformers asks of a kernel, for listing its products and for running them alike."""

from dataclasses import replace
from typing import Any

from tuner._core.activations import parse_epilogue
from tuner._core.problem import Problem
from tuner._core.support import why_unsupported

# By the class of the module's `act_fn`.
GATES_BY_CLASS = {"SiLU": "gated_silu", "SiLUActivation": "gated_silu", "GELUTanh": "gated_gelu"}


def gate_of(module: Any) -> str | None:
    """Returns the activation that does just what the module does between its two products, if there is one."""
    # In PyTorch 2.11, Dynamo misreads the name of a bound method.
    is_inherited = hasattr(type(module), "_apply_gate") and "_apply_gate" not in module.__dict__
    gate = type(module)._apply_gate.__name__ if is_inherited else None
    is_usual = gate == "_default_apply_gate" and getattr(module, "is_concatenated", False) and module.has_gate
    return GATES_BY_CLASS.get(type(module.act_fn).__name__) if is_usual else None


def with_gate(problem: Problem, gate: str | None) -> Problem:
    """Fuses the gate, if a kernel can."""
    fused = replace(problem, epilogue=parse_epilogue("+".join([*problem.terms, gate]))) if gate else problem
    return problem if why_unsupported(fused) else fused
