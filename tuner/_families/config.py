"""What a family supplies: a typed config, and pure functions of it and the problem."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple, TypeAlias

from tuner._families.cost import Work
from tuner._families.launch import vector
from tuner._hardware import Gpu
from tuner._kernel import Knob
from tuner._plan import Plan
from tuner._problem import Problem

Domains: TypeAlias = Mapping[str, Sequence[Knob]]

_PTX_TYPES = {"bf16": "bf16", "fp16": "f16"}


class Reason(StrEnum):
    """Why a candidate is pruned."""

    # Before compiling
    ARCHITECTURE = "architecture"
    PROBLEM_SHAPE = "problem_shape"
    ALIGNMENT = "alignment"
    DIVISIBILITY = "divisibility"
    THREADS = "threads"
    SHARED_MEMORY = "shared_memory"
    ESTIMATED_REGISTERS = "estimated_registers"
    WORKSPACE = "workspace"
    WAVE_EFFICIENCY = "wave_efficiency"
    DUPLICATE = "duplicate"
    FAILED_BEFORE = "failed_before"
    # From the compiler's report
    REGISTERS = "registers"
    SPILLS = "spills"
    SERIALISED_WGMMA = "serialised_wgmma"
    OCCUPANCY = "occupancy"


class Footprint(NamedTuple):
    """What a block will need. `registers` estimates the hungriest thread, erring low."""

    threads: int
    shared_bytes: int
    registers: int


@dataclass(frozen=True)
class Config(ABC):
    """A subclass is a family, and its fields are the knobs."""

    family: ClassVar[str]
    # The values that a search space may give each knob.
    domains: ClassVar[Domains]
    # The knobs that decide how work is shared out; the search expects the rest to matter less.
    # The rest have defaults, with which a tiling is first estimated.
    tiling: ClassVar[frozenset[str]]
    # Whether warps may hand registers to each other, so that some have more than an even share.
    trades_registers: ClassVar[bool] = False

    @property
    def knobs(self) -> tuple[tuple[str, Knob], ...]:
        return tuple(vars(self).items())

    @staticmethod
    def unsuited(problem: Problem, gpu: Gpu) -> Reason | None:
        """Why no config of this family will do, if that is so."""
        return None

    @abstractmethod
    def reject_tiling(self) -> Reason | None:
        """Why the template can take no config with these `tiling` knobs. The methods below assume that it can."""

    @abstractmethod
    def reject(self, problem: Problem, gpu: Gpu) -> Reason | None:
        """Why it cannot take this one."""

    @abstractmethod
    def footprint(self, problem: Problem) -> Footprint: ...

    @abstractmethod
    def work(self, problem: Problem, gpu: Gpu) -> Work:
        """The counts from which the time is estimated."""

    @abstractmethod
    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        """What the template needs beyond the knobs, types and layout."""

    @abstractmethod
    def plan(self, problem: Problem, gpu: Gpu) -> Plan: ...

    def behaviour(self, problem: Problem) -> Hashable:
        """Equal for configs that would do just the same on this problem."""
        return self

    def constants(self, problem: Problem) -> dict[str, Knob]:
        common: dict[str, Knob] = {
            "in_type": _PTX_TYPES[problem.dtype],
            "out_type": _PTX_TYPES[problem.out_dtype],
            "a_mn_major": int(problem.a_mn_major),
            "b_mn_major": int(problem.b_mn_major),
            "c_vector": vector(problem.n),
            "shared_bytes": self.footprint(problem).shared_bytes,
        }
        return dict(self.knobs) | common | self.derived_constants(problem)
