"""Copies into one database the runs of another that it lacks."""

from typing import Any, NamedTuple

from sqlite_utils import Database

from tuner._store.connection import transaction
from tuner._store.rows import Row

_CODE = ("source_zlib", "options", "cubin_zlib", "plan")
_TRIAL_COLUMNS = "family, config, template_hash, status, detail, registers, shared_bytes, spill_bytes, time_us, error"
# Times from different races do not compare, so of two winners the later stands, unless only the other had a cold L2.
_PRECEDENCE = """
SELECT json_extract(protocol, '$.l2') = 'cold', finished_at, uid
FROM finalists JOIN runs ON runs.id = run_id WHERE finalists.id = ?
"""


class Merged(NamedTuple):
    runs: int
    trials: int
    winners: int


def merge(target: Database, source: Database, origin: str) -> Merged:
    """Copies the source's runs in one transaction. `origin` is recorded in each copied run that has none yet."""
    with transaction(target):
        copier = _Copier(target, source, origin)
        trials = [copier.copy_run(run) for run in list(source.query("SELECT * FROM runs ORDER BY id"))]
        copier.copy_intervals()
        copier.copy_disqualifications()
        copier.copy_evidence()
        copied = [count for count in trials if count is not None]
        return Merged(len(copied), sum(copied), copier.copy_winners())


