"""Counts what became of the products that a table saw."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tuner._core.problem import Problem

# Any other outcome is the reason why a product was left alone.
HIT, CUBLASLT, MISS = "hit", "cuBLASLt", "miss"
_SHOWN_ROWS = 30


class Tally:
    """One outcome's count. A route holds its own, so that a call costs a single addition."""

    __slots__ = ("calls",)

    def __init__(self) -> None:
        self.calls = 0


class Row(NamedTuple):
    product: str
    outcome: str
    calls: int


@dataclass(frozen=True)
class Usage:
    """Calls by outcome. `left_alone` has the other calls by their reason, and `layers_left_alone` a reason by name."""

    hits: int
    cublaslt: int
    misses: int
    left_alone: Mapping[str, int]
    layers_left_alone: Mapping[str, str]
    rows: tuple[Row, ...]

    @staticmethod
    def of(counts: Iterable[tuple[Problem | None, str, int]], layers_left_alone: Mapping[str, str]) -> "Usage":
        outcomes: Counter[str] = Counter()
        rows = []
        for problem, outcome, calls in counts:
            outcomes[outcome] += calls
            rows.append(Row(str(problem or "other"), outcome, calls))
        served = [outcomes.pop(outcome, 0) for outcome in (HIT, CUBLASLT, MISS)]
        return Usage(served[0], served[1], served[2], dict(outcomes), dict(layers_left_alone), tuple(rows))

    @property
    def calls(self) -> int:
        return self.hits + self.cublaslt + self.misses + sum(self.left_alone.values())

    @property
    def summary(self) -> str:
        if not self.calls:
            return "There is no hit rate, since no product was seen on a GPU."
        return (
            f"Hit rate {self.hits / self.calls:.1%} of {self.calls:,} products: {self.hits:,} on our kernels, "
            f"{self.cublaslt:,} left to cuBLASLt, {self.misses:,} missed, {sum(self.left_alone.values()):,} left alone."
        )

    def __str__(self) -> str:
        shown = self.rows[:_SHOWN_ROWS]
        width = max((len(row.product) for row in shown), default=0)
        lines = [self.summary, *(f"{row.calls:>9,}  {row.product:<{width}}  {row.outcome}" for row in shown)]
        if more := len(self.rows) - len(shown):
            lines.append(f"{more:,} more are in `rows`.")
        names: dict[str, list[str]] = {}
        for name, reason in self.layers_left_alone.items():
            names.setdefault(reason, []).append(name)
        for reason, (first, *others) in names.items():
            lines.append(f"Not patched, {first}{f' and {len(others):,} more' * bool(others)}: {reason}.")
        return "\n".join(lines)
