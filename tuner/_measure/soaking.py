"""Runs a checked kernel under sustained load, on changing data. It lives in a worker."""

import contextlib
import itertools
import math
import time
from typing import NamedTuple

from tuner._core.checksums import REPORT_BYTES, Alarms, cleared_bytes
from tuner._core.kernel import Kernel, dense_symbols
from tuner._core.problem import Problem
from tuner._core.results import Protocol
from tuner._gpu import context, device
from tuner._measure.arena import Arena
from tuner._measure.harness import Harness, compile_harness
from tuner._measure.rig import blaming_the_entrant
from tuner._measure.runners import KernelRunner
from tuner._measure.stopwatch import race_calls

# Every operand gets new values this often.
_BURST_S = 0.1


class Soaked(NamedTuple):
    calls: int
    alarms: Alarms


class SoakRig:
    def __init__(self, device_index: int) -> None:
        self._gpu = device.describe(device_index)
        context.open_context(device_index)
        self._stream = context.Stream()
        self._harness = Harness(compile_harness(self._gpu), self._gpu, self._stream)
        self._editions = itertools.count(1)

    def soak(self, problem: Problem, kernel: Kernel, call_us: float, seconds: float) -> Soaked:
        """`call_us` is about how long a call takes."""
        stream = self._stream
        with blaming_the_entrant(), contextlib.ExitStack() as stack:
            arena = stack.enter_context(contextlib.closing(Arena(problem, Protocol(), self._harness, stream)))
            symbols = dense_symbols(problem, self._gpu.sm_count) | dict(arena.sets[0])
            runner = stack.enter_context(contextlib.closing(KernelRunner(kernel, symbols, self._harness, stream)))
            lap = list(itertools.islice(itertools.cycle(arena.sets), race_calls(call_us, len(arena.sets))))

            def enqueue() -> None:
                for operands in lap:
                    runner.enqueue(operands)

            stream.fill(runner.workspace_end - cleared_bytes(problem), cleared_bytes(problem), 0)
            runner.enqueue(lap[0])  # the first launch loads the functions
            graph = stack.enter_context(contextlib.closing(stream.capture(enqueue)))
            replays = math.ceil(1e6 * min(seconds, _BURST_S) / (call_us * len(lap)))
            calls, deadline = 1, time.monotonic() + seconds
            while calls == 1 or time.monotonic() < deadline:
                arena.fill(next(self._editions))
                stream.replay(graph, replays)
                stream.wait()
                calls += replays * len(lap)
            return Soaked(calls, Alarms.of(stream.read(runner.workspace_end - REPORT_BYTES, REPORT_BYTES)))
