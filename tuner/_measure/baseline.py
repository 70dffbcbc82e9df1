"""A problem's baseline on the device: cuBLASLt, followed by one elementwise kernel if it cannot do everything."""

import contextlib
from dataclasses import replace

from tuner._core.hardware import Gpu
from tuner._core.kernel import dense_symbols
from tuner._core.problem import Problem
from tuner._core.results import Pick
from tuner._gpu import context, cublaslt
from tuner._gpu.driver import DriverError
from tuner._gpu.executor import BoundPlan, LoadedPlan
from tuner._measure.arena import Arena, Guarded
from tuner._measure.elementwise import compile_pass, library_parts
from tuner._measure.harness import POISON, Operands
from tuner._measure.runners import call_values
from tuner._measure.tolerance import tolerance

# Some of cuBLASLt's algorithms add split-K partial sums in the output type. They still count as the baseline.
_MAX_ERROR = 0.03


class Library:
    """`picks` is empty if cuBLASLt has no kernel for any useful part of the problem."""

    def __init__(
        self, problem: Problem, gpu: Gpu, device_index: int, stream: context.Stream, workspace_bytes: int
    ) -> None:
        self.problem, self.stream, self._gpu = problem, stream, gpu
        self._owned = contextlib.ExitStack()
        self.workspace = self._owned.enter_context(contextlib.closing(Guarded(stream, workspace_bytes)))
        self.picks: tuple[Pick, ...] = ()
        self.between = 0  # the library's output, where a pass reads it
        self.rest: BoundPlan | None = None
        for part in filter(cublaslt.can_describe, dict.fromkeys(library_parts(problem))):
            with contextlib.suppress(DriverError):
                self.matmul = self._owned.enter_context(contextlib.closing(cublaslt.Matmul(part, device_index)))
                offers = self.matmul.heuristic(workspace_bytes)
                self.picks = tuple(Pick(rank, *offer, part != problem) for rank, offer in enumerate(offers))
            if self.picks:
                if part != problem:
                    self.between, self.rest = self._allocate(part), self._load(problem, part)
                break

    def conversion(self) -> "PassRunner":
        """Makes a launch that only turns an output of the usual type into the problem's."""
        wide = replace(self.problem, n=self.problem.out_n, epilogue="none", scaling="none")
        part = replace(wide, out_dtype=self.problem.side_dtype)
        return PassRunner(self._load(wide, part), self._allocate(part), self.stream)

    def close(self) -> None:
        self._owned.close()

    def _allocate(self, part: Problem) -> int:
        address = context.allocate(part.operand_bytes[2])
        self._owned.callback(context.release, address)
        self.stream.fill(address, part.operand_bytes[2], 0x3C)  # an ordinary number in any type
        return address

    def _load(self, problem: Problem, part: Problem) -> BoundPlan:
        plan = self._owned.enter_context(contextlib.closing(LoadedPlan(*compile_pass(problem, part, self._gpu))))
        return plan.bind(dense_symbols(problem, self._gpu.sm_count) | {"a": 0, "c": 0})


class PassRunner:
    def __init__(self, plan: BoundPlan, source: int, stream: context.Stream) -> None:
        self._plan, self._source, self._stream = plan, source, stream

    def enqueue(self, operands: Operands) -> None:
        self._plan.enqueue(call_values(operands, a=self._source), self._stream.handle)


class PickRunner:
    def __init__(self, pick: Pick, library: Library) -> None:
        self._library, self._workspace, self._stream = library, library.workspace, library.stream
        self._bound = library.matmul.bind(pick.algorithm, self._workspace.size_bytes)
        self._rest = library.rest and PassRunner(library.rest, library.between, library.stream)

    def poison_workspace(self) -> None:
        self._stream.fill(self._workspace.address, self._workspace.size_bytes, POISON)

    def enqueue(self, operands: Operands) -> None:
        output = self._library.between or operands["c"]
        self._bound.enqueue(call_values(operands, c=output, workspace=self._workspace.address), self._stream.handle)
        if self._rest:
            self._rest.enqueue(operands)

    def verify(self, arena: Arena) -> float:
        return arena.verify(_MAX_ERROR + tolerance(self._library.problem).relative / 2)

    def close(self) -> None:
        """The descriptors and the workspace belong to the library."""
