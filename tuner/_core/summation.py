"""The order and precision in which a kernel adds up its products, which decide the last bits of a result."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

# The slices of K that make each part.
Cuts: TypeAlias = tuple[range, ...]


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

    def fixed_cuts(self, k: int) -> Cuts:
        """For any split of K but a schedule's."""
        slices, parts = -(-k // (self.k_slice or k)), self.k_parts
        if self.k_split == "turns":
            return tuple(range(part, slices, parts) for part in range(parts))
        return tuple(range(slices * part // parts, slices * (part + 1) // parts) for part in range(parts))

    def order(self, k: int) -> "Order | None":
        """Two kernels with one order give the same bits, at any M. A schedule has none, since its cuts move with M."""
        if self.accumulation == "exact":
            return Order("", "exact")
        if self.k_split == "schedule":
            return None
        starts = {part.start * self.k_slice for part in self.fixed_cuts(k)} - {0}
        cuts = (self.k_slice,) if self.k_split == "turns" else tuple(sorted(starts))
        return Order(self.instruction, self.accumulation, self.k_split, self.k_parts, cuts)


class Order(NamedTuple):
    """`cuts` has where along K each later share starts, or the length of a turn."""

    instruction: str
    accumulation: str
    k_split: str = "none"
    k_parts: int = 1
    cuts: tuple[int, ...] = ()

    @property
    def outline(self) -> tuple[str, str, int]:
        """The part that a kernel's tiling decides, whatever its other knobs."""
        return self.instruction, self.k_split, self.k_parts

    def __str__(self) -> str:
        split = f", with K in {self.k_parts} {self.k_split}" * (self.k_parts > 1)
        return f"{self.accumulation} sums{f' of {self.instruction}' * bool(self.instruction)}{split}"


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