class _Copier:
    def __init__(self, target: Database, source: Database, origin: str) -> None:
        self._target, self._source, self._origin = target, source, origin
        self._runs: dict[int, int] = {}
        self._gpus = {
            row["id"]: self._find_or_add("gpus", row, ("name", "arch", "sm_count")) for row in self._all("gpus")
        }
        self._problems = {
            row["id"]: self._find_or_add("problems", row, tuple(row.keys() - {"id"})) for row in self._all("problems")
        }
        self._kernels = {row["id"]: self._copy_kernel(row) for row in self._all("kernels")}

    def copy_run(self, run: Row) -> int | None:
        """The count of trials added, or None if nothing was new. A run may have grown since it was last copied."""
        columns = {
            **run,
            "gpu_id": self._gpus[run["gpu_id"]],
            "problem_id": self._problems[run["problem_id"]],
            "search_id": run["search_id"] and self._runs[run["search_id"]],
            "origin": run["origin"] or self._origin,
        }
        known = next(self._target.query("SELECT * FROM runs WHERE uid = ?", [run["uid"]]), None)
        own = self._runs[run["id"]] = known["id"] if known else self._insert("runs", columns)
        if known and (known["finished_at"] or (not run["finished_at"] and run["search_s"] <= known["search_s"])):
            return None
        progress = run["finished_at"], run["search_s"], own
        self._target.execute("UPDATE runs SET finished_at = ?, search_s = ? WHERE id = ?", progress)
        dropped = self._target.execute("DELETE FROM trials WHERE run_id = ?", [own]).rowcount
        trials = self._source.execute(
            f"SELECT ?, {_TRIAL_COLUMNS} FROM trials WHERE run_id = ? ORDER BY id", [own, run["id"]]
        )
        insert = f"INSERT INTO trials (run_id, {_TRIAL_COLUMNS}) VALUES (?{', ?' * len(_TRIAL_COLUMNS.split())})"
        added: int = self._target.conn.executemany(insert, trials).rowcount - dropped
        for row in self._source.query("SELECT * FROM finalists WHERE run_id = ? ORDER BY id", [run["id"]]):
            self._insert("finalists", {**row, "run_id": own, "kernel_id": self._kernels[row["kernel_id"]]})
        for row in self._source.query("SELECT * FROM baselines WHERE run_id = ?", [run["id"]]):
            self._insert("baselines", {**row, "run_id": own})
        return added

    def copy_intervals(self) -> None:
        """Two copies of a range may have been finished apart, and then the target's intervals stay."""
        finished = {range_id for (range_id,) in self._target.execute("SELECT DISTINCT range_id FROM intervals")}
        for row in self._source.query("SELECT * FROM intervals JOIN finalists ON finalists.id = finalist_id"):
            if (range_id := self._runs[row["range_id"]]) not in finished:
                self._insert("intervals", {**row, "range_id": range_id, "finalist_id": self._finalist(row)})

    def copy_disqualifications(self) -> None:
        """A kernel that failed on a problem, as either database knows, wins it in neither."""
        for row in self._source.query("SELECT * FROM finalists WHERE disqualified"):
            self._target.execute("UPDATE finalists SET disqualified = 1 WHERE id = ?", [self._finalist(row)])
        self._target.execute("""
        UPDATE finalists SET disqualified = 1 WHERE id IN (
            SELECT same.id FROM finalists AS failed
            JOIN runs AS its ON its.id = failed.run_id
            JOIN runs AS other USING (gpu_id, problem_id)
            JOIN finalists AS same ON same.run_id = other.id AND same.kernel_id = failed.kernel_id
            WHERE failed.disqualified
        )""")
        self._target.execute("DELETE FROM winners WHERE finalist_id IN (SELECT id FROM finalists WHERE disqualified)")

    def copy_evidence(self) -> None:
        """Of two profiles of one kernel, or two probes of one instruction, the later stands."""
        ids = {"gpu_id": self._gpus, "problem_id": self._problems, "kernel_id": self._kernels}
        for table in ("profiles", "numerics"):
            key = self._target.table(table).pks
            where = " AND ".join(f"{name} = :{name}" for name in key)
            for row in self._source.query(f"SELECT * FROM {table} ORDER BY rowid"):
                own = {name: ids[name][value] if name in ids else value for name, value in row.items()}
                self._target.execute(f"DELETE FROM {table} WHERE {where} AND measured_at < :measured_at", own)
                if not self._target.execute(f"SELECT 1 FROM {table} WHERE {where}", own).fetchone():
                    self._insert(table, own)

    def copy_winners(self) -> int:
        changed = 0
        for row in self._source.query("SELECT * FROM winners JOIN finalists ON finalists.id = finalist_id"):
            key, theirs = (self._gpus[row["gpu_id"]], self._problems[row["problem_id"]]), self._finalist(row)
            ours = self._one("SELECT finalist_id FROM winners WHERE gpu_id = ? AND problem_id = ?", *key)
            sound = not self._one("SELECT disqualified FROM finalists WHERE id = ?", theirs)[0]
            if sound and (ours is None or self._one(_PRECEDENCE, theirs) > self._one(_PRECEDENCE, *ours)):
                self._target.execute("REPLACE INTO winners VALUES (?, ?, ?)", [*key, theirs])
                changed += 1
        return changed

    def _finalist(self, row: Row) -> int:
        key = self._runs[row["run_id"]], self._kernels[row["kernel_id"]]
        return int(self._one("SELECT id FROM finalists WHERE run_id = ? AND kernel_id = ?", *key)[0])

    def _copy_kernel(self, row: Row) -> int:
        own = self._find_or_add("kernels", row, ("digest",))
        if row["plan"] is not None:
            update = f"UPDATE kernels SET ({', '.join(_CODE)}) = (?, ?, ?, ?) WHERE id = ? AND plan IS NULL"
            self._target.execute(update, [*(row[name] for name in _CODE), own])
        return own

    def _all(self, table: str) -> list[Row]:
        return list(self._source.query(f"SELECT * FROM {table} ORDER BY id"))

    def _one(self, query: str, *parameters: Any) -> Any:
        return self._target.execute(query, parameters).fetchone()

    def _find_or_add(self, table: str, row: Row, key: tuple[str, ...]) -> int:
        names = [name for name in self._target.table(table).columns_dict if name in key]
        where = " AND ".join(f"{name} = ?" for name in names)
        found = self._one(f"SELECT id FROM {table} WHERE {where}", *(row[name] for name in names))
        return int(found[0]) if found else self._insert(table, row)

    def _insert(self, table: str, row: Row) -> int:
        """Column names come from the target, for the source is only data."""
        names = [name for name in self._target.table(table).columns_dict if name != "id"]
        insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        return int(self._target.execute(insert, [row[name] for name in names]).lastrowid or 0)
