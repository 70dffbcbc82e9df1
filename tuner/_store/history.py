"""The screening times of earlier searches, from which a new one learns."""

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Status, Trial
from tuner._store import rows

_WITH_L2 = "search_id IS NULL AND json_extract(protocol, '$.l2') = :l2"


class History:
    """Reads the trials of the searches on one architecture with one L2 mode, whatever their scope."""

    def __init__(self, db: Database, arch: str, l2: str) -> None:
        self._db, self._l2 = db, l2
        gpus = {row["id"]: rows.gpu(row) for row in db.query("SELECT * FROM gpus WHERE arch = ?", [arch])}
        query = f"""
        SELECT DISTINCT gpu_id, problems.* FROM runs JOIN problems ON problems.id = problem_id
        WHERE {_WITH_L2} AND EXISTS (SELECT 1 FROM trials WHERE run_id = runs.id AND status = :ok) ORDER BY problem_id
        """
        self._ids = {
            (gpus[row["gpu_id"]], rows.problem(row)): {"gpu": row["gpu_id"], "problem": row["id"]}
            for row in db.query(query, {"l2": l2, "ok": Status.OK.value})
            if row["gpu_id"] in gpus
        }

    @property
    def keys(self) -> list[tuple[Gpu, Problem]]:
        return list(self._ids)

    def trials(self, gpu: Gpu, problem: Problem) -> list[Trial]:
        """The latest of each config that was timed or pruned. A failure may be a template's that is since mended."""
        query = f"""
        SELECT trials.*, max(trials.id) FROM trials JOIN runs ON runs.id = run_id
        WHERE gpu_id = :gpu AND problem_id = :problem AND {_WITH_L2} AND status IN (:ok, :pruned)
        GROUP BY family, config
        """
        values = self._ids[gpu, problem] | {"l2": self._l2, "ok": Status.OK.value, "pruned": Status.PRUNED.value}
        return list(map(rows.trial, self._db.query(query, values)))
