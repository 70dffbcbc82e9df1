"""The two steps of pruning, before and after compiling."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from tuner._core.errors import UnsupportedError
from tuner._core.hardware import MAX_THREADS, Target, register_allowance
from tuner._core.kernel import Knob
from tuner._core.problem import Problem
from tuner._kernels.compiler.report import Report
from tuner._kernels.families import FAMILIES
from tuner._kernels.families.config import Config, Footprint, Reason
from tuner._kernels.families.cost import estimate_us, roofline_us
from tuner._kernels.own.config import OwnConfig
from tuner._kernels.own.definition import Definition
from tuner._kernels.space import Grid

# A space with more points than this keeps only the tilings that the estimate says use the GPU best.
_VISITED_WHOLE = 20_000
# Each family, or each of its mappings, keeps at most this many tilings. It keeps the minimum even if they are
# hopeless, which is this many times slower than the best of all.
_MAX_TILINGS = 60
_MIN_TILINGS = 3
_HOPELESS = 1.3
_CRAMPED = 3  # the handicap of a config that will probably spill


AnyConfig: TypeAlias = Config | OwnConfig


class Candidate(NamedTuple):
    config: AnyConfig
    estimate_us: float


class Survey(NamedTuple):
    """Every point of a space is either a candidate or counted under one reason."""

    candidates: list[Candidate]
    pruned: Counter[str]


class _Tiling(NamedTuple):
    estimate_us: float
    kind: Hashable
    knobs: dict[str, Knob]
    rest: Grid


def survey(space: Iterable[Grid] | Definition, problem: Problem, target: Target, by_order: bool = False) -> Survey:
    """With `by_order` it keeps a few tilings of each way of summing, and none that has no order."""
    if isinstance(space, Definition):
        return _survey_own(space, problem, target)
    found = Survey([], Counter())
    tilings = sorted(_tilings(space, problem, target, found.pruned, by_order), key=lambda tiling: tiling.estimate_us)
    selective = sum(tiling.rest.size for tiling in tilings) > _VISITED_WHOLE
    seen: set[Hashable] = set()
    kept: Counter[Hashable] = Counter()
    best_us = math.inf
    for tiling in tilings:
        places = _MAX_TILINGS if tiling.estimate_us <= _HOPELESS * best_us and not by_order else _MIN_TILINGS
        if selective and kept[tiling.kind] >= places:
            found.pruned[Reason.WAVE_EFFICIENCY.value] += tiling.rest.size
        elif candidates := list(_candidates(tiling, problem, target, found.pruned, seen)):
            found.candidates.extend(candidates)
            kept[tiling.kind] += 1
            best_us = min(best_us, max(tiling.estimate_us, min(candidate.estimate_us for candidate in candidates)))
    return found


def _survey_own(definition: Definition, problem: Problem, target: Target) -> Survey:
    """A user's kernel has no estimate, so all of its configs start level."""
    if reason := definition.why_unsuited(problem, target.gpu):
        raise UnsupportedError(reason)
    found, level_us = Survey([], Counter()), roofline_us(problem, target.gpu)
    for config in OwnConfig.every(definition):
        if reason := config.why_pruned(problem, target):
            found.pruned[reason] += 1
        else:
            found.candidates.append(Candidate(config, level_us))
    return found


def tiling_of(config: AnyConfig) -> Hashable:
    """Equal for configs that differ only in their finer knobs."""
    return config.family, *(value for knob, value in config.knobs if knob in config.tiling)


def can_run(config: AnyConfig, problem: Problem, target: Target) -> bool:
    if isinstance(config, OwnConfig):
        return not config.why_pruned(problem, target)
    return not (config.reject_family(problem, target.gpu) or reject_config(config, problem, target))


def _tilings(
    space: Iterable[Grid], problem: Problem, target: Target, pruned: Counter[str], by_order: bool
) -> Iterator[_Tiling]:
    for grid in space:
        family = FAMILIES[grid.family]
        if reason := family.reject_family(problem, target.gpu):
            pruned[reason.value] += grid.size
            continue
        usual = {"bk": family.usual_bk(problem)}
        for knobs, rest in grid.for_width(problem.element_bytes).grouped_by(family.tiling):
            typical = family(**knobs, **usual)
            if reason := typical.reject_tiling() or typical.reject_tiling_for(problem):
                pruned[reason.value] += rest.size
                continue
            kind: Hashable = typical.mapping(problem)
            if by_order or target.order:
                order = typical.order(problem)
                if not order or order.outline != (target.order or order).outline:
                    pruned[Reason.ORDER.value] += rest.size
                    continue
                kind = kind, order.outline
            yield _Tiling(_tiling_estimate_us(typical, problem, target), kind, knobs, rest)


def _candidates(
    tiling: _Tiling, problem: Problem, target: Target, pruned: Counter[str], seen: set[Hashable]
) -> Iterator[Candidate]:
    family = FAMILIES[tiling.rest.family]
    for point in tiling.rest.points():
        config = family(**tiling.knobs, **point)
        if reason := _reject_details(config, problem, target):
            pruned[reason.value] += 1
        elif (behaviour := config.behaviour(problem)) in seen:
            pruned[Reason.DUPLICATE.value] += 1
        else:
            seen.add(behaviour)
            yield Candidate(config, estimate_config_us(config, problem, target))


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
    if target.order and config.order(problem) != target.order:
        return Reason.ORDER
    return config.reject_knobs_for(problem, target.gpu)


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
    """Estimates a tiling's time as if its pipeline were as deep as shared memory allows."""
    work = typical.work(problem, target.gpu)
    deep = work._replace(steps_in_flight=0.7 * target.shared_bytes / work.step_bytes)
    return estimate_us(deep, 1, problem, target.gpu)


def estimate_config_us(config: Config, problem: Problem, target: Target) -> float:
    threads, shared_bytes, registers = config.footprint(problem)
    resident = target.gpu.resident_blocks(threads, registers + 16, shared_bytes)
    resident = min(resident, int(config.resident) or resident)
    time_us = estimate_us(config.work(problem, target.gpu), resident, problem, target.gpu)
    return time_us * (_CRAMPED if config.is_cramped(problem, target.gpu) else 1)
