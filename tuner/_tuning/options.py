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
from tuner._core.kernel import Variant
from tuner._core.problem import Problem
from tuner._core.results import Protocol
from tuner._core.summation import Order
from tuner._kernels.builder import Builder
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import FAMILIES, config_of
from tuner._kernels.own.config import OwnConfig
from tuner._kernels.own.definition import Definition
from tuner._kernels.own.reading import read_definition
from tuner._kernels.pruning import AnyConfig, can_run
from tuner._kernels.space import MAX_POINTS, Grid, load_space
from tuner._store.rows import INVARIANT

DEFAULT_BUDGET_S = 1.7
# A user's kernel has no estimate to guide the search.
_OWN_BUDGET_S = 10.0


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
    kernel: Path | None = None
    sampler: str | None = None
    max_registers: int | None = None
    max_shared_bytes: int | None = None
    budget_s: float | None = None
    trials: int | None = None
    seed: int = 0
    time_limit_s: float | None = None
    invariant: bool = False
    protocol: Protocol = field(default_factory=Protocol)
    places: Places = field(default_factory=Places)

    @property
    def sampler_name(self) -> str:
        """Ours is built on the estimates. Without them TPE does best in the replay of docs/performance.md."""
        return self.sampler or ("tpe" if self.kernel else "ours")

    @property
    def search_s(self) -> float:
        return self.budget_s or (math.inf if self.trials else _OWN_BUDGET_S if self.kernel else DEFAULT_BUDGET_S)


class Recipe:
    """Options with their files read and checked. Making one needs no GPU, so bad input is refused at once."""

    def __init__(self, options: Options) -> None:
        if options.sampler == "exhaustive" and not (options.trials or options.budget_s):
            options = replace(options, trials=MAX_POINTS)
        if options.kernel and (options.families or options.space or options.templates):
            raise InputError("--kernel brings its own source and knobs. Leave out --family, --space and --templates.")
        if options.kernel and options.invariant:
            raise InputError("The order in which a kernel of your own sums is not known. Leave out --invariant.")
        self._order: Order | None = None
        self.options, self.templates = options, Templates(options.templates)
        self.own = read_definition(options.kernel) if options.kernel else None
        self.space: list[Grid] | Definition = self.own or built_in_space(options)
        restrictions: dict[str, Any] = {
            **(self.own.scope if self.own else self._built_in_restrictions()),
            "max_registers": options.max_registers,
            "max_shared_bytes": options.max_shared_bytes,
            "l2": options.protocol.l2 != "cold" and options.protocol.l2,
            INVARIANT: options.invariant,
        }
        self.scope = {name: value for name, value in restrictions.items() if value}

    def _built_in_restrictions(self) -> dict[str, Any]:
        assert isinstance(self.space, list)
        families = sorted({grid.family for grid in self.space})
        self.templates.require_overridden(families)
        hashes = [self.templates.hash(family) for family in families]
        return {
            "families": len(families) < len(FAMILIES) and families,
            "space": self.options.space and _digest(self.space),
            "templates": self.options.templates and _digest(hashes),
        }

    def config_of(self, variant: Variant) -> AnyConfig | None:
        return OwnConfig.of(self.own, variant) if self.own else config_of(variant)

    def still_gives(self, variant: Variant, problem: Problem, gpu: Gpu) -> bool:
        """Whether the variant's config is, today, still the kernel that it was."""
        config, builder = self.config_of(variant), self.builder(gpu)
        if config is None or not can_run(config, problem, builder.target):
            return False
        return builder.generate(config, problem).fingerprint == variant.template_hash

    def with_trials(self, trials: int) -> "Recipe":
        changed = copy.copy(self)
        changed.options = replace(self.options, trials=trials)
        return changed

    def with_order(self, order: Order) -> "Recipe":
        changed = copy.copy(self)
        changed._order = order
        return changed

    def builder(self, gpu: Gpu) -> Builder:
        limits = self.options.max_registers, self.options.max_shared_bytes
        return Builder(self.templates, Target(gpu, *limits, self._order))


def built_in_space(options: Options) -> list[Grid]:
    for family in options.families:
        if family not in FAMILIES:
            raise InputError(f"Unknown family {family!r}. Use one of {', '.join(FAMILIES)}.")
    chosen = [family for family in FAMILIES if family in options.families]
    return load_space({name: family.domains for name, family in FAMILIES.items()}, chosen, options.space)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
