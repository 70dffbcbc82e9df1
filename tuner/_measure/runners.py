"""One face for our kernels and cuBLASLt's, so that both meet the same checks and the same stopwatch."""

import typing

from tuner._gpu.context import Stream
from tuner._gpu.cublaslt import Matmul
from tuner._gpu.executor import LoadedPlan
from tuner._kernel import Kernel
from tuner._measure.arena import Arena, Guarded, Operands
from tuner._measure.bench import Fault
from tuner._measure.harness import POISON, Harness
from tuner._plan import Symbols, evaluate
from tuner._results import Pick, Status

# Some of cuBLASLt's algorithms add split-K partial sums in the output type. They still count as the baseline.
_MAX_BASELINE_ERROR = 0.03


class Runner(typing.Protocol):
    def poison_workspace(self) -> None: ...

    def enqueue(self, operands: Operands) -> None: ...

    def verify(self, arena: Arena) -> float: ...

    def close(self) -> None: ...


class KernelRunner:
    def __init__(self, kernel: Kernel, symbols: Symbols, harness: Harness, stream: Stream) -> None:
        self._harness, self._stream = harness, stream
        self._plan = LoadedPlan(kernel.cubin, kernel.plan)
        size_bytes = evaluate(kernel.plan.workspace_bytes, symbols)
        self._workspace = Guarded(stream, size_bytes) if size_bytes else None
        self._workspace_address = self._workspace.address if self._workspace else 0
        self._bound = self._plan.bind({**symbols, "workspace": self._workspace_address})
        self._checksum = self._margins_checksum()

    def poison_workspace(self) -> None:
        if self._workspace:
            self._stream.fill(self._workspace.address, self._workspace.size_bytes, POISON)

    def enqueue(self, operands: Operands) -> None:
        self._bound.enqueue((*operands, self._workspace_address), self._stream.handle)

    def verify(self, arena: Arena) -> float:
        if self._margins_checksum() != self._checksum:
            raise Fault(Status.OUT_OF_BOUNDS, "it wrote beside its workspace")
        return arena.verify()

    def close(self) -> None:
        self._plan.close()
        if self._workspace:
            self._workspace.close()

    def _margins_checksum(self) -> bytes:
        return self._harness.checksum(self._workspace.margins) if self._workspace else b""


class PickRunner:
    def __init__(self, pick: Pick, matmul: Matmul, workspace: Guarded, stream: Stream) -> None:
        self._bound, self._workspace, self._stream = (
            matmul.bind(pick.algorithm, workspace.size_bytes),
            workspace,
            stream,
        )

    def poison_workspace(self) -> None:
        self._stream.fill(self._workspace.address, self._workspace.size_bytes, POISON)

    def enqueue(self, operands: Operands) -> None:
        self._bound.enqueue((*operands, self._workspace.address), self._stream.handle)

    def verify(self, arena: Arena) -> float:
        return arena.verify(_MAX_BASELINE_ERROR)

    def close(self) -> None:
        """The descriptors and the workspace belong to the rig."""
