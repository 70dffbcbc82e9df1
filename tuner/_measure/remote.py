"""The bench that tuning uses: a rig in a worker, replaced whenever an entrant may have harmed it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tuner._core.errors import TunerError
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Pick, Protocol, Status
from tuner._measure.bench import ChainTime, Entrant, Fault, Links, Screening, Setup, Turn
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
        self._is_prepared = False

    def start(self) -> None:
        self._worker = self._worker or self._spawn()

    def prepare(self, problem: Problem, protocol: Protocol, time_limit_s: float) -> Setup:
        setup: Setup = self._prepare(("prepare", problem, protocol), time_limit_s)
        return setup

    def prepare_chain(self, problems: Sequence[Problem], protocol: Protocol, time_limit_s: float) -> None:
        self._prepare(("prepare_chain", problems, protocol), time_limit_s)

    def time_chain(self, links: Links) -> ChainTime:
        time: ChainTime = self._call("time_chain", links, timeout_s=_LENIENCE * self._time_limit_s)
        return time

    def screen(self, entrant: Entrant, best_us: float = math.inf) -> Screening:
        limit_s = self._time_limit_s * (_LENIENCE if isinstance(entrant, Pick) else 1)
        screening: Screening = self._call("screen", entrant, best_us, timeout_s=limit_s)
        return screening

    def check(self, entrant: Entrant) -> float:
        error: float = self._call("check", entrant, timeout_s=_LENIENCE * self._time_limit_s)
        return error

    def output_checksum(self, kernel: Kernel) -> bytes:
        checksum: bytes = self._call("output_checksum", kernel, timeout_s=_LENIENCE * self._time_limit_s)
        return checksum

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
        self._worker, self._is_prepared = None, False

    def _timed(self, method: str, entrant: Entrant, settle_ms: float, measure_ms: float) -> Any:
        limit_s = _LENIENCE * (self._time_limit_s + (settle_ms + measure_ms) / 1e3)
        return self._call(method, entrant, settle_ms, measure_ms, timeout_s=limit_s)

    def _prepare(self, request: tuple[Any, ...], time_limit_s: float) -> Any:
        """`request` is a method of the rig and its arguments, which a worker that replaces this one is given too."""
        self._request, self._time_limit_s, self._is_prepared = request, time_limit_s, False
        worker = self._worker = self._worker or self._spawn()
        try:
            answer = worker.call(*request, timeout_s=_PREPARE_LIMIT_S)
        except WorkerDied as death:
            self.close()
            raise TunerError(f"Setting up the GPU failed: {death}. Check it with: tune doctor") from None
        except TunerError:
            self.close()
            raise
        self._is_prepared = True
        return answer

    def _call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        if not self._is_prepared:
            self._prepare(self._request, self._time_limit_s)
        assert self._worker
        try:
            return self._worker.call(method, *arguments, timeout_s=timeout_s)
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
