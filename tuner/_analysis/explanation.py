"""All that is known about one problem on one card."""

from typing import NamedTuple

from sqlite_utils import Database

from tuner._analysis.knobs import Effect, family_bests, knob_effects
from tuner._analysis.machine_code import count_instructions, disassemble
from tuner._analysis.occupancy import Occupancy, occupancy
from tuner._analysis.path import Path, find_path
from tuner._analysis.roofline import Roofline, roofline
from tuner._errors import TunerError
from tuner._hardware import Gpu
from tuner._problem import Problem
from tuner._results import Result
from tuner._store.reader import Reader
from tuner._support import why_unsupported


class Evidence(NamedTuple):
    """`instructions` is a message where they could not be counted."""

    result: Result
    occupancy: Occupancy
    instructions: dict[str, int] | str
    families: dict[str, float]
    knobs: list[Effect]


class Explanation(NamedTuple):
    gpu: Gpu
    problem: Problem
    path: Path
    roofline: Roofline | None
    evidence: Evidence | None


def explain(db: Database, gpu: Gpu, problem: Problem) -> Explanation:
    store = Reader(db)
    result = store.winner(gpu, problem)
    limits = None if why_unsupported(problem, gpu) else roofline(problem, gpu)
    return Explanation(gpu, problem, find_path(problem, gpu), limits, _evidence(store, result) if result else None)


def _evidence(store: Reader, result: Result) -> Evidence:
    kernel, trials = store.kernel(result.best.digest), store.search_trials(result.search.run_id)
    instructions: dict[str, int] | str
    try:
        instructions = count_instructions(disassemble(kernel.cubin))
    except TunerError as error:
        instructions = str(error)
    fit = occupancy(kernel, result.problem, result.gpu)
    return Evidence(result, fit, instructions, family_bests(trials), knob_effects(kernel.variant, trials))
