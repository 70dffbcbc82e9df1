"""Records runs. Each method is one transaction, so a killed process leaves whole batches or nothing."""

import contextlib
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.errors import TunerError
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.ranges import Choice
from tuner._core.results import Baseline, Protocol, Result, Timing, Toolchain, Trial
from tuner._store import rows
from tuner._store.connection import transaction
from tuner._store.reader import Reader, Scope


@dataclass(frozen=True)
class Run:
    """A search, or with `search_id` a fresh timing of that search's winner.

    With `first_m` it tunes a range that ends at the problem's M, and each of its races has it as their search.
    """

    gpu: Gpu
    problem: Problem
    scope: Scope
    seed: int
    toolchain: Toolchain
    protocol: Protocol
    operand_sets: int
    pruned: Mapping[str, int]
    search_id: int | None = None
    first_m: int | None = None


class Standing(NamedTuple):
    kernel: Kernel
    timing: Timing
    error: float
    in_scope: bool = True
    margin: float | None = None


class Confirmation(NamedTuple):
    """A search's winner beside cuBLASLt, in a race that played no part in choosing it."""

    protocol: Protocol
    standing: Standing
    baseline: Baseline | None


class Writer(Reader):
    def begin(self, run: Run, uid: str | None = None) -> "Recorder":
        """With the `uid` of an unfinished run, it goes on with that."""
        with transaction(self._db):
            return _begin(self._db, run, uid)

    def begin_retune(self, workload: str) -> int:
        """The last run from before this workload's retune, which may have begun earlier and been interrupted."""
        with transaction(self._db):
            self._db.execute("INSERT OR IGNORE INTO retunes SELECT ?, coalesce(max(id), 0) FROM runs", [workload])
            return int(self._db.table("retunes").get(workload)["last_run_id"])

    def end_retune(self, workload: str) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM retunes WHERE workload = ?", [workload])


