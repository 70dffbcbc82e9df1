"""What was read from the hardware outside any run: profiles of kernels, and how a GPU's instructions add."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from sqlite_utils import Database

from tuner._core.entry import Entry
from tuner._core.files import data_path
from tuner._core.hardware import Gpu
from tuner._core.results import Profile, Result
from tuner._core.summation import Arithmetic
from tuner._store import rows
from tuner._store.connection import reading, transaction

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


def with_arithmetic(db: Database, entries: Iterable[Entry]) -> list[Entry]:
    """Gives each entry the findings for its kernel's instruction: this database's, or else those that are shipped."""
    known = shipped_numerics() | _by_architecture(db)
    return [
        replace(x, arithmetic=known.get((x.arch, x.kernel.summation.instruction))) if x.kernel.summation else x
        for x in entries
    ]


@functools.cache
def shipped_numerics() -> dict[tuple[str, str], Arithmetic]:
    """Returns the findings by architecture and instruction."""
    with reading(data_path("tuning.db")) as db:
        return _by_architecture(db)


def _by_architecture(db: Database) -> dict[tuple[str, str], Arithmetic]:
    found = db.query("SELECT arch, numerics.* FROM numerics JOIN gpus ON gpus.id = gpu_id ORDER BY measured_at")
    return {(row["arch"], row["instruction"]): _arithmetic(row) for row in found}


def _arithmetic(row: rows.Row) -> Arithmetic:
    flags = {name: bool(row[name]) for name in ("subnormal_inputs", "subnormal_sums") if row[name] is not None}
    return Arithmetic(**rows.columns(Arithmetic, {**row, **flags}))
