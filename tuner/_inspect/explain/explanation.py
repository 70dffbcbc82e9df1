"""All that is known about one problem on one card."""

from dataclasses import replace
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.errors import TunerError
from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Profile, Result
from tuner._core.summation import Summation
from tuner._core.support import why_unsupported
from tuner._inspect.explain.bits import Agreement, Summed, agreement
from tuner._inspect.explain.knobs import Effect, family_bests, knob_effects
from tuner._inspect.explain.machine_code import count_instructions, disassemble
from tuner._inspect.explain.occupancy import Occupancy, occupancy
from tuner._inspect.explain.path import Path, find_path
from tuner._inspect.explain.roofline import Roofline, roofline
from tuner._store.evidence import stored_numerics, stored_profile
from tuner._store.reader import Reader


class Evidence(NamedTuple):
    """`instructions` is a message where they could not be counted. `profile` comes with its date."""

    result: Result
    occupancy: Occupancy
    instructions: dict[str, int] | str
    families: dict[str, float]
    knobs: list[Effect]
    profile: tuple[Profile, str] | None
    summed: Summed | None
    agreements: list[Agreement]


class Explanation(NamedTuple):
    gpu: Gpu
    problem: Problem
    path: Path
    roofline: Roofline | None
    evidence: Evidence | None


def explain(db: Database, gpu: Gpu, problem: Problem, store: Reader | None = None) -> Explanation:
    """An M in a tuned range is explained by its interval, at the M where that was timed."""
    result = (store or Reader(db)).winner_or_interval(gpu, problem)
    problem = result.problem if result else problem
    limits = None if why_unsupported(problem, gpu) else roofline(problem, gpu)
    return Explanation(gpu, problem, find_path(problem, gpu), limits, _evidence(db, result) if result else None)


def _evidence(db: Database, result: Result) -> Evidence:
    store = Reader(db)
    kernel, trials = store.kernel(result.best.digest), store.search_trials(result.search.run_id)
    instructions: dict[str, int] | str
    try:
        instructions = count_instructions(disassemble(kernel.cubin))
    except TunerError as error:
        instructions = str(error)
    fit = occupancy(kernel, result.problem, result.gpu)
    searched = family_bests(trials), knob_effects(kernel.variant, trials)
    own = _summed(db, result, kernel.summation)
    agreements = [agreement(own, other) for other in _relatives(db, result)] if own else []
    return Evidence(result, fit, instructions, *searched, stored_profile(db, result), own, agreements)


def _summed(db: Database, result: Result, summation: Summation | None) -> Summed | None:
    if summation is None:
        return None
    return Summed(result.gpu, result.problem, summation, stored_numerics(db, result.gpu).get(summation.instruction))


def _relatives(db: Database, result: Result) -> list[Summed]:
    """The winners that could be given the same rows: those of another M, or on another GPU."""
    store, wanted = Reader(db), result.problem
    others = store.winners(lambda _gpu, problem, _first_m: replace(problem, m=wanted.m) == wanted, searches=False)
    found = (_summed(db, r, store.kernel(r.best.digest).summation) for r in others if r.run_id != result.run_id)
    return [summed for summed in found if summed]
