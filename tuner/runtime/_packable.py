"""Refuses a packed weight that no kernel could multiply by."""

from dataclasses import replace

from tuner._core.packing import Packing
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported


def require_kernel(packing: Packing) -> None:
    if not (packing.n and packing.k):
        raise ValueError(f"The weight is [{packing.n}, {packing.k}]. An empty one cannot be packed.")
    form = {"weights": packing.weights, "group_size": packing.group_size, "zero_points": packing.zero_points}
    problem = make_problem((1, packing.n, packing.k), packing.dtype, **form)  # type: ignore[arg-type]
    expected = replace(problem.packing, corrections=packing.corrections * problem.is_bf12)
    is_damaged = packing != expected or not (problem.is_packed or packing.dtype == "bf16")
    if reason := why_unsupported(problem) or (is_damaged and "Its header is damaged. Pack it again."):
        raise ValueError(reason)
