"""Finds the runs that no answer needs any more, and deletes them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sqlite_utils import Database

from tuner._hardware import Gpu
from tuner._problem import Problem
from tuner._store import rows
from tuner._store.connection import transaction
from tuner._store.reader import Reader, Selector
from tuner._store.rows import HARMLESS, LISTED, Row

_RUNS = """
SELECT runs.*, (SELECT count(*) FROM trials WHERE run_id = runs.id) AS trials,
    EXISTS (SELECT 1 FROM trials WHERE run_id = runs.id AND status NOT IN (?, ?, ?)) AS has_failures,
    EXISTS (SELECT 1 FROM finalists WHERE run_id = runs.id AND id IN (SELECT finalist_id FROM winners)) AS has_winner
FROM runs ORDER BY gpu_id, problem_id, id
"""


class Surplus(NamedTuple):
    """What would go of one problem on one GPU."""

    gpu: Gpu
    problem: Problem
    run_ids: Sequence[int]
    trials: int
    winner: bool


def find_surplus(db: Database, selects: Selector, *, everything: bool = False) -> list[Surplus]:
    """Of the selected problems: their superseded runs, or `everything`."""
    keys = Reader(db).keys(selects)
    found = []
    for ids, group in itertools.groupby(db.query(_RUNS, HARMLESS), lambda r: (r["gpu_id"], r["problem_id"])):
        runs = list(group)
        needed = set() if everything else set(_needed(runs))
        spare = [run for run in runs if run["id"] not in needed]
        if spare and ids in keys:
            counts = sum(run["trials"] for run in spare), any(run["has_winner"] for run in spare)
            found.append(Surplus(*keys[ids], [run["id"] for run in spare], *counts))
    return found


def remove_surplus(db: Database, selects: Selector, *, everything: bool = False) -> list[Surplus]:
    """Looks again under the lock, so that a result stored since a preview is safe."""
    with transaction(db):
        found = find_surplus(db, selects, everything=everything)
        _delete(db, [run_id for surplus in found for run_id in surplus.run_ids])
    if found:
        db.vacuum()
    return found


def _needed(runs: Sequence[Row]) -> Iterator[int]:
    """Those behind the winner and each scope's answer, those that a rerun would resume, and any with a fault."""
    anchors = [run for run in runs if run["has_winner"] or run["has_failures"]]
    for scope in {run["scope"] for run in runs}:
        own = [run for run in runs if run["scope"] == scope]
        last = max((index for index, run in enumerate(own) if run["finished_at"]), default=0)
        last_search = max((i for i, run in enumerate(own) if run["finished_at"] and not run["search_id"]), default=0)
        anchors += [own[last_search], *own[last:], *(run for run in own[last_search:] if not run["finished_at"])]
    by_id = {run["id"]: run for run in runs}
    for run in anchors:
        search = by_id[run["search_id"] or run["id"]]
        earlier = [r for r in runs if r["scope"] == search["scope"] and r["id"] < search["id"] and not r["search_id"]]
        carried_on = itertools.takewhile(lambda r: not r["finished_at"], reversed(earlier))
        yield from (r["id"] for r in (run, search, *carried_on))


def _delete(db: Database, run_ids: Collection[int]) -> None:
    values = [rows.to_json(list(run_ids))]
    db.execute(f"DELETE FROM winners WHERE finalist_id IN (SELECT id FROM finalists WHERE run_id IN {LISTED})", values)
    for table in ("trials", "finalists", "baselines"):
        db.execute(f"DELETE FROM {table} WHERE run_id IN {LISTED}", values)
    db.execute(f"DELETE FROM runs WHERE id IN {LISTED}", values)
    # SQLite reuses the ids of the last rows, and a retune takes any higher id for a new run.
    db.execute("UPDATE retunes SET last_run_id = min(last_run_id, (SELECT coalesce(max(id), 0) FROM runs))")
    raced = "SELECT gpu_id, problem_id, kernel_id FROM finalists JOIN runs ON runs.id = run_id"
    db.execute(f"DELETE FROM profiles WHERE (gpu_id, problem_id, kernel_id) NOT IN ({raced})")
    for table, used in (
        ("kernels", "SELECT kernel_id FROM finalists"),
        ("problems", "SELECT problem_id FROM runs"),
        ("gpus", "SELECT gpu_id FROM runs UNION SELECT gpu_id FROM numerics"),
    ):
        db.execute(f"DELETE FROM {table} WHERE id NOT IN ({used})")
