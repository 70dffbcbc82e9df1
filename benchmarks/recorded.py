"""Reads the screening times that a database's searches recorded."""

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.problem import Problem
from tuner._core.results import Status
from tuner._kernels.families import config_of
from tuner._kernels.families.config import Config
from tuner._store import rows

_TRIALS = """
SELECT trials.*, gpu_id, problem_id FROM trials JOIN runs ON runs.id = run_id JOIN gpus ON gpus.id = gpu_id
WHERE arch = ? AND search_id IS NULL AND json_extract(protocol, '$.l2') = 'cold' AND status IN (?, ?)
ORDER BY problem_id, trials.id
"""


def recorded_times(db: Database, arch: str) -> dict[tuple[Gpu, Problem], dict[Config, float | None]]:
    """Returns each config's latest time with a cold L2, or None if it was pruned after compiling."""
    gpus = {row["id"]: rows.gpu(row) for row in db.query("SELECT * FROM gpus")}
    problems = {row["id"]: rows.problem(row) for row in db.query("SELECT * FROM problems")}
    times: dict[tuple[Gpu, Problem], dict[Config, float | None]] = {}
    for row in db.query(_TRIALS, [arch, Status.OK.value, Status.PRUNED.value]):
        if config := config_of(rows.variant(row)):
            times.setdefault((gpus[row["gpu_id"]], problems[row["problem_id"]]), {})[config] = row["time_us"]
    return times
