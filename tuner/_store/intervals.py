"""Which range's intervals stand, where several ranges of one layer overlap."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from sqlite_utils import Database

from tuner._core.problem import Problem
from tuner._core.results import Interval
from tuner._store import rows

# In order of precedence: a cold L2, then an unrestricted search, then the latest.
_INTERVALS = """
SELECT problems.*, whole.gpu_id, whole.scope, range_id, finalist_id, intervals.first_m, last_m, backend
FROM intervals JOIN runs AS whole ON whole.id = range_id JOIN finalists ON finalists.id = finalist_id
JOIN runs AS race ON race.id = finalists.run_id JOIN problems ON problems.id = race.problem_id
WHERE NOT disqualified AND (:scopes IS NULL OR whole.scope IN (SELECT value FROM json_each(:scopes)))
ORDER BY json_extract(whole.protocol, '$.l2') != 'cold', whole.scope != :plain, whole.finished_at DESC, whole.id DESC,
    intervals.first_m
"""
_FINISHED_RANGES = """
SELECT problems.*, gpu_id, scope, runs.id AS range_id FROM runs JOIN problems ON problems.id = problem_id
WHERE first_m IS NOT NULL AND finished_at IS NOT NULL ORDER BY finished_at, runs.id
"""
# A GPU's id, and a problem whose M is zero.
Layer: TypeAlias = tuple[int, Problem]


class StoredInterval(NamedTuple):
    """`ids` are those of the GPU and of `problem`, which has the M of the finalist's race."""

    ids: tuple[int, int]
    problem: Problem
    range_id: int
    finalist_id: int
    interval: Interval


def invariant_layers(db: Database) -> dict[Layer, int]:
    """Returns the layers whose latest range is invariant, with its id. It is all that such a layer deploys."""
    latest = {(row["gpu_id"], replace(rows.problem(row), m=0)): row for row in db.query(_FINISHED_RANGES)}
    return {layer: row["range_id"] for layer, row in latest.items() if rows.is_invariant(row)}


def standing_intervals(
    db: Database, scopes: list[str] | None = None, *, ordinary: bool = False
) -> list[StoredInterval]:
    """Returns every interval, less the Ms that a range of higher precedence has.

    `scopes` limits the ranges. With those or with `ordinary`, it is as if none were invariant.
    """
    layers: dict[Layer, list[StoredInterval]] = {}
    owners = {} if ordinary or scopes is not None else invariant_layers(db)
    values = {"plain": rows.to_json({rows.RANGE: True}), "scopes": None if scopes is None else rows.to_json(scopes)}
    for row in db.query(_INTERVALS, values):
        problem, ids = rows.problem(row), (row["gpu_id"], row["id"])
        layer = row["gpu_id"], replace(problem, m=0)
        if owners.get(layer) != (row["range_id"] if rows.is_invariant(row) else None):
            continue
        taken = layers.setdefault(layer, [])
        parts = [rows.interval(row)]
        for other in taken:
            parts = [rest for part in parts for rest in _without(part, other.interval)]
        taken += (StoredInterval(ids, problem, row["range_id"], row["finalist_id"], part) for part in parts)
    return [stored for taken in layers.values() for stored in sorted(taken, key=lambda stored: stored.interval)]


def _without(interval: Interval, other: Interval) -> list[Interval]:
    if other.last_m < interval.first_m or interval.last_m < other.first_m:
        return [interval]
    sides = interval._replace(last_m=other.first_m - 1), interval._replace(first_m=other.last_m + 1)
    return [side for side in sides if side.first_m <= side.last_m]
