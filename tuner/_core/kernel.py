"""A compiled kernel with all that is needed to launch it, whatever becomes of its template."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from tuner._core.arguments import ARGUMENTS
from tuner._core.plan import STRIDES, Plan
from tuner._core.problem import Problem
from tuner._core.summation import Summation

Knob: TypeAlias = int | str


@dataclass(frozen=True)
class Variant:
    """One point in a family's space, and a fingerprint of the code, options and plan that it gave."""

    family: str
    knobs: tuple[tuple[str, Knob], ...]
    template_hash: str

    @property
    def config(self) -> dict[str, Knob]:
        return dict(self.knobs)


@dataclass(frozen=True)
class Resources:
    """`registers` is the count for each thread at launch; `shared_bytes` is static plus dynamic."""

    registers: int
    shared_bytes: int
    spill_bytes: int


@dataclass(frozen=True)
class Kernel:
    """`summation` is None for a user's kernel, and for one from a bundle before version 4."""

    variant: Variant
    resources: Resources
    nvrtc_version: str
    source: str
    options: tuple[str, ...]
    cubin: bytes
    plan: Plan
    summation: Summation | None = field(default=None, compare=False)

    @cached_property
    def digest(self) -> str:
        identity = [self.variant.template_hash, self.nvrtc_version, self.source, self.options, self.plan.to_json()]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def dense_symbols(problem: Problem, sm_count: int) -> dict[str, int]:
    """A plan's symbols for operands with no padding, less their addresses."""
    names = ("m", "n", "k", "batch", "lda", "ldb", "ldc")
    strides = problem.m * problem.k, problem.n * problem.k, problem.m * problem.out_n
    return {
        **{name: getattr(problem, name) for name in names},
        **dict(zip(STRIDES, strides, strict=True)),
        **dict.fromkeys(ARGUMENTS, 0),
        **dict.fromkeys(("sm_count", "cluster_sms"), sm_count),
    }


def ideal_symbols(problem: Problem, sm_count: int) -> dict[str, int]:
    """A plan's symbols for operands that are dense and aligned, to ask whether a kernel could take them."""
    return dense_symbols(problem, sm_count) | dict.fromkeys(("a", "b", "c", "workspace"), 0)
