"""What was read from the hardware outside any run: profiles of kernels, and how a GPU's instructions add."""

from collections.abc import Sequence
from dataclasses import asdict

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.results import Profile, Result
from tuner._core.summation import Arithmetic
from tuner._store import rows
from tuner._store.connection import transaction

_KEY = """
SELECT gpu_id, problem_id, kernels.id AS kernel_id FROM runs, kernels WHERE runs.id = :run AND digest = :digest
"""


def store_profile(db: Database, result: Result, profile: Profile) -> None:
    """Replaces any earlier one of that kernel on that problem and GPU."""
    with transaction(db):
        for key in db.query(_KEY, {"run": result.run_id, "digest": result.best.digest}):
            db.table("profiles").insert({**key, "measured_at": rows.now(), **asdict(profile)}, replace=True)


def stored_profile(db: Database, result: Result) -> tuple[Profile, str] | None:
    """Returns the winner's stored profile, with the time at which it was taken."""
    query = f"SELECT * FROM profiles NATURAL JOIN ({_KEY})"
    row = next(db.query(query, {"run": result.run_id, "digest": result.best.digest}), None)
    return (Profile(**rows.columns(Profile, row)), row["measured_at"]) if row else None


def store_numerics(db: Database, gpu: Gpu, findings: Sequence[Arithmetic], driver_version: str) -> None:
    with transaction(db):
        gpu_id = db.table("gpus").lookup(rows.gpu_key(gpu), rows.gpu_properties(gpu))
        conditions = {"gpu_id": gpu_id, "measured_at": rows.now(), "driver_version": driver_version}
        db.table("numerics").insert_all((conditions | asdict(found) for found in findings), replace=True)


def stored_numerics(db: Database, gpu: Gpu) -> dict[str, Arithmetic]:
    """Returns what the probes found on this GPU, by instruction."""
    query = """
    SELECT numerics.* FROM numerics JOIN gpus ON gpus.id = gpu_id
    WHERE (name, arch, sm_count) = (:name, :arch, :sm_count) ORDER BY numerics.rowid
    """
    return {row["instruction"]: _arithmetic(row) for row in db.query(query, rows.gpu_key(gpu))}


def _arithmetic(row: rows.Row) -> Arithmetic:
    flags = {name: bool(row[name]) for name in ("subnormal_inputs", "subnormal_sums") if row[name] is not None}
    return Arithmetic(**rows.columns(Arithmetic, {**row, **flags}))