class Recorder(Reader):
    """Writes what one run finds."""

    def __init__(self, db: Database, run: Run, run_id: int, key: Mapping[str, int]) -> None:
        super().__init__(db)
        self.id = run_id
        self._run, self._ids = run, key
        self._uid = self._row("runs", run_id)["uid"]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """SQLite gives the id of a deleted run to the next one, so the uid is what identifies this."""
        with transaction(self._db):
            if not self._rows("SELECT 1 FROM runs WHERE uid = ?", self._uid):
                raise _pruned_meanwhile(self._run)
            yield

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None:
        with self._transaction():
            self._db.table("trials").insert_all({"run_id": self.id, **rows.trial_row(trial)} for trial in trials)
            self._db.table("runs").update(self.id, {"search_s": search_s})

    def disqualify(self, digest: str, trial: Trial) -> None:
        """Records a fault in a kernel that had passed before, and takes away whatever it had won."""
        of_this_key = "SELECT id FROM runs WHERE gpu_id = :gpu_id AND problem_id = :problem_id"
        with self._transaction():
            self._db.execute(
                "DELETE FROM trials WHERE (run_id, family, config, template_hash) = (?, ?, ?, ?)",
                [self.id, *rows.variant_row(trial.variant).values()],
            )
            _insert(self._db, "trials", {"run_id": self.id, **rows.trial_row(trial)})
            self._db.execute(
                f"""UPDATE finalists SET disqualified = 1
                WHERE run_id IN ({of_this_key}) AND kernel_id = (SELECT id FROM kernels WHERE digest = :digest)""",
                {**self._ids, "digest": digest},
            )
            self._db.execute("DELETE FROM winners WHERE finalist_id IN (SELECT id FROM finalists WHERE disqualified)")

    def finish(
        self, standings: Sequence[Standing], baseline: Baseline | None, confirmation: Confirmation | None = None
    ) -> Result:
        """`standings` is fastest first, and has at least one kernel in scope; the result is the first such."""
        with self._transaction():
            best = next(index for index, standing in enumerate(standings) if standing.in_scope)
            finalist_id = self._add_race(standings, baseline)[best]
            self._keep_code(standings[best].kernel)
            if confirmation:
                timing = replace(self._run, protocol=confirmation.protocol, pruned={}, search_id=self.id)
                (finalist_id,) = _begin(self._db, timing)._add_race([confirmation.standing], confirmation.baseline)
            if self._takes_over(best == 0, {standing.kernel.digest for standing in standings}):
                self._db.table("winners").insert({**self._ids, "finalist_id": finalist_id}, replace=True)
            return self._result(finalist_id)

    def finish_sample(self, standings: Sequence[Standing], baseline: Baseline | None) -> None:
        """Ends one race of a range, which makes no winner."""
        with self._transaction():
            self._add_race(standings, baseline)

    def finish_range(self, choices: Sequence[Choice], kernels: Sequence[Kernel]) -> None:
        """`kernels` are those of the choices' samples."""
        latest = """
        SELECT max(finalists.id) FROM runs JOIN problems ON problems.id = problem_id
        JOIN finalists ON run_id = runs.id JOIN kernels ON kernels.id = kernel_id
        WHERE search_id = ? AND m = ? AND digest = ?
        """
        with self._transaction():
            self._db.execute("DELETE FROM intervals WHERE range_id = ?", [self.id])  # of a process that raced this one
            for interval, sample in choices:
                (finalist_id,) = self._db.execute(latest, [self.id, sample.m, sample.digest]).fetchone()
                _insert(self._db, "intervals", {"range_id": self.id, **interval._asdict(), "finalist_id": finalist_id})
            for kernel in kernels:
                self._keep_code(kernel)
            self._db.table("runs").update(self.id, {"finished_at": rows.now()})

    def _add_race(self, standings: Sequence[Standing], baseline: Baseline | None) -> list[int]:
        if baseline:
            _insert(self._db, "baselines", {"run_id": self.id, **rows.baseline_row(baseline)})
        self._db.table("runs").update(self.id, {"finished_at": rows.now()})
        return [self._add_finalist(standing) for standing in standings]

    def _keep_code(self, kernel: Kernel) -> None:
        self._db.table("kernels").update(self._kernel_id(kernel), rows.code_row(kernel))

    def _takes_over(self, came_first: bool, raced: Collection[str]) -> bool:
        """A restricted run must beat the winner in a race: times from different races do not compare."""
        holder = self.winner(self._run.gpu, self._run.problem)
        if holder is None or not self._run.scope:
            return True
        if holder.protocol.l2 != self._run.protocol.l2:
            return self._run.protocol.l2 == "cold"
        return came_first and holder.best.digest in raced

    def _kernel_id(self, kernel: Kernel) -> int:
        return _find_or_add(self._db, "kernels", {"digest": kernel.digest}, rows.kernel_row(kernel))

    def _add_finalist(self, standing: Standing) -> int:
        columns = {"run_id": self.id, "kernel_id": self._kernel_id(standing.kernel), "in_scope": standing.in_scope}
        figures = {"error": standing.error, "margin": standing.margin} | rows.timing_row(standing.timing)
        return _insert(self._db, "finalists", columns | figures)


def _begin(db: Database, run: Run, uid: str | None = None) -> Recorder:
    key = {
        "gpu_id": _find_or_add(db, "gpus", rows.gpu_key(run.gpu), rows.gpu_properties(run.gpu)),
        "problem_id": _find_or_add(db, "problems", asdict(run.problem), {}),
    }
    if resumed := db.execute("SELECT id FROM runs WHERE uid = ?", [uid]).fetchone():
        return Recorder(db, run, resumed[0], key)
    if uid:
        raise _pruned_meanwhile(run)
    columns = {
        **key,
        **asdict(run.toolchain),
        **{name: getattr(run, name) for name in ("search_id", "first_m", "seed", "operand_sets")},
        "scope": rows.to_json(run.scope),
        "uid": uuid.uuid4().hex,
        "started_at": rows.now(),
        "protocol": rows.to_json(asdict(run.protocol)),
        "pruned": rows.to_json(dict(run.pruned)),
    }
    return Recorder(db, run, _insert(db, "runs", columns), key)


def _pruned_meanwhile(run: Run) -> TunerError:
    return TunerError(f"The run for {run.problem} was pruned while it was stopped. Run the same command again.")


def _insert(db: Database, table: str, columns: rows.Row) -> int:
    row_id = db.table(table).insert(dict(columns)).last_rowid
    assert row_id is not None
    return row_id


def _find_or_add(db: Database, table: str, key: rows.Row, others: rows.Row) -> int:
    return int(db.table(table).lookup(dict(key), dict(others)))
