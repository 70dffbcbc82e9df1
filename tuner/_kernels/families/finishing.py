"""Estimates what a problem's epilogue costs a kernel, in registers and in time."""

from functools import lru_cache

from tuner._core.activations import ACTIVATIONS
from tuner._core.problem import Problem

_TERM_INSTRUCTIONS = {"alpha": 1, "beta": 10, "bias": 3} | {name: row.instructions for name, row in ACTIVATIONS.items()}


@lru_cache(maxsize=16)
def finishing_registers(problem: Problem) -> int:
    """Counts the registers for addresses of 32-bit stores, or for an epilogue's loads and an fp8 output's maximum."""
    if problem.out_bytes == 4:
        return 40
    return 16 if problem.out_bytes == 1 or problem.terms & {"bias", "beta"} else 0


@lru_cache(maxsize=16)
def epilogue_cycles(problem: Problem) -> float:
    """Estimates the epilogue's cycles for each sum.

    An SM issues 128 instructions a cycle, but only 16 exponentials or reciprocals.
    """
    instructions = sum(_TERM_INSTRUCTIONS[term] for term in problem.terms)
    return (instructions + 4 * (problem.out_bytes == 1) + 2 * (problem.scaling == "row")) / 128
