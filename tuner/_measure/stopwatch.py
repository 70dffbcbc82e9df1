"""Times CUDA graphs of calls with events."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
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
# Reading every operand set takes a hundredth of this, so a kernel with a longer lap hardly gains from a warm L2.
_LONGEST_LAP_US = 50_000
# A lone call's time includes its launch, and catches the clock anywhere in a swing of up to a quarter.
_LAUNCH_US = 100
_HOPELESS = 1.5
_SPACER_CALLS = 256
_LEAST_OWN_SHARE = 0.1


class Loop(NamedTuple):
    """`spacer_us` is what the kernel between two calls takes in a graph by itself, or 0 if there is none."""

    graph: Graph
    calls: int
    spacer_us: float = 0

    def call_us(self, replay_us: float) -> float:
        """Returns what one call adds to a graph of the spacers alone."""
        both_us = replay_us / self.calls
        return max(both_us - self.spacer_us, _LEAST_OWN_SHARE * both_us)


def is_hopeless(lone_call_us: float, best_us: float) -> bool:
    return lone_call_us > _HOPELESS * best_us + _LAUNCH_US


def screening_calls(call_us: float, set_bytes: int) -> int:
    return min(_MAX_SCREEN_CALLS, max(ceil_div(_SCREEN_BYTES, set_bytes), math.ceil(_SCREEN_US / call_us)))


def race_calls(call_us: float, sets: int) -> int:
    """Whole laps of the operand sets, so that none comes round early when the graph repeats, unless that is slow."""
    if call_us * sets > _LONGEST_LAP_US:
        return math.ceil(_LONGEST_LAP_US / call_us)
    return sets * max(1, min(_MAX_RACE_CALLS // sets, math.ceil(_RACE_US / (call_us * sets))))


class Stopwatch:
    def __init__(self, stream: Stream, telemetry: Telemetry, spacer: Callable[[], None]) -> None:
        self._stream, self._telemetry, self._spacer = stream, telemetry, spacer
        self._events = [Event() for _ in range(_SCREEN_REPLAYS + 1)]
        self._spacers: Loop | None = None
        self._spacer_us = math.inf

    def calibrate(self) -> None:
        """Times the spacer. The least so far counts, since an idle card starts at a low clock."""

        def enqueue() -> None:
            for _ in range(_SPACER_CALLS):
                self._spacer()

        self._spacer()  # the first launch loads the function
        self._spacers = self._spacers or Loop(self._stream.capture(enqueue), _SPACER_CALLS)
        self._spacer_us = min(self._spacer_us, self.briefly(self._spacers, 0))

    def capture(self, runner: Launcher, sets: Sequence[Operands], calls: int, interleaved: bool = False) -> Loop:
        def enqueue() -> None:
            for call in range(calls):
                runner.enqueue(sets[call % len(sets)])
                if interleaved:
                    self._spacer()

        return Loop(self._stream.capture(enqueue), calls, self._spacer_us if interleaved else 0)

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
        return loop.call_us(statistics.median(end.us_since(start) for start, end in itertools.pairwise(events)))

    def sustained(self, loop: Loop, call_us: float, settle_ms: float, measure_ms: float) -> Turn:
        replay_us = (call_us + loop.spacer_us) * loop.calls
        settling, measured = (math.ceil(1e3 * ms / replay_us) for ms in (settle_ms, measure_ms))
        start, end = self._events[:2]
        self._stream.replay(loop.graph, settling)
        self._stream.record(start)
        self._stream.replay(loop.graph, measured)
        self._stream.record(end)
        start.wait()
        clock_mhz, throttle_reasons = self._telemetry.sample()
        end.wait()
        return Turn(loop.call_us(end.us_since(start) / measured), clock_mhz, throttle_reasons)
