"""Finds the runs that no answer needs any more, and deletes them."""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.ranges import Range, Task
from tuner._store import rows
from tuner._store.connection import transaction
from tuner._store.intervals import standing_intervals
from tuner._store.reader import Reader, Selector
from tuner._store.rows import HARMLESS, LISTED, Row

_RUNS = """
SELECT id, gpu_id, problem_id, scope, search_id, finished_at,
    EXISTS (SELECT 1 FROM finalists WHERE run_id = runs.id AND +id IN (SELECT finalist_id FROM winners)) AS has_winner,
    id IN (SELECT run_id FROM trials WHERE status NOT IN (?, ?, ?)) AS has_failures,
    finished_at IS NULL AND julianday('now') - julianday(started_at) - search_s / 86400 < ? AS may_be_live
FROM runs WHERE json_extract(scope, ?) IS NULL ORDER BY gpu_id, problem_id, id
"""
_RANGES = """
SELECT id, gpu_id, problem_id, first_m, scope, finished_at,
    finished_at IS NULL AND julianday('now') - julianday(
        (SELECT max(started_at) FROM runs AS race WHERE race.search_id = runs.id OR race.id = runs.id)
    ) < ? AS may_be_live
FROM runs WHERE first_m IS NOT NULL ORDER BY id
"""
# A search stores its elapsed time every second. An unfinished run that has been silent for this long has died.
_SILENT_DAYS = 1


class Surplus(NamedTuple):
    """What would go of one problem, or with `first_m` of one range, on one GPU."""

    gpu: Gpu
    problem: Problem
    run_ids: Sequence[int]
    trials: int
    winner: bool
    first_m: int | None = None

    @property
    def task(self) -> Task:
        return Range(self.first_m, self.problem) if self.first_m else self.problem


def find_surplus(db: Database, selects: Selector, *, everything: bool = False) -> list[Surplus]:
    """Finds the selected problems' superseded runs, or `everything`. A run that may still be going is kept."""
    keys, trials = Reader(db).keys(selects), dict(db.execute("SELECT run_id, count(*) FROM trials GROUP BY run_id"))
    found = []
    every_run = db.query(_RUNS, [*HARMLESS, _SILENT_DAYS, f"$.{rows.RANGE}"])
    for ids, group in itertools.groupby(every_run, lambda run: (run["gpu_id"], run["problem_id"])):
        if ids not in keys:
            continue
        runs = list(group)
        live = [run for run in runs if run["may_be_live"]]
        needed = _with_their_searches(live if everything else [*live, *_answers(runs)], runs)
        if spare := [run for run in runs if run["id"] not in needed]:
            counts = sum(trials.get(run["id"], 0) for run in spare), any(run["has_winner"] for run in spare)
            found.append(Surplus(*keys[ids], [run["id"] for run in spare], *counts))
    return found + list(_surplus_ranges(db, selects, trials, everything))


def _surplus_ranges(db: Database, selects: Selector, trials: Mapping[int, int], everything: bool) -> Iterator[Surplus]:
    """A range goes whole, once no interval of it stands and it is not the latest of its Ms and scope."""
    if not (ranges := list(db.query(_RANGES, [_SILENT_DAYS]))):
        return
    keys, standing = Reader(db).keys(), {stored.range_id for stored in standing_intervals(db)}
    same = operator.itemgetter("gpu_id", "problem_id", "first_m", "scope")
    latest = {(same(run), bool(run["finished_at"])): run["id"] for run in ranges}.values()
    needed = set() if everything else {*standing, *latest}
    for run in ranges:
        key = keys[run["gpu_id"], run["problem_id"]]
        if selects(*key, run["first_m"]) and run["id"] not in needed and not run["may_be_live"]:
            run_ids = [
                run["id"],
                *(row[0] for row in db.execute("SELECT id FROM runs WHERE search_id = ?", [run["id"]])),
            ]
            count = sum(trials.get(run_id, 0) for run_id in run_ids)
            yield Surplus(*key, run_ids, count, run["id"] in standing, run["first_m"])


def remove_surplus(db: Database, selects: Selector, *, everything: bool = False) -> list[Surplus]:
    """Looks under the lock, so that a result stored since a preview is safe."""
    # SQLite would scan `winners` and `runs` for each deleted row. `_delete` removes the rows that refer to it first.
    db.execute("PRAGMA foreign_keys = OFF")
    try:
        with transaction(db):
            if found := find_surplus(db, selects, everything=everything):
                _delete(db, [run_id for surplus in found for run_id in surplus.run_ids])
    finally:
        db.execute("PRAGMA foreign_keys = ON")
    if found:
        db.vacuum()
    return found


def _answers(runs: Sequence[Row]) -> Iterator[Row]:
    """Returns the runs behind the winner and each scope's answer, those that a rerun would resume, and any with a
    fault.
    """
    yield from (run for run in runs if run["has_winner"] or run["has_failures"])
    scopes: dict[str, list[Row]] = {}
    for run in runs:
        scopes.setdefault(run["scope"], []).append(run)
    for own in scopes.values():
        finished = [index for index, run in enumerate(own) if run["finished_at"]]
        last_search = max((index for index in finished if not own[index]["search_id"]), default=0)
        yield own[last_search]
        yield from own[max(finished, default=0) :]
        yield from (run for run in own[last_search:] if not run["finished_at"])


def _with_their_searches(wanted: Sequence[Row], runs: Sequence[Row]) -> set[int]:
    """The ids of these runs, of the searches whose winners they timed, and of the searches that those carried on."""
    needed = {run["id"] for run in wanted} | {run["search_id"] for run in wanted}
    carried_on: dict[str, bool] = {}
    for search in reversed([run for run in runs if not run["search_id"]]):
        if carried_on.get(search["scope"]) and not search["finished_at"]:
            needed.add(search["id"])
        carried_on[search["scope"]] = search["id"] in needed
    return needed


def _delete(db: Database, run_ids: Collection[int]) -> None:
    values = [rows.to_json(list(run_ids))]
    db.execute(f"DELETE FROM winners WHERE finalist_id IN (SELECT id FROM finalists WHERE run_id IN {LISTED})", values)
    db.execute(f"DELETE FROM intervals WHERE range_id IN {LISTED}", values)
    for table in ("trials", "finalists", "baselines"):
        db.execute(f"DELETE FROM {table} WHERE run_id IN {LISTED}", values)
    db.execute(f"DELETE FROM runs WHERE id IN {LISTED}", values)
    # SQLite reuses the ids of the last rows, and a retune takes any higher id for a new run.
    db.execute("UPDATE retunes SET last_run_id = min(last_run_id, (SELECT coalesce(max(id), 0) FROM runs))")
    raced = "SELECT gpu_id, problem_id, kernel_id FROM finalists JOIN runs ON runs.id = run_id"
    key = "gpu_id, problem_id, kernel_id"
    db.execute(f"DELETE FROM profiles WHERE ({key}) IN (SELECT {key} FROM profiles EXCEPT {raced})")
    for table, used in (
        ("kernels", "SELECT kernel_id FROM finalists"),
        ("problems", "SELECT problem_id FROM runs"),
        ("gpus", "SELECT gpu_id FROM runs UNION SELECT gpu_id FROM numerics"),
    ):
        db.execute(f"DELETE FROM {table} WHERE id NOT IN ({used})")
