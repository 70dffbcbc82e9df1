"""What to search, and for how long."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner._core.errors import InputError
from tuner._core.hardware import Gpu, Target
from tuner._core.results import Protocol
from tuner._kernels.builder import Builder
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import FAMILIES
from tuner._kernels.space import load_space

DEFAULT_BUDGET_S = 1.7


def time_limit_s(best_call_us: float) -> float:
    """A candidate is called about ten times in screening, and may be far slower than the best without fault."""
    return 2 + 500 * best_call_us / 1e6


class Places(NamedTuple):
    """How many of our kernels enter the heats, and how many go through to the final."""

    heats: int = 6
    final: int = 3


@dataclass(frozen=True)
class Options:
    """A search ends when `budget_s` or `trials` runs out. With neither, it gets the default budget."""

    families: Sequence[str] = ()
    space: Path | None = None
    templates: Path | None = None
    max_registers: int | None = None
    max_shared_bytes: int | None = None
    budget_s: float | None = None
    trials: int | None = None
    seed: int = 0
    time_limit_s: float | None = None
    protocol: Protocol = field(default_factory=Protocol)
    places: Places = field(default_factory=Places)

    @property
    def search_s(self) -> float:
        return self.budget_s or (math.inf if self.trials else DEFAULT_BUDGET_S)


class Recipe:
    """Options with their files read and checked. Making one needs no GPU, so bad input is refused at once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        for family in options.families:
            if family not in FAMILIES:
                raise InputError(f"Unknown family {family!r}. Use one of {', '.join(FAMILIES)}.")
        chosen = [family for family in FAMILIES if family in options.families]
        self.space = load_space({name: family.domains for name, family in FAMILIES.items()}, chosen, options.space)
        self.templates = Templates(options.templates)
        families = sorted({grid.family for grid in self.space})
        self.templates.require_overridden(families)
        hashes = [self.templates.hash(family) for family in families]
        restrictions: dict[str, Any] = {
            "families": len(families) < len(FAMILIES) and families,
            "space": options.space and _digest(self.space),
            "templates": options.templates and _digest(hashes),
            "max_registers": options.max_registers,
            "max_shared_bytes": options.max_shared_bytes,
            "l2": options.protocol.l2 != "cold" and options.protocol.l2,
        }
        self.scope = {name: value for name, value in restrictions.items() if value}

    def with_trials(self, trials: int) -> "Recipe":
        changed = copy.copy(self)
        changed.options = replace(self.options, trials=trials)
        return changed

    def builder(self, gpu: Gpu) -> Builder:
        return Builder(self.templates, Target(gpu, self.options.max_registers, self.options.max_shared_bytes))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
