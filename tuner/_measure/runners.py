"""One face for our kernels and cuBLASLt's, so that both meet the same checks and the same stopwatch."""

import typing

from tuner._core.arguments import CALL_VALUES
from tuner._core.kernel import Kernel
from tuner._core.plan import Symbols, evaluate
from tuner._core.results import Status
from tuner._gpu.context import Stream
from tuner._gpu.executor import LoadedPlan
from tuner._measure.arena import Arena, Guarded
from tuner._measure.bench import Fault
from tuner._measure.harness import POISON, Harness, Operands


def call_values(operands: Operands, **changes: int) -> dict[str, int]:
    return {name: changes.get(name) or operands.get(name, 0) for name in CALL_VALUES}


class Launcher(typing.Protocol):
    def enqueue(self, operands: Operands) -> None: ...


class Runner(Launcher, typing.Protocol):
    def poison_workspace(self) -> None: ...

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

    @property
    def workspace_end(self) -> int:
        return self._workspace_address + (self._workspace.size_bytes if self._workspace else 0)

    def poison_workspace(self) -> None:
        if self._workspace:
            self._stream.fill(self._workspace.address, self._workspace.size_bytes, POISON)

    def enqueue(self, operands: Operands) -> None:
        self._bound.enqueue(call_values(operands, workspace=self._workspace_address), self._stream.handle)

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
