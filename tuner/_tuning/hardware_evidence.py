"""Profiles winners and probes instructions on this machine's GPU, and stores what that finds."""

from contextlib import closing
from functools import partial
from pathlib import Path

from tuner._core.errors import TunerError
from tuner._core.hardware import Gpu
from tuner._core.results import Result
from tuner._core.summation import Arithmetic
from tuner._gpu import device, nvml
from tuner._measure import numerics, profiler
from tuner._measure.worker import Worker, WorkerDied
from tuner._store import connection, evidence
from tuner._store.reader import Reader

_PROBE_LIMIT_S = 60


def profile_winner(result: Result, device_index: int, database: Path) -> None:
    ncu = profiler.find_ncu()
    with connection.writing(database) as db:
        kernel = Reader(db).kernel(result.best.digest)
        evidence.store_profile(db, result, profiler.profile(ncu, device_index, result.problem, kernel))


def probe_numerics(device_index: int, database: Path) -> tuple[Gpu, list[Arithmetic]]:
    gpu = device.describe(device_index)
    device.require_usable(gpu)
    with connection.writing(database) as db, closing(Worker("tuner._measure.probe:Probe", device_index)) as worker:
        try:
            findings = [
                numerics.find_arithmetic(*names, partial(worker.call, "run", *names, timeout_s=_PROBE_LIMIT_S))
                for names in numerics.instructions(gpu)
            ]
        except WorkerDied as death:
            raise TunerError(f"Probing the GPU failed: {death}. Check it with: tune doctor") from None
        evidence.store_numerics(db, gpu, findings, nvml.driver_version() or f"CUDA {device.cuda_version()}")
    return gpu, findings
