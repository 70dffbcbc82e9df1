"""The bench that tuning uses: a rig in a worker, replaced whenever an entrant may have harmed it."""

import math
from collections.abc import Callable
from typing import Any

from tuner._core.errors import TunerError
from tuner._core.problem import Problem
from tuner._core.results import Pick, Protocol, Status
from tuner._measure.bench import Entrant, Fault, Screening, Setup, Turn
from tuner._measure.worker import Worker, WorkerDied, WorkerTimedOut

_PREPARE_LIMIT_S = 900
# A finalist has already run within its limit, and cuBLASLt may have to load code, so these only guard against a hang.
_LENIENCE = 15
_HARMLESS = (Status.WRONG_RESULT, Status.NO_OUTPUT)


def gpu_worker(device_index: int) -> Worker:
    return Worker("tuner._measure.rig:Rig", device_index)


class RemoteBench:
    def __init__(self, spawn: Callable[[], Worker]) -> None:
        self._spawn = spawn
        self._worker: Worker | None = None
        self._setup: Setup | None = None

    def start(self) -> None:
        self._worker = self._worker or self._spawn()

    def prepare(self, problem: Problem, protocol: Protocol, time_limit_s: float) -> Setup:
        self._request, self._time_limit_s, self._setup = (problem, protocol), time_limit_s, None
        return self._prepared()[1]

    def screen(self, entrant: Entrant, best_us: float = math.inf) -> Screening:
        limit_s = self._time_limit_s * (_LENIENCE if isinstance(entrant, Pick) else 1)
        screening: Screening = self._call("screen", entrant, best_us, timeout_s=limit_s)
        return screening

    def check(self, entrant: Entrant) -> float:
        error: float = self._call("check", entrant, timeout_s=_LENIENCE * self._time_limit_s)
        return error

    def turn(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> Turn:
        turn: Turn = self._timed("turn", entrant, settle_ms, measure_ms)
        return turn

    def back_to_back_us(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> float:
        time_us: float = self._timed("back_to_back_us", entrant, settle_ms, measure_ms)
        return time_us

    def conversion_us(self, settle_ms: float, measure_ms: float) -> float:
        time_us: float = self._call("conversion_us", settle_ms, measure_ms, timeout_s=_PREPARE_LIMIT_S)
        return time_us

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._setup = None

    def _timed(self, method: str, entrant: Entrant, settle_ms: float, measure_ms: float) -> Any:
        limit_s = _LENIENCE * (self._time_limit_s + (settle_ms + measure_ms) / 1e3)
        return self._call(method, entrant, settle_ms, measure_ms, timeout_s=limit_s)

    def _prepared(self) -> tuple[Worker, Setup]:
        worker = self._worker = self._worker or self._spawn()
        if self._setup is not None:
            return worker, self._setup
        try:
            setup: Setup = worker.call("prepare", *self._request, timeout_s=_PREPARE_LIMIT_S)
        except WorkerDied as death:
            self.close()
            raise TunerError(f"Setting up the GPU failed: {death}. Check it with: tune doctor") from None
        except TunerError:
            self.close()
            raise
        self._setup = setup
        return worker, setup

    def _call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        worker, _ = self._prepared()
        try:
            return worker.call(method, *arguments, timeout_s=timeout_s)
        except WorkerDied as death:
            self.close()
            raise Fault(Status.TIMEOUT if isinstance(death, WorkerTimedOut) else Status.CRASHED, str(death)) from None
        except Fault as fault:
            if fault.status not in _HARMLESS:
                self.close()
            raise
        except TunerError:
            self.close()
            raise
