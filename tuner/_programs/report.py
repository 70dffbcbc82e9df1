"""What `autotune` did."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner._core.entry import Entry
from tuner._deploy.exporting import export_bundle
from tuner.runtime import Table

_SHOWN_PRODUCTS = 30


class Product(NamedTuple):
    """`speedup` is that of our best kernel over tuned cuBLASLt. If there is none, `reason` says why."""

    shape: str
    calls: int
    speedup: float | None
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """The times are of one step, and None if there was nothing to time. `tuned` counts this call's new searches."""

    verdict: str
    patched: bool
    before_ms: float | None
    after_ms: float | None
    tuned: int
    products: Sequence[Product]
    table: Table
    _entries: Sequence[Entry]

    @property
    def speedup(self) -> float:
        return self.before_ms / self.after_ms if self.before_ms and self.after_ms else 1.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the step's entries as a bundle, for `tuner.runtime.load` or `tune run`."""
        if not self._entries:
            raise ValueError(f"There is nothing to save. {self.verdict}")
        export_bundle(Path(path), self._entries)
        self.table._folder = Path(path).resolve()

    def __repr__(self) -> str:
        lines, shown = [self.verdict], self.products[:_SHOWN_PRODUCTS]
        if shown:
            width = max(len(product.shape) for product in shown)
            lines += ["", f"{'product':<{width}}  {'calls':>7}  against cuBLASLt"]
            for shape, calls, speedup, reason in shown:
                lines.append(f"{shape:<{width}}  {calls:>7,}  {f'{speedup:.2f}' if speedup else reason or '-'}")
            lines += [f"{more:,} more are in `products`."] if (more := len(self.products) - len(shown)) else []
            lines += ["", f"This call tuned {self.tuned:,} of {len(self.products):,} products."]
        return "\n".join(lines)
