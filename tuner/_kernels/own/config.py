"""One point in the space of a user's kernel."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tuner._core.hardware import HOPPER, MAX_THREADS, Gpu, Target, capability_of
from tuner._core.kernel import Knob, Variant, ideal_symbols
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._kernels.families.config import Footprint, Reason
from tuner._kernels.families.hopper import MAX_CLUSTER
from tuner._kernels.own import signature
from tuner._kernels.own.definition import TRAITS, Definition
from tuner._kernels.own.expressions import Values, Word
from tuner._kernels.own.launching import plan_of, sides
from tuner._kernels.own.source import Line, Source
from tuner._kernels.space import Grid

_MAX_BLOCK_DEPTH = 64
_NO_HEADER = " (NVRTC has the toolkit's headers but not the host's, so write <cuda/std/cstdint> for <stdint.h>)"


@dataclass(frozen=True)
class OwnConfig:
    definition: Definition
    knobs: tuple[tuple[str, Knob], ...]

    @staticmethod
    def every(definition: Definition) -> Iterator["OwnConfig"]:
        points = Grid(definition.name, definition.knobs).points()
        return (OwnConfig(definition, tuple(point.items())) for point in points)

    @staticmethod
    def of(definition: Definition, variant: Variant) -> "OwnConfig | None":
        is_same = variant.family == definition.name and list(variant.config) == list(definition.knobs)
        is_listed = is_same and all(value in definition.knobs[name] for name, value in variant.knobs)
        return OwnConfig(definition, variant.knobs) if is_listed else None

    @property
    def family(self) -> str:
        return self.definition.name

    @property
    def tiling(self) -> frozenset[str]:
        """The knobs that the main launch's grid depends on."""
        names = self.definition.with_their_parts(name for side in self.definition.main.grid for name in side.names)
        return frozenset(names.intersection(self.definition.knobs))

    def mapping(self, problem: Problem) -> str:
        return self.family

    def summation(self, problem: Problem) -> None:
        """Only the kernel's writer knows it."""

    def why_pruned(self, problem: Problem, target: Target) -> str | None:
        """Returns the name of the first constraint or limit that it breaks."""
        definition, values = self.definition, self._values(problem)
        sized = {**ideal_symbols(problem, target.gpu.sm_count), **values}
        if broken := next((name for name, rule in definition.constraints.items() if not rule.number(sized)), None):
            return broken
        if unmet := next((rule for rule in definition.preconditions if not rule.number(sized)), None):
            return f"precondition {unmet.text}"
        names = definition.launch_names.union(*(rule.names for rule in definition.preconditions))
        return _broken_limit(definition, tuple(pair for pair in values.items() if pair[0] in names), problem, target)

    def footprint(self, problem: Problem) -> Footprint:
        main, values = self.definition.main, self._values(problem)
        return Footprint(math.prod(sides(main.block, values)), main.shared_bytes.number(values), 0)

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        return plan_of(self.definition, self._values(problem), problem, gpu)

    def source(self, problem: Problem) -> str:
        return "\n".join([*(line.text for line in self._lines(problem)), *self._checks(problem), ""])

    def compile_error(self, message: str, problem: Problem) -> str:
        """Puts the user's own file and line in the place of those of the source that was compiled."""
        definition, lines = self.definition, self._lines(problem)
        folder = definition.path.parent
        if not (found := re.fullmatch(r"kernel\.cu\((\d+)\): (.*)", message)):
            return f"{folder / definition.template}: {message}"
        number, cause = int(found[1]), found[2]
        cause += _NO_HEADER * ("cannot open source file" in cause)
        if number > len(lines):
            said = re.search(r'static assertion failed with "(.*?)"', cause)
            return f"{definition.path}: {said[1] if said else cause.partition(' | ')[0]}"
        if (line := lines[number - 1]).file:
            return f"{folder / line.file}:{line.number}: {cause}"
        return f"{folder / definition.template}, in a macro or a header of common/: {cause}"

    def _values(self, problem: Problem) -> Values:
        return self.definition.values(dict(self.knobs), problem)

    def _lines(self, problem: Problem) -> list[Line]:
        values = self._values(problem)
        named = {name: x.text if isinstance(x, Word) else x for name, x in values.items() if name not in TRAITS}
        return Source(self.definition, named, problem).lines

    def _checks(self, problem: Problem) -> Iterator[str]:
        """The checks have names of their own, which a knob's macro could replace.

        A database keeps one kernel for each source, so the comment keeps two copies under different names apart.
        """
        yield f"// The end of {self.family}."
        yield from (f"#undef {name}" for name in (*self.definition.knobs, *self.definition.constants))
        yield from signature.checks(self.definition, self._values(problem), problem)


@functools.lru_cache(maxsize=4096)
def _broken_limit(
    definition: Definition, values: tuple[tuple[str, int | Word], ...], problem: Problem, target: Target
) -> str | None:
    """Making a plan is most of the cost of pruning, and many configs have the same."""
    plan = plan_of(definition, dict(values), problem, target.gpu)
    for step in plan.steps:
        if min(step.block) < 1 or math.prod(step.block) > MAX_THREADS or step.block[2] > _MAX_BLOCK_DEPTH:
            return Reason.THREADS.value
        if not 0 <= step.shared_bytes <= target.shared_bytes:
            return Reason.SHARED_MEMORY.value
        most_blocks = MAX_CLUSTER if target.gpu.capability >= capability_of(HOPPER) else 1
        if min(step.cluster) < 1 or math.prod(step.cluster) > most_blocks:
            return "cluster_size"
    return "launch_size" if plan.unmet(ideal_symbols(problem, target.gpu.sm_count)) else None
