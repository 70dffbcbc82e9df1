"""Whether two stored kernels can be expected to give the same bits for the same row of A and column of B."""

from typing import NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.summation import Arithmetic, Summation


class Summed(NamedTuple):
    """A winner. `arithmetic` is None if its instruction has not been probed on its GPU."""

    gpu: Gpu
    problem: Problem
    summation: Summation
    arithmetic: Arithmetic | None


class Agreement(NamedTuple):
    """`matches` is None if that cannot be told yet."""

    other: Summed
    matches: bool | None
    reason: str


def agreement(own: Summed, other: Summed) -> Agreement:
    """The two problems differ in M at most."""
    return Agreement(other, *_verdict(own, other))


def _verdict(own: Summed, other: Summed) -> tuple[bool | None, str]:
    ours, theirs = own.summation, other.summation
    if ours.accumulation == theirs.accumulation == "exact":
        return True, "both sums are exact"
    if ours.instruction != theirs.instruction:
        return False, f"it uses {theirs.instruction}"
    if ours.accumulation != theirs.accumulation:
        return False, f"its sum is {theirs.accumulation}"
    if not ((our_order := ours.order(own.problem.k)) and (their_order := theirs.order(own.problem.k))):
        return False, "one cuts K by its count of tiles"
    if our_order.cuts != their_order.cuts or ("turns" in (ours.k_split, theirs.k_split) and our_order != their_order):
        return False, "it splits K differently"
    if own.gpu.arch == other.gpu.arch or ours.instruction.startswith("fma"):
        return True, "it sums in the same way"
    if not (own.arithmetic and other.arithmetic):
        return None, "run tune numerics on both cards"
    alike = own.arithmetic == other.arithmetic
    return alike, f"that card's instruction adds {'alike' if alike else 'differently'}"
