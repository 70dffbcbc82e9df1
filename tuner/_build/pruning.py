"""The two steps of pruning, before and after compiling."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tuner._compiler.report import Report
from tuner._families import FAMILIES
from tuner._families.config import Config, Footprint, Reason
from tuner._families.cost import estimate_us
from tuner._hardware import MAX_THREADS, Target, register_allowance
from tuner._problem import Problem
from tuner._search.space import Grid

# A family with more points than this keeps only the tilings that the estimate says use the GPU best.
_VISITED_WHOLE = 20_000
_MAX_TILINGS = 60


class Candidate(NamedTuple):
    config: Config
    estimate_us: float


class Survey(NamedTuple):
    """Every point of a space is either a candidate or counted under one reason."""

    candidates: list[Candidate]
    pruned: Counter[str]


def survey(space: Iterable[Grid], problem: Problem, target: Target) -> Survey:
    found = Survey([], Counter())
    grids: defaultdict[str, list[Grid]] = defaultdict(list)
    for grid in space:
        grids[grid.family].append(grid)
    for name in grids:
        _survey_family(FAMILIES[name], grids[name], problem, target, found)
    return found


def _survey_family(family: type[Config], grids: list[Grid], problem: Problem, target: Target, found: Survey) -> None:
    size = sum(grid.size for grid in grids)
    if unsuited := family.unsuited(problem, target.gpu):
        found.pruned[unsuited.value] += size
        return
    tilings = []
    for grid in grids:
        for tiling, rest in grid.grouped_by(family.tiling):
            typical = family(**tiling)
            if reason := typical.reject_tiling():
                found.pruned[reason.value] += rest.size
            else:
                tilings.append((_tiling_estimate_us(typical, problem, target), tiling, rest))
    seen: set[Hashable] = set()
    kept = 0
    for _, tiling, rest in sorted(tilings, key=lambda entry: entry[0]):
        if kept == _MAX_TILINGS and size > _VISITED_WHOLE:
            found.pruned[Reason.WAVE_EFFICIENCY.value] += rest.size
            continue
        before = len(seen)
        for point in rest.points():
            config = family(**tiling, **point)
            if reason := _reject_details(config, problem, target):
                found.pruned[reason.value] += 1
            elif (behaviour := config.behaviour(problem)) in seen:
                found.pruned[Reason.DUPLICATE.value] += 1
            else:
                seen.add(behaviour)
                found.candidates.append(Candidate(config, _estimate_us(config, problem, target)))
        kept += len(seen) > before


def reject_config(config: Config, problem: Problem, target: Target) -> Reason | None:
    return config.reject_tiling() or _reject_details(config, problem, target)


def _reject_details(config: Config, problem: Problem, target: Target) -> Reason | None:
    threads, shared_bytes, registers = config.footprint(problem)
    if threads > MAX_THREADS:
        return Reason.THREADS
    if shared_bytes > target.shared_bytes:
        return Reason.SHARED_MEMORY
    if registers > target.registers or (not config.trades_registers and registers > register_allowance(threads)):
        return Reason.ESTIMATED_REGISTERS
    return config.reject(problem, target.gpu)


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


def _tiling_estimate_us(typical: Config, problem: Problem, target: Target) -> float:
    """As if its pipeline were as deep as shared memory allows."""
    work = typical.work(problem, target.gpu)
    deep = work._replace(steps_in_flight=0.7 * target.shared_bytes / work.step_bytes)
    return estimate_us(deep, 1, problem, target.gpu)


def _estimate_us(config: Config, problem: Problem, target: Target) -> float:
    threads, shared_bytes, registers = config.footprint(problem)
    resident = target.gpu.resident_blocks(threads, registers + 16, shared_bytes)
    return estimate_us(config.work(problem, target.gpu), resident, problem, target.gpu)
