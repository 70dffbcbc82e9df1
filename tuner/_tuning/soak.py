"""Looks for silent corruption, by running each entry's kernel for its share of a time with every call checked."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from tuner._core.checksums import Alarms
from tuner._core.entry import Entry
from tuner._core.errors import UnsupportedError
from tuner._core.kernel import Kernel
from tuner._kernels.builder import compile_threads
from tuner._kernels.checked import checked_kernel
from tuner._kernels.compiler.templates import Templates
from tuner._measure.bench import Fault
from tuner._measure.worker import Worker, WorkerDied

# What a worker may take beyond an entry's share, to set up its operands.
_SPARE_S = 300


class Soak(NamedTuple):
    entry: Entry
    status: Literal["ok", "wrong", "skipped"]
    reason: str | None = None
    calls: int = 0
    alarms: Alarms = Alarms(0, [])


def with_checked_kernels(entries: Sequence[Entry], templates: Templates) -> tuple[list[Entry], list[Soak]]:
    """Returns the entries, each with a checked kernel if it can have one, and why the others cannot."""

    def build(entry: Entry) -> Kernel | str:
        try:
            return entry.checked or checked_kernel(entry, templates)
        except UnsupportedError as error:
            return str(error)

    with compile_threads() as threads:
        built = list(zip(entries, threads.map(build, entries), strict=True))
    skipped = [Soak(entry, "skipped", x) for entry, x in built if isinstance(x, str)]
    return [entry if isinstance(x, str) else replace(entry, checked=x) for entry, x in built], skipped


def soak(entries: Sequence[Entry], seconds: float, device_index: int, templates: Templates) -> Iterator[Soak]:
    entries, skipped = with_checked_kernels(entries, templates)
    yield from skipped
    waiting = [entry for entry in entries if entry.checked]
    share_s = seconds / max(1, len(waiting))
    while waiting:  # a fault leaves the worker's context unusable
        with contextlib.closing(Worker("tuner._measure.soaking:SoakRig", device_index)) as worker:
            while waiting:
                yield (found := _soak_one(worker, waiting.pop(0), share_s))
                if found.status == "wrong":
                    break


def _soak_one(worker: Worker, entry: Entry, seconds: float) -> Soak:
    try:
        asked = entry.problem, entry.checked, entry.time_us, seconds
        calls, alarms = worker.call("soak", *asked, timeout_s=seconds + _SPARE_S)
    except UnsupportedError as error:
        return Soak(entry, "skipped", str(error))
    except Fault as fault:
        return Soak(entry, "wrong", f"{fault.status}: {fault.detail}")
    except WorkerDied as death:
        return Soak(entry, "wrong", f"It did not finish: {death}.")
    return Soak(entry, "wrong", f"{alarms}.", calls, alarms) if alarms.total else Soak(entry, "ok", None, calls)
