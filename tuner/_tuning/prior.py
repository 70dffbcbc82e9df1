"""All that a search needs from the database, so that it can run where there is none."""

from collections.abc import Collection
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel, Variant
from tuner._core.problem import Problem
from tuner._store.reader import Reader, Unfinished
from tuner._tuning.options import Recipe


class PriorResults(NamedTuple):
    """`previous` is this scope's last answer, and `incumbent` the overall winner. For a plain search they are one."""

    gpu: Gpu
    problem: Problem
    failed: Collection[Variant]
    unfinished: Unfinished
    previous: Kernel | None
    incumbent: Kernel | None


def read_prior_results(db: Database, gpu: Gpu, problem: Problem, recipe: Recipe, nvrtc_version: str) -> PriorResults:
    store = Reader(db)
    winner = store.winner(gpu, problem)
    answer = store.answer(gpu, problem, recipe.scope) if recipe.scope else winner
    previous, incumbent = (store.kernel(found.best.digest) if found else None for found in (answer, winner))
    return PriorResults(
        gpu,
        problem,
        store.failures(gpu, problem, nvrtc_version),
        store.unfinished(gpu, problem, recipe.scope, nvrtc_version),
        previous,
        incumbent,
    )
