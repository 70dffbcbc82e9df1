"""The bench's other half, which lives in the worker and holds the context."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tuner import __version__
from tuner._core.errors import TunerError, UnsupportedError
from tuner._core.kernel import Kernel, dense_symbols
from tuner._core.problem import Problem
from tuner._core.results import Pick, Protocol, Status, Toolchain
from tuner._gpu import context, cublaslt, device, nvml
from tuner._gpu.driver import DriverError
from tuner._kernels.compiler import nvrtc
from tuner._measure.arena import Arena
from tuner._measure.baseline import Library, PickRunner
from tuner._measure.bench import ChainTime, Entrant, Fault, Links, Screening, Setup, Turn
from tuner._measure.chain import ChainRig
from tuner._measure.harness import Harness, compile_harness
from tuner._measure.runners import KernelRunner, Runner
from tuner._measure.stopwatch import Loop, Stopwatch, is_hopeless, race_calls, screening_calls
from tuner._measure.tolerance import could_hide_a_step

_REPEATS = 3
_VARIES = "It changes from call to call, which points to a missing barrier, or to memory read before it is written"
_STATUS_OF_ERROR = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": Status.OUT_OF_BOUNDS,
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": Status.OUT_OF_BOUNDS,
    "CUDA_ERROR_MISALIGNED_ADDRESS": Status.TRAPPED,
    "CUDA_ERROR_LAUNCH_FAILED": Status.TRAPPED,
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": Status.TRAPPED,
    "CUDA_ERROR_INVALID_PC": Status.TRAPPED,
    "CUDA_ERROR_HARDWARE_STACK_ERROR": Status.TRAPPED,
    "CUDA_ERROR_ASSERT": Status.TRAPPED,
    "CUDA_ERROR_LAUNCH_TIMEOUT": Status.TIMEOUT,
}


@contextlib.contextmanager
def blaming_the_entrant() -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if str(error) == "CUDA_ERROR_OUT_OF_MEMORY":
            raise TunerError("The GPU ran out of memory. Stop whatever else is using it, and run again.") from None
        raise Fault(_STATUS_OF_ERROR.get(str(error), Status.LAUNCH_ERROR), str(error)) from None


def _verified(runner: Runner, arena: Arena, varies: Callable[[], bool] = lambda: True) -> float:
    """Leave out `varies` if the runner has been right before, which shows that its result does."""
    try:
        return runner.verify(arena)
    except Fault as fault:
        if fault.status is Status.WRONG_RESULT and varies():
            raise Fault(fault.status, f"{fault.detail}. {_VARIES}") from None
        raise


@dataclass
class _Racer:
    """`loop` follows the protocol, and `back_to_back` never has a kernel between its calls."""

    runner: Runner
    loop: Loop
    back_to_back: Loop
    call_us: float


class Rig:
    def __init__(self, device_index: int) -> None:
        self._device_index = device_index
        with ThreadPoolExecutor(2, "loading") as threads:  # the driver and the two libraries are each slow to load
            cublaslt_version = threads.submit(cublaslt.version)
            self._gpu = device.describe(device_index)
            cubin = threads.submit(compile_harness, self._gpu)
            context.open_context(device_index)
        device.require_driver_for(nvrtc.version())
        self._stream = context.Stream()
        self._harness = Harness(cubin.result(), self._gpu, self._stream)
        telemetry = nvml.Telemetry(device.pci_bus_id(device_index))
        self._stopwatch = Stopwatch(self._stream, telemetry, self._harness.spacer)
        driver_version = nvml.driver_version() or f"CUDA {device.cuda_version()}"
        self._toolchain = Toolchain(driver_version, nvrtc.version(), cublaslt_version.result(), __version__)
        self._owned = contextlib.ExitStack()
        self._racers: dict[str | Pick, _Racer] = {}
        self._replayed: set[tuple[Problem, str]] = set()

    def prepare(self, problem: Problem, protocol: Protocol) -> Setup:
        self._owned.close()
        self._racers.clear()
        self._arena = Arena(problem, protocol, self._harness, self._stream)
        self._owned.callback(self._arena.close)
        self._problem, self._interleaved = problem, protocol.interleaved
        self._stopwatch.calibrate()
        self._symbols = dense_symbols(problem, self._gpu.sm_count) | dict(self._arena.sets[0])
        return Setup(self._toolchain, len(self._arena.sets), self._prepare_baseline(problem, protocol))

    def screen(self, entrant: Entrant, best_us: float = math.inf) -> Screening:
        arena = self._arena_of(entrant)
        with blaming_the_entrant(), contextlib.closing(self._runner(entrant)) as runner:
            call_us, error = self._first_call(runner, arena)
            if is_hopeless(call_us, best_us):  # unless the host stalled in mid-launch, which a second look shows
                call_us = min(call_us, self._stopwatch.once(runner, arena.sets[0]))
            if is_hopeless(call_us, best_us):
                return Screening(call_us, error, cut_short=True)
            calls = screening_calls(call_us, arena.set_bytes)
            loop = self._stopwatch.capture(runner, arena.sets, calls, self._interleaved)
            with contextlib.closing(loop.graph):
                arena.poison_output()
                time_us = self._stopwatch.briefly(loop, call_us)
            _verified(runner, arena)
            if isinstance(entrant, Kernel) and time_us < best_us:  # replay is slow, and every finalist comes here again
                self._replay(entrant)
        return Screening(time_us, error)

    def check(self, entrant: Entrant) -> float:
        with blaming_the_entrant():
            racer, arena = self._racer(entrant), self._arena_of(entrant)
            if isinstance(entrant, Kernel):  # calls that overlap can expose a race that others hide
                arena.poison_output()
                self._stream.replay(racer.back_to_back.graph)
                _verified(racer.runner, arena)
            arena.poison_output()
            self._stream.replay(racer.loop.graph)
            return _verified(racer.runner, arena)

    def output_checksum(self, kernel: Kernel) -> bytes:
        with blaming_the_entrant(), contextlib.closing(self._runner(kernel)) as runner:
            self._first_call(runner, self._arena)
            return self._arena.output_checksum()

    def turn(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> Turn:
        with blaming_the_entrant():
            racer = self._racer(entrant)
            turn = self._stopwatch.sustained(racer.loop, racer.call_us, settle_ms, measure_ms)
        racer.call_us = turn.time_us
        return turn

    def back_to_back_us(self, entrant: Entrant, settle_ms: float, measure_ms: float) -> float:
        with blaming_the_entrant():
            racer = self._racer(entrant)
            return self._stopwatch.sustained(racer.back_to_back, racer.call_us, settle_ms, measure_ms).time_us

    def conversion_us(self, settle_ms: float, measure_ms: float) -> float:
        with blaming_the_entrant():
            runner, sets = self._library.conversion(), self._library_arena.sets
            call_us = min(self._stopwatch.once(runner, sets[0]) for _ in range(2))
            loop = self._stopwatch.capture(runner, sets, race_calls(call_us, len(sets)))
            with contextlib.closing(loop.graph):
                return self._stopwatch.sustained(loop, call_us, settle_ms, measure_ms).time_us

    def prepare_chain(self, problems: Sequence[Problem], protocol: Protocol) -> None:
        self._owned.close()
        self._racers.clear()
        self._stopwatch.calibrate()
        self._chain = ChainRig(problems, protocol, self._gpu, self._harness, self._stream, self._stopwatch)
        self._owned.callback(self._chain.close)

    def time_chain(self, links: Links) -> ChainTime:
        with blaming_the_entrant():
            return self._chain.time(links)

    def _prepare_baseline(self, problem: Problem, protocol: Protocol) -> tuple[Pick, ...]:
        if self._toolchain.cublaslt_version is None:
            return ()
        self._library_arena, stand_in = self._arena, problem.stand_in
        if stand_in != problem:
            try:
                self._library_arena = Arena(stand_in, protocol, self._harness, self._stream)
            except UnsupportedError:
                return ()
            self._owned.callback(self._library_arena.close)
        workspace_bytes = protocol.cublaslt_workspace_bytes
        self._library = Library(stand_in, self._gpu, self._device_index, self._stream, workspace_bytes)
        self._owned.callback(self._library.close)
        return self._library.picks

    def _arena_of(self, entrant: Entrant) -> Arena:
        return self._library_arena if isinstance(entrant, Pick) else self._arena

    def _runner(self, entrant: Entrant) -> Runner:
        if isinstance(entrant, Pick):
            return PickRunner(entrant, self._library)
        return KernelRunner(entrant, self._symbols, self._harness, self._stream)

    def _first_call(self, runner: Runner, arena: Arena) -> tuple[float, float]:
        """Verifies one call, and returns its rough time and its error."""
        arena.poison_output()
        runner.poison_workspace()
        first_us = self._stopwatch.once(runner, arena.sets[0])
        error = _verified(runner, arena, lambda: self._varies(runner, arena))
        # The first launch of a function also loads it.
        return min(first_us, self._stopwatch.once(runner, arena.sets[0])), error

    def _replay(self, kernel: Kernel) -> None:
        if could_hide_a_step(self._problem) and (self._problem, kernel.digest) not in self._replayed:
            from tuner._measure.replaying import require_replayed_bits  # NumPy is slow to import

            require_replayed_bits(kernel, self._problem, self._gpu, self._arena.sets[0], self._stream)
            self._replayed.add((self._problem, kernel.digest))

    def _varies(self, runner: Runner, arena: Arena) -> bool:
        checksums = {arena.output_checksum()}
        for _ in range(_REPEATS):
            arena.poison_output()
            runner.poison_workspace()
            self._stopwatch.once(runner, arena.sets[0])
            checksums.add(arena.output_checksum())
        return len(checksums) > 1

    def _racer(self, entrant: Entrant) -> _Racer:
        key = entrant if isinstance(entrant, Pick) else entrant.digest
        if key not in self._racers:
            call_us, arena = self.screen(entrant).time_us, self._arena_of(entrant)
            runner = self._owned.enter_context(contextlib.closing(self._runner(entrant)))
            calls = race_calls(call_us, len(arena.sets))
            loop, back_to_back = (
                self._stopwatch.capture(runner, arena.sets, calls, x) for x in (self._interleaved, False)
            )
            self._owned.callback(loop.graph.close)
            self._owned.callback(back_to_back.graph.close)
            self._racers[key] = _Racer(runner, loop, back_to_back, call_us)
        return self._racers[key]
