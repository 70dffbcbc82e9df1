"""Checks and times a deployed entry again, changing nothing."""

import itertools
import random
from dataclasses import replace
from typing import Literal, NamedTuple

from tuner._core.entry import Entry
from tuner._core.errors import UnsupportedError
from tuner._core.kernel import ideal_symbols
from tuner._core.results import Pick, Protocol
from tuner._measure.bench import Bench, Entrant, Fault
from tuner._measure.race import race
from tuner._measure.stopping import ratios_are_known
from tuner._tuning.finals import contending_picks
from tuner._tuning.options import time_limit_s
from tuner._tuning.progress import Listener, Progress

_SAMPLES = 2
# Enough to find Ms that a kernel takes, if it takes only one in sixteen.
_DRAWS = 64


class Audit(NamedTuple):
    """The times are of whatever the entry deploys, and `cublaslt_us` is cuBLASLt's best today."""

    entry: Entry
    status: Literal["ok", "regressed", "wrong", "skipped"]
    reason: str | None = None
    time_us: float | None = None
    cublaslt_us: float | None = None


def stored_us(entry: Entry) -> float:
    return (entry.deployed_vendor or entry).time_us


def ms_to_audit(entry: Entry, rng: random.Random) -> list[int]:
    """Returns the M of the entry's figures, and for an interval of our kernel's a few others in it, drawn at random."""
    inside = range(entry.span[0], entry.span[1] + 1) if entry.span and entry.backend == "kernel" else range(0)
    drawn = (replace(entry.problem, m=m) for m in rng.sample(inside, min(len(inside), _DRAWS)))
    able = (
        x.m for x in drawn if x != entry.problem and not entry.kernel.plan.unmet(ideal_symbols(x, entry.card.sm_count))
    )
    return [entry.problem.m, *sorted(itertools.islice(able, _SAMPLES))]


def audit(entry: Entry, bench: Bench, tolerance: float, listener: Listener, m: int | None = None) -> Audit:
    """Our kernel is verified even where cuBLASLt is deployed, since another export could choose it.

    At another `m` than the entry's own there is no stored time, and it is judged against cuBLASLt alone.
    """
    has_stored_time = m in (None, entry.problem.m)
    entry = replace(entry, problem=replace(entry.problem, m=m or entry.problem.m))
    protocol = Protocol(l2=entry.l2, interleaved=entry.interleaved).suited_to(entry.problem)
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
    field, rng = [deployed, *rivals], random.Random(0)
    placings = [] if faults else race(bench, field, protocol, rng, on_fault, on_round, ratios_are_known)
    if faults:
        return Audit(entry, "wrong", f"{faults[0].status}: {faults[0].detail}")
    time_us = next(placing.timing.time_us for placing in placings if placing.entrant == deployed)
    cublaslt_us = next((placing.timing.time_us for placing in placings if isinstance(placing.entrant, Pick)), None)
    replaceable = not entry.forced and all(pick.is_deployable(entry.problem) for pick in setup.picks)
    reason = None
    if has_stored_time and time_us > stored_us(entry) * (1 + tolerance):
        reason = f"It is {time_us / stored_us(entry) - 1:.0%} slower than when it was stored."
    elif cublaslt_us and replaceable and time_us > cublaslt_us * (1 + tolerance):
        reason = f"It is now {time_us / cublaslt_us - 1:.0%} slower than tuned cuBLASLt."
    return Audit(entry, "regressed" if reason else "ok", reason, time_us, cublaslt_us)
