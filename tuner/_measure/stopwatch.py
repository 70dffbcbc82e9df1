"""Times CUDA graphs of back-to-back calls with events."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tuner._core.hardware import ceil_div
from tuner._gpu.context import Event, Graph, Stream
from tuner._gpu.nvml import Telemetry
from tuner._measure.bench import Turn
from tuner._measure.harness import Operands
from tuner._measure.runners import Launcher

# A screening graph cycles through several times any L2, and outlasts the gap between two graphs many times over.
_SCREEN_BYTES = 256 << 20
_SCREEN_US = 300
_MAX_SCREEN_CALLS = 64
_SCREEN_REPLAYS = 3
_SLOW_US = 10_000
_RACE_US = 2000
_MAX_RACE_CALLS = 512
# A lone call's time includes its launch, and catches the clock anywhere in a swing of up to a quarter.
_LAUNCH_US = 100
_HOPELESS = 1.5


class Loop(NamedTuple):
    graph: Graph
    calls: int


def is_hopeless(lone_call_us: float, best_us: float) -> bool:
    return lone_call_us > _HOPELESS * best_us + _LAUNCH_US


def screening_calls(call_us: float, set_bytes: int) -> int:
    return min(_MAX_SCREEN_CALLS, max(ceil_div(_SCREEN_BYTES, set_bytes), math.ceil(_SCREEN_US / call_us)))


def race_calls(call_us: float, sets: int) -> int:
    """Whole laps of the operand sets, so that none comes round early when the graph repeats."""
    return sets * max(1, min(_MAX_RACE_CALLS // sets, math.ceil(_RACE_US / (call_us * sets))))


class Stopwatch:
    def __init__(self, stream: Stream, telemetry: Telemetry) -> None:
        self._stream, self._telemetry = stream, telemetry
        self._events = [Event() for _ in range(_SCREEN_REPLAYS + 1)]

    def capture(self, runner: Launcher, sets: Sequence[Operands], calls: int) -> Loop:
        def enqueue() -> None:
            for call in range(calls):
                runner.enqueue(sets[call % len(sets)])

        return Loop(self._stream.capture(enqueue), calls)

    def once(self, runner: Launcher, operands: Operands) -> float:
        """One plain call. The time includes the launch, so it is only a rough one."""
        start, end = self._events[:2]
        self._stream.record(start)
        runner.enqueue(operands)
        self._stream.record(end)
        end.wait()
        return max(1.0, end.us_since(start))

    def briefly(self, loop: Loop, call_us: float) -> float:
        slow = call_us > _SLOW_US
        events = self._events[:2] if slow else self._events
        self._stream.replay(loop.graph, 0 if slow else 1)
        self._stream.record(events[0])
        for event in events[1:]:
            self._stream.replay(loop.graph)
            self._stream.record(event)
        events[-1].wait()
        return statistics.median(end.us_since(start) for start, end in itertools.pairwise(events)) / loop.calls

    def sustained(self, loop: Loop, call_us: float, settle_ms: float, measure_ms: float) -> Turn:
        settling, measured = (math.ceil(1e3 * ms / (call_us * loop.calls)) for ms in (settle_ms, measure_ms))
        start, end = self._events[:2]
        self._stream.replay(loop.graph, settling)
        self._stream.record(start)
        self._stream.replay(loop.graph, measured)
        self._stream.record(end)
        start.wait()
        clock_mhz, throttle_reasons = self._telemetry.sample()
        end.wait()
        return Turn(end.us_since(start) / (measured * loop.calls), clock_mhz, throttle_reasons)
