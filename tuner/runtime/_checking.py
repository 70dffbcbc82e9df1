"""Runs one call in N on a kernel with checksums, and raises if a row is off."""

import ctypes
import itertools

from tuner._core.checksums import REPORT_BYTES, Alarms, cleared_bytes
from tuner._core.plan import Symbols
from tuner._core.problem import Problem
from tuner._gpu.driver import checked, cu
from tuner._gpu.executor import BoundPlan


class SampledPlan:
    """Stands for the plain plan. Every call must bring `workspace_bytes`, which is what the checked one needs."""

    def __init__(self, problem: Problem, plain: BoundPlan, twin: BoundPlan, workspace_bytes: int, every: int) -> None:
        self._problem, self._plain, self._twin = problem, plain, twin
        self._workspace_bytes, self._cleared_bytes = workspace_bytes, cleared_bytes(problem)
        self._turns = itertools.cycle(range(every))

    def enqueue(self, values: Symbols, stream: int) -> None:
        """A checked call waits for the GPU, which one in a graph's capture cannot."""
        if next(self._turns) or int(checked(cu.cuStreamIsCapturing(stream))):
            self._plain.enqueue(values, stream)
            return
        end, report = values["workspace"] + self._workspace_bytes, ctypes.create_string_buffer(REPORT_BYTES)
        checked(cu.cuMemsetD8Async(end - self._cleared_bytes, 0, self._cleared_bytes, stream))
        self._twin.enqueue(values, stream)
        checked(cu.cuMemcpyDtoHAsync(ctypes.addressof(report), end - REPORT_BYTES, REPORT_BYTES, stream))
        checked(cu.cuStreamSynchronize(stream))
        if (alarms := Alarms.of(report.raw)).total:
            raise FloatingPointError(f"In {self._problem}, {alarms}. Check the card with: tune verify --soak 10m")
