"""What a kernel's TOML file says, with the text of its source files, so that it works where those are not."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.kernel import Knob
from tuner._core.problem import Problem, make_problem
from tuner._kernels.own.expressions import Formula, Values, Word

# The launch that pruning, `explain` and the profiler look at.
MAIN_ENTRY = "gemm"
# What an expression knows of the problem when the kernel is compiled.
TRAITS = "dtype", "out_dtype", "layout", "element_bytes", "out_bytes"
# As an argument, it stands for the EXTRA_PARAMETERS of common/extras.cuh.
EXTRAS = "extras"


class TensorMapFormulas(NamedTuple):
    """With no `dtype` it has the operands'."""

    dtype: str | None
    address: Formula
    shape: Sequence[Formula]
    stride_bytes: Sequence[Formula]
    box: Sequence[Formula]
    swizzle_bytes: Formula


class Argument(NamedTuple):
    """It may be the bare name of a tensor map. `is_wide` is set if it was written inside `i64(...)`."""

    formula: Formula
    is_wide: bool


class Launch(NamedTuple):
    entry: str
    grid: Sequence[Formula]
    block: Sequence[Formula]
    cluster: Sequence[Formula]
    shared_bytes: Formula
    arguments: Sequence[Argument]
    dependent_launch: bool


@dataclass(frozen=True, eq=False)
class Definition:
    """`takes` has the values allowed for fields of a problem, where no output type means the operands' usual one.

    `files` has each source by its path from the folder.
    """

    path: Path
    name: str
    template: str
    files: Mapping[str, str]
    takes: Mapping[str, Sequence[object]]
    architectures: Sequence[str]
    is_batched: bool
    knobs: Mapping[str, Sequence[Knob]]
    constants: Mapping[str, Formula]
    constraints: Mapping[str, Formula]
    preconditions: Sequence[Formula]
    workspace_bytes: Formula
    tensor_maps: Mapping[str, TensorMapFormulas]
    launches: Sequence[Launch]
    digest: str

    @property
    def scope(self) -> dict[str, str]:
        """What sets its searches apart in a database. Any change to its files starts a new one."""
        return {"kernel": self.name, "files": self.digest}

    @property
    def main(self) -> Launch:
        return next(launch for launch in self.launches if launch.entry == MAIN_ENTRY)

    @cached_property
    def launch_names(self) -> frozenset[str]:
        """The names that the launches, their tensor maps and the workspace use."""
        formulas = [self.workspace_bytes]
        for launch in self.launches:
            formulas += [*launch.grid, *launch.block, *launch.cluster, launch.shared_bytes]
            formulas += [argument.formula for argument in launch.arguments]
        for tensor_map in self.tensor_maps.values():
            formulas += [tensor_map.address, *tensor_map.shape, *tensor_map.stride_bytes, *tensor_map.box]
            formulas.append(tensor_map.swizzle_bytes)
        return frozenset().union(*(formula.names for formula in formulas))

    def why_unsuited(self, problem: Problem, gpu: Gpu | None = None) -> str | None:
        if problem.has_stand_in:
            return (
                f"{self.path} cannot take {problem}: a kernel of your own has dense weights and no experts or prologue."
            )
        usual = [make_problem((1, 1, 1), problem.dtype).out_dtype]
        for field, listed in self.takes.items():
            allowed = listed or usual
            if (value := getattr(problem, field)) not in allowed:
                return (
                    f"{self.path} takes the {field} {' or '.join(map(str, allowed))}, and this is {value}. "
                    f"Pass --{field.replace('_', '-')}, or add it to {field}s there."
                )
        if problem.batch > 1 and not self.is_batched:
            return f"{self.path} takes no batch. If the kernel does, add batched = true."
        if gpu and gpu.arch not in self.architectures:
            return f"{self.path} is for {', '.join(self.architectures)}, not {gpu.arch}. Add that to its architectures."
        return None

    def with_their_parts(self, names: Iterable[str]) -> set[str]:
        """Returns the names, with all that the constants among them are worked out from."""
        found = set(names)
        for name, formula in reversed(list(self.constants.items())):
            found |= formula.names if name in found else set()
        return found

    def values(self, knobs: Mapping[str, Knob], problem: Problem) -> Values:
        """Returns all that is known when a config is compiled: its knobs, the problem's traits and the constants."""
        given = {name: getattr(problem, name) for name in TRAITS} | dict(knobs)
        values = {name: Word(value) if isinstance(value, str) else value for name, value in given.items()}
        for name, formula in self.constants.items():
            values[name] = formula.value(values)
        return values
