"""Chooses the earlier searches that say most about a new one."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.errors import TunerError
from tuner._core.formats import SPARSE
from tuner._core.hardware import Gpu, Target
from tuner._core.problem import Problem
from tuner._core.results import Trial
from tuner._core.support import why_unsupported
from tuner._kernels.families import config_of
from tuner._kernels.families.config import Config
from tuner._kernels.pruning import estimate_config_us, reject_config
from tuner._store import connection
from tuner._store.history import History
from tuner._tuning.model import Point, Precedent

_NEIGHBOURS = 8
_TRIALS_EACH = 40
_TOO_FAR = 3.0


class Neighbour(NamedTuple):
    """`trials` is a sample, fastest first."""

    gpu: Gpu
    problem: Problem
    trials: Sequence[Trial]


def point(config: Config, estimate_us: float, problem: Problem) -> Point:
    return Point(config.mapping(problem), vars(config), config.tiling, estimate_us)


def read_neighbours(db: Database, shipped: Path | None, gpu: Gpu, problem: Problem, l2: str) -> list[Neighbour]:
    """Reads the nearest searches from the user's database and the shipped one, which is only advice: tuning goes on if
    it is unreadable.
    """
    own = History(db, gpu.arch, l2)
    found = nearest(own.keys, own.trials, gpu, problem)
    if shipped:
        with contextlib.suppress(TunerError), connection.reading(shipped) as other:
            history = History(other, gpu.arch, l2)
            found += nearest(set(history.keys) - set(own.keys), history.trials, gpu, problem)
    return sorted(found, key=lambda near: _distance(near.gpu, near.problem, gpu, problem))[:_NEIGHBOURS]


def nearest(
    keys: Iterable[tuple[Gpu, Problem]], trials: Callable[[Gpu, Problem], list[Trial]], gpu: Gpu, problem: Problem
) -> list[Neighbour]:
    distances = {key: _distance(*key, gpu, problem) for key in keys if not why_unsupported(key[1])}
    chosen = sorted(distances, key=lambda key: (distances[key], repr(key)))[:_NEIGHBOURS]
    return [Neighbour(*key, _sample(trials(*key))) for key in chosen if distances[key] < _TOO_FAR]


def precedents(neighbours: Iterable[Neighbour], gpu: Gpu, problem: Problem) -> list[Precedent]:
    """Leaves out the trials of configs that today's families would not offer."""
    found = []
    for near in neighbours:
        target = Target(near.gpu)
        points, times_us = [], []
        for trial in near.trials:
            if (config := config_of(trial.variant)) and not reject_config(config, near.problem, target):
                points.append(point(config, estimate_config_us(config, near.problem, target), near.problem))
                times_us.append(trial.time_us)
        if any(times_us):
            found.append(Precedent(_offset(near.gpu, near.problem, gpu, problem), points, times_us))
    return found


def _sample(trials: Sequence[Trial]) -> list[Trial]:
    """Picks trials from the fastest to the slowest, more densely among the fast."""
    ranked = sorted(trials, key=lambda trial: trial.time_us or math.inf)
    spare, last = max(0, len(ranked) - _TRIALS_EACH), _TRIALS_EACH - 1
    return [ranked[step + round(spare * (step / last) ** 2)] for step in range(len(ranked) - spare)]


def _place(gpu: Gpu, problem: Problem) -> list[float]:
    """Each coordinate is scaled by how fast a change in it makes times unalike. Past the caps, size matters little."""
    return [
        0.25 * math.log2(min(max(problem.m / (problem.experts or 1), 8), 4096)),
        0.15 * math.log2(min(problem.n, 16384)),
        0.07 * math.log2(min(problem.k, 8192)),
        0.15 * problem.a_mn_major,
        0.15 * problem.b_mn_major,
        *(0.5 * (ld * problem.element_bytes % 16 > 0) for ld in (problem.lda, problem.ldb)),
        0.5 * (problem.ldc * problem.out_bytes % 16 > 0),
        0.02 * (problem.dtype == "fp16"),
        1.0 * math.log2(problem.element_bytes),
        0.3 * math.log2(problem.out_bytes),
        _TOO_FAR * (problem.dtype == "fp32"),
        0.5 * problem.promotes,
        0.3 * (problem.scaling == "block"),
        0.1 * len(problem.terms),
        0.3 * math.log2(problem.batch),
        *(1.6 * (problem.weights == name) for name in ("int4", SPARSE)),
        1.6 * problem.is_packed,
        0.1 * problem.zero_points + 0.1 * math.log2(problem.group_size or 128),
        _TOO_FAR * bool(problem.experts),
        1.0 * math.log2(gpu.sm_count),
        0.3 * math.log2(gpu.memory_gbps),
    ]


def _offset(other_gpu: Gpu, other: Problem, gpu: Gpu, problem: Problem) -> list[float]:
    return [there - here for there, here in zip(_place(other_gpu, other), _place(gpu, problem), strict=True)]


def _distance(other_gpu: Gpu, other: Problem, gpu: Gpu, problem: Problem) -> float:
    return sum(map(abs, _offset(other_gpu, other, gpu, problem)))
