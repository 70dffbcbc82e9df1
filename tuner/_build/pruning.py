"""The two steps of pruning, before and after compiling."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tuner._compiler.report import Report
from tuner._families import FAMILIES
from tuner._families.config import Config, Footprint, Reason
from tuner._families.cost import estimate_us
from tuner._hardware import MAX_THREADS, Target, register_allowance
from tuner._problem import Problem
from tuner._search.space import Grid


class Candidate(NamedTuple):
    config: Config
    estimate_us: float


class Survey(NamedTuple):
    """Every point of a space is either a candidate or counted under one reason."""

    candidates: list[Candidate]
    pruned: Counter[str]


def survey(space: Iterable[Grid], problem: Problem, target: Target) -> Survey:
    found = Survey([], Counter())
    seen: set[Hashable] = set()
    for grid in space:
        family = FAMILIES[grid.family]
        if unsuited := family.unsuited(problem, target.gpu):
            found.pruned[unsuited.value] += grid.size
            continue
        for point in grid.points():
            config = family(**point)
            if reason := reject_config(config, problem, target):
                found.pruned[reason.value] += 1
            elif (behaviour := config.behaviour(problem)) in seen:
                found.pruned[Reason.DUPLICATE.value] += 1
            else:
                seen.add(behaviour)
                found.candidates.append(Candidate(config, _estimate_us(config, problem, target)))
    return found


def reject_config(config: Config, problem: Problem, target: Target) -> Reason | None:
    if reason := config.reject(problem):
        return reason
    threads, shared_bytes, registers = config.footprint(problem)
    if threads > MAX_THREADS:
        return Reason.THREADS
    if shared_bytes > target.shared_bytes:
        return Reason.SHARED_MEMORY
    if registers > target.registers or (not config.trades_registers and registers > register_allowance(threads)):
        return Reason.ESTIMATED_REGISTERS
    return None


def reject_compiled(report: Report, footprint: Footprint, target: Target) -> Reason | None:
    shared_bytes = footprint.shared_bytes + report.static_shared_bytes
    if report.registers > target.registers:
        return Reason.REGISTERS
    if report.spill_bytes:
        return Reason.SPILLS
    if report.serialised:
        return Reason.SERIALISED_WGMMA
    if shared_bytes > target.shared_bytes:
        return Reason.SHARED_MEMORY
    if target.gpu.resident_blocks(footprint.threads, report.registers, shared_bytes) == 0:
        return Reason.OCCUPANCY
    return None


def _estimate_us(config: Config, problem: Problem, target: Target) -> float:
    threads, shared_bytes, registers = config.footprint(problem)
    resident = target.gpu.resident_blocks(threads, registers + 16, shared_bytes)
    return estimate_us(config.work(problem), resident, problem, target.gpu)
