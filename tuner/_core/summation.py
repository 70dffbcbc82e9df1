"""The order and precision in which a kernel adds up its products, which decide the last bits of a result."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Summation:
    """`accumulation` is `chained` if each instruction adds to the last one's result, or says how often that restarts.

    K is cut into slices of `k_slice`. Under `shares`, each of `k_parts` sums takes one run of them, and under `turns`
    every `k_parts`th slice. Under `schedule` the cuts depend on the count of tiles, and on the card.
    """

    instruction: str
    accumulation: str
    k_split: Literal["none", "shares", "turns", "schedule"] = "none"
    k_parts: int = 1
    k_slice: int = 0


@dataclass(frozen=True)
class Arithmetic:
    """What probing found of one instruction on one GPU. Bits count the leading one, so fp32 has 24.

    `aligned_bits` is how far below the largest term of a sum the others still count. It is None, as
    `products_at_once` may be, where no term was lost.
    """

    instruction: str
    accumulator_bits: int
    aligned_bits: int | None
    rounding: str
    products_at_once: int | None
    subnormal_inputs: bool | None
    subnormal_sums: bool | None


def instruction_name(opcode: str, dtype: str) -> str:
    return f"{opcode} {dtype}"
