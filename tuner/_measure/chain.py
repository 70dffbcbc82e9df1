"""Times several products' kernels in the order in which a program runs them."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel, dense_symbols
from tuner._core.problem import Problem
from tuner._core.results import Protocol
from tuner._gpu.context import Stream
from tuner._measure.arena import Arena
from tuner._measure.bench import ChainTime, Links
from tuner._measure.harness import Harness, Operands
from tuner._measure.runners import KernelRunner
from tuner._measure.stopwatch import Stopwatch, screening_calls

# The other products pass through L2 too, so each needs fewer operand sets than it would alone.
_ROTATION_BYTES = 256 << 20
_SETTLE_MS, _MEASURE_MS = 2, 4


class _Lap:
    """Each call takes its product's next operand set."""

    def __init__(self, links: Links, parts: dict[Problem, tuple[KernelRunner, Arena]], harness: Harness) -> None:
        self._links, self._harness = links, harness
        self._calls = {problem: (runner, itertools.cycle(arena.sets)) for problem, (runner, arena) in parts.items()}

    def enqueue(self, _: Operands) -> None:
        for link in self._links:
            if link is None:
                self._harness.spacer()
            else:
                runner, sets = self._calls[link[0]]
                runner.enqueue(next(sets))


class ChainRig:
    def __init__(
        self,
        problems: Sequence[Problem],
        protocol: Protocol,
        gpu: Gpu,
        harness: Harness,
        stream: Stream,
        stopwatch: Stopwatch,
    ) -> None:
        self._gpu, self._harness, self._stream, self._stopwatch = gpu, harness, stream, stopwatch
        protocol = replace(protocol, rotation_bytes=min(protocol.rotation_bytes, _ROTATION_BYTES))
        self._runners: dict[tuple[Problem, str], KernelRunner] = {}
        with contextlib.ExitStack() as stack:
            self._arenas = {
                problem: stack.enter_context(contextlib.closing(Arena(problem, protocol, harness, stream)))
                for problem in problems
            }
            self._owned = stack.pop_all()

    def close(self) -> None:
        self._owned.close()

    def time(self, links: Links) -> ChainTime:
        """Every kernel's output is verified after each of the two ways."""
        parts = {link[0]: (self._runner(*link), self._arenas[link[0]]) for link in links if link}
        spaced = [x for link in links if link for x in (link, None)]
        return ChainTime(self._lap_us(links, parts), self._lap_us(spaced, parts))

    def _lap_us(self, links: Links, parts: dict[Problem, tuple[KernelRunner, Arena]]) -> float:
        lap_bytes = sum(self._arenas[link[0]].set_bytes for link in links if link)
        rough_us = self._stopwatch.once(_Lap(links, parts, self._harness), {})
        loop = self._stopwatch.capture(_Lap(links, parts, self._harness), [{}], screening_calls(rough_us, lap_bytes))
        with contextlib.closing(loop.graph):
            for _, arena in parts.values():
                arena.poison_output()
            lap_us = self._stopwatch.briefly(loop, rough_us)
            lap_us = self._stopwatch.sustained(loop, lap_us, _SETTLE_MS, _MEASURE_MS).time_us
        for runner, arena in parts.values():
            runner.verify(arena)
        return lap_us

    def _runner(self, problem: Problem, kernel: Kernel) -> KernelRunner:
        if (key := (problem, kernel.digest)) not in self._runners:
            operands = self._arenas[problem].sets[0]
            symbols = dense_symbols(problem, self._gpu.sm_count) | dict(operands)
            runner = KernelRunner(kernel, symbols, self._harness, self._stream)
            self._runners[key] = self._owned.enter_context(contextlib.closing(runner))
            self._stopwatch.once(runner, operands)  # the first launch loads the function
        return self._runners[key]
