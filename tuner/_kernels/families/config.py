"""What a family supplies: a typed config, and pure functions of it and the problem."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, NamedTuple, TypeAlias

from tuner._core.formats import SCALE_BLOCK, SPARSE
from tuner._core.hardware import MAX_REGISTERS, TENSOR_CORE_CAPABILITY, Gpu, register_allowance
from tuner._core.kernel import Knob
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._core.summation import Order, Summation, instruction_name
from tuner._kernels.families.constants import problem_constants
from tuner._kernels.families.cost import Work
from tuner._kernels.families.starting import STARTING_KNOBS, started

Domains: TypeAlias = Mapping[str, Sequence[Knob]]


class Reason(StrEnum):
    """Why a candidate is pruned."""

    # Before compiling
    ARCHITECTURE = "architecture"
    DTYPE = "dtype"
    PROBLEM_SHAPE = "problem_shape"
    ALIGNMENT = "alignment"
    DIVISIBILITY = "divisibility"
    THREADS = "threads"
    SHARED_MEMORY = "shared_memory"
    ESTIMATED_REGISTERS = "estimated_registers"
    WORKSPACE = "workspace"
    WAVE_EFFICIENCY = "wave_efficiency"
    ORDER = "order"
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

    # These two are in no search space. They are chosen for a kernel that has already won.
    dependent: Knob = field(default="early", kw_only=True)
    resident: Knob = field(default=0, kw_only=True)

    @property
    def knobs(self) -> tuple[tuple[str, Knob], ...]:
        """Returns the family's own, and then any way of starting that is not the default."""
        knobs = tuple(vars(self).items())
        starting, own = knobs[: len(STARTING_KNOBS)], knobs[len(STARTING_KNOBS) :]
        return own + tuple((name, value) for name, value in starting if value != STARTING_KNOBS[name][0])

    @classmethod
    def usual_bk(cls, problem: Problem) -> int:
        """Returns the `bk` that spans as many bytes of this type as the default does of a 16-bit one."""
        default: int = vars(cls)["bk"]
        return 2 * default // problem.element_bytes

    # Pruning asks the next four in order. Each returns a reason or None, and drops more configs at once than the next.

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        """Says why no config of this family can run the problem on this GPU."""
        return None

    @abstractmethod
    def reject_tiling(self) -> Reason | None:
        """Says why these `tiling` knobs are invalid for any problem. Every later method assumes that they are valid."""

    def reject_tiling_for(self, problem: Problem) -> Reason | None:
        """Says why these `tiling` knobs cannot suit the problem's types, whatever the other knobs are.

        It is only a short cut, so `reject_knobs_for` must reject these configs too.
        """
        return None

    @abstractmethod
    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        """Says why this whole config cannot run the problem. The caller has checked its `footprint`."""

    @abstractmethod
    def footprint(self, problem: Problem) -> Footprint: ...

    @abstractmethod
    def work(self, problem: Problem, gpu: Gpu) -> Work:
        """The counts from which the time is estimated."""

    @abstractmethod
    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        """What the template needs beyond the knobs, types and layout."""

    @abstractmethod
    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        """The plan with the default way of starting."""

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        return started(self.bare_plan(problem, gpu), str(self.dependent), int(self.resident), gpu)

    @abstractmethod
    def summation(self, problem: Problem) -> Summation: ...

    def order(self, problem: Problem) -> Order | None:
        """Returns None unless it takes any M, and every config with this order gives a row the same bits."""
        return self.summation(problem).order(problem.k)

    def is_cramped(self, problem: Problem, gpu: Gpu) -> bool:
        """Whether it will probably spill, though its footprint fits. A search leaves such configs until late."""
        return False

    def mapping(self, problem: Problem) -> str:
        """Names its way onto the tensor cores, from the `tiling` knobs. A search opens with one config of each."""
        return self.family

    def behaviour(self, problem: Problem) -> Hashable:
        """Equal for configs that would do just the same on this problem."""
        return self

    def constants(self, problem: Problem) -> dict[str, Knob]:
        common = {"shared_bytes": self.footprint(problem).shared_bytes, "triggers_late": int(self.dependent == "late")}
        return dict(self.knobs) | problem_constants(problem) | common | self.derived_constants(problem)


def fills(footprint: Footprint, share: float, max_registers: int = MAX_REGISTERS) -> bool:
    """Whether the estimate takes more than this share of the registers that a thread can have.

    Each family's share is where most of a sample of its configs, compiled for sm_89 and sm_100, began to spill.
    """
    return footprint.registers > share * min(max_registers, register_allowance(footprint.threads))


def without_tensor_cores(problem: Problem, gpu: Gpu) -> Reason | None:
    """Why a family that uses them cannot take the problem."""
    if gpu.capability < TENSOR_CORE_CAPABILITY:
        return Reason.ARCHITECTURE
    return Reason.DTYPE if problem.dtype == "fp32" else None


def tensor_core_sum(opcode: str, problem: Problem, run: int) -> Summation:
    """Describes how a kernel with no split of K adds.

    If the problem promotes, the tensor cores start afresh each `run`, and each 128 of one.
    """
    accumulation = "exact" if problem.acc_dtype == "int32" else "chained"
    if problem.promotes:
        run = problem.group_size or run
        uneven = run > SCALE_BLOCK and run % SCALE_BLOCK
        accumulation = f"promoted every {min(run, SCALE_BLOCK)}" + f" within {run}" * bool(uneven)
    return Summation(instruction_name(opcode + ".sp" * (problem.weights == SPARSE), problem.dtype), accumulation)


def scales_fit(problem: Problem, bk: int, columns: int | None) -> bool:
    """Block scales need slices of whole blocks. Any `columns` of B that share a scale must lie within one block."""
    return problem.scaling != "block" or (bk % SCALE_BLOCK == 0 and SCALE_BLOCK % (columns or 1) == 0)
