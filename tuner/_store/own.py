"""Reads the database as if one kernel of the user's own had won wherever it was tuned."""

import json
from collections.abc import Collection

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Result, Trial
from tuner._store import rows
from tuner._store.intervals import Layer, StoredInterval, standing_intervals
from tuner._store.reader import Reader, Scope

# The oldest run comes first, and within a run the slowest.
_ANSWERS = f"""
SELECT gpu_id, problem_id, finalists.id, disqualified FROM runs JOIN finalists ON run_id = runs.id
WHERE in_scope AND scope IN {rows.LISTED} AND json_extract(scope, '$.{rows.RANGE}') IS NULL
ORDER BY runs.id, time_us DESC
"""


class OwnReader(Reader):
    """It takes the latest results of the searches whose scopes include `wanted`."""

    def __init__(self, db: Database, wanted: Scope) -> None:
        super().__init__(db)
        scopes = (scope for (scope,) in db.execute("SELECT DISTINCT scope FROM runs"))
        self._scopes = [scope for scope in scopes if wanted.items() <= json.loads(scope).items()]

    @property
    def has_results(self) -> bool:
        return bool(self._winner_ids() or self._intervals())

    def winner(self, gpu: Gpu, problem: Problem) -> Result | None:
        gpu_id, problem_id = self._key(gpu, problem)
        finalist_id = self._winner_ids().get((gpu_id or 0, problem_id or 0))
        return self._result(finalist_id) if finalist_id else None

    def trials(self, run_id: int) -> list[Trial]:
        return super().trials(run_id) if self._row("runs", run_id)["scope"] in self._scopes else []

    def _winner_ids(self) -> dict[tuple[int, int], int]:
        latest = {(row[0], row[1]): row[2:] for row in self._db.execute(_ANSWERS, [rows.to_json(self._scopes)])}
        return {ids: finalist_id for ids, (finalist_id, has_failed) in latest.items() if not has_failed}

    def _invariant_layers(self) -> Collection[Layer]:
        return ()

    def _intervals(self) -> list[StoredInterval]:
        return standing_intervals(self._db, self._scopes)
