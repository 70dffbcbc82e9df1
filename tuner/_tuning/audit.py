"""Checks and times a deployed entry again, changing nothing."""

import random
from typing import Literal, NamedTuple

from tuner._core.entry import Entry
from tuner._core.errors import UnsupportedError
from tuner._core.results import Pick, Protocol
from tuner._measure.bench import Bench, Entrant, Fault
from tuner._measure.race import race
from tuner._tuning.finals import contending_picks
from tuner._tuning.options import time_limit_s
from tuner._tuning.progress import Listener, Progress


class Audit(NamedTuple):
    """The times are of whatever the entry deploys, and `cublaslt_us` is cuBLASLt's best today."""

    entry: Entry
    status: Literal["ok", "regressed", "wrong", "skipped"]
    reason: str | None = None
    time_us: float | None = None
    cublaslt_us: float | None = None


def stored_us(entry: Entry) -> float:
    return (entry.deployed_vendor or entry).time_us


def audit(entry: Entry, bench: Bench, tolerance: float, listener: Listener) -> Audit:
    """Our kernel is verified even where cuBLASLt is deployed, since another export could choose it."""
    protocol = Protocol(l2=entry.l2)
    try:
        setup = bench.prepare(entry.problem, protocol, time_limit_s(entry.time_us))
    except UnsupportedError as error:
        return Audit(entry, "skipped", str(error))
    deployed: Entrant = entry.kernel
    if vendor := entry.deployed_vendor:
        if not setup.picks:
            return Audit(entry, "wrong", "It needs cuBLASLt, which cannot run it here.")
        # Under another version the runtime lets the library choose.
        deployed = vendor.pick if vendor.version == setup.toolchain.cublaslt_version else setup.picks[0]
    rivals = [pick for pick in contending_picks(bench, setup.picks)[:2] if pick != deployed]
    faults: list[Fault] = []

    def on_fault(entrant: Entrant, fault: Fault) -> None:
        if entrant not in rivals:
            faults.append(fault)

    def on_round(fraction: float) -> None:
        listener(Progress(entry.problem, "final", fraction))

    try:
        bench.screen(entry.kernel)
    except Fault as fault:
        faults.append(fault)
    placings = [] if faults else race(bench, [deployed, *rivals], protocol, random.Random(0), on_fault, on_round)
    if faults:
        return Audit(entry, "wrong", f"{faults[0].status}: {faults[0].detail}")
    time_us = next(placing.timing.time_us for placing in placings if placing.entrant == deployed)
    cublaslt_us = next((placing.timing.time_us for placing in placings if isinstance(placing.entrant, Pick)), None)
    replaceable = not entry.forced and all(pick.is_deployable(entry.problem) for pick in setup.picks)
    reason = None
    if time_us > stored_us(entry) * (1 + tolerance):
        reason = f"It is {time_us / stored_us(entry) - 1:.0%} slower than when it was stored."
    elif cublaslt_us and replaceable and time_us > cublaslt_us * (1 + tolerance):
        reason = f"It is now {time_us / cublaslt_us - 1:.0%} slower than tuned cuBLASLt."
    return Audit(entry, "regressed" if reason else "ok", reason, time_us, cublaslt_us)
