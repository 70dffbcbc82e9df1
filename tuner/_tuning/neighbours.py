"""The other Ms at which a user's kernel is verified. A tuned M is often round, and hides a wrong edge."""

from collections.abc import Iterator
from dataclasses import replace

from tuner._core.hardware import Gpu
from tuner._core.kernel import ideal_symbols
from tuner._core.plan import Plan
from tuner._core.problem import Problem

# Enough to reach the next multiple of any tile.
_FURTHEST = 1024


def neighbours(plan: Plan, problem: Problem, gpu: Gpu) -> Iterator[Problem]:
    """Yields the nearest M below and the nearest above that the plan's preconditions allow."""
    for step in (-1, 1):
        others = (replace(problem, m=m) for m in range(problem.m + step, problem.m + step * _FURTHEST, step) if m > 0)
        if allowed := next((x for x in others if not plan.unmet(ideal_symbols(x, gpu.sm_count))), None):
            yield allowed
