"""Questions about tuned ranges."""

from dataclasses import replace
from typing import NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.kernel import Variant
from tuner._core.problem import Problem
from tuner._core.ranges import Range, RangeResult, Sample
from tuner._core.results import Status, Trial
from tuner._store import rows
from tuner._store.intervals import invariant_layers, standing_intervals
from tuner._store.reader import Reader, Scope, Selector, everything
from tuner._store.rows import HARMLESS, Row

_RANGES = """
SELECT problems.*, runs.id AS run_id, uid, first_m, finished_at, nvrtc_version
FROM runs JOIN problems ON problems.id = problem_id
WHERE first_m IS NOT NULL AND gpu_id = ? AND scope = ? ORDER BY runs.id DESC
"""
_SAMPLES = """
SELECT problems.*, scope, family, config, template_hash, digest, finalists.time_us, margin,
    baselines.time_us AS cublaslt_us, heuristic_rank, algorithm, workspace_bytes, separate_pass
FROM runs JOIN problems ON problems.id = problem_id JOIN finalists ON finalists.run_id = runs.id
JOIN kernels ON kernels.id = kernel_id LEFT JOIN baselines ON baselines.run_id = runs.id
WHERE search_id = ? ORDER BY finalists.id
"""


def range_scope(scope: Scope) -> Scope:
    return {**scope, rows.RANGE: True}


class RangeProgress(NamedTuple):
    """What an interrupted range had done. `searched` has the Ms at which it had looked for kernels."""

    uid: str
    samples: list[Sample]
    searched: set[int]
    failed: set[Variant]


class RangeReader(Reader):
    def range_answer(self, gpu: Gpu, wanted: Range, scope: Scope) -> RangeResult | None:
        """Returns the latest finished range of this scope that has every wanted M, unless a kernel has failed since.

        One that is not deployed, because the layer has since become invariant or ceased to be, is no answer.
        """
        owner = invariant_layers(self._db).get((self._id_of("gpus", rows.gpu_key(gpu)) or 0, wanted.at(0)))
        found = self.stored_range(gpu, wanted, scope)
        return found if found and owner == (found.run_id if rows.INVARIANT in scope else None) else None

    def stored_range(self, gpu: Gpu, wanted: Range, scope: Scope) -> RangeResult | None:
        for row in self._ranges(gpu, scope):
            layer = rows.problem(row)
            has_all = row["first_m"] <= wanted.first_m and wanted.last_m <= layer.m and wanted.at(layer.m) == layer
            if row["finished_at"] and has_all:
                found = self.range_result(row["run_id"])
                count = self._db.table("intervals").count_where("range_id = ?", [found.run_id])
                return found if len(found.intervals) == count else None
        return None

    def range_progress(self, gpu: Gpu, wanted: Range, scope: Scope, nvrtc_version: str) -> RangeProgress | None:
        same = (row for row in self._ranges(gpu, scope) if Range(row["first_m"], rows.problem(row)) == wanted)
        if (latest := next(same, None)) is None or latest["finished_at"] or latest["nvrtc_version"] != nvrtc_version:
            return None
        query = """
        SELECT m FROM runs JOIN problems ON problems.id = problem_id
        WHERE search_id = ? AND finished_at IS NOT NULL AND EXISTS (SELECT 1 FROM trials WHERE run_id = runs.id)
        """
        run_id = latest["run_id"]
        searched = {row["m"] for row in self._rows(query, run_id)}
        return RangeProgress(latest["uid"], self._samples(run_id), searched, self._failed(run_id))

    def deployed_variants(self, gpu: Gpu, kind: Problem, scope: Scope) -> list[Variant]:
        """Returns the configs that this scope's ranges deploy for problems that differ from `kind` only in shape."""
        query = """
        SELECT family, config, template_hash FROM intervals JOIN finalists ON finalists.id = finalist_id
        JOIN kernels ON kernels.id = kernel_id WHERE range_id = ? AND backend = 'kernel' ORDER BY first_m
        """
        alike = (row for row in self._ranges(gpu, scope) if rows.problem(row).kind == kind.kind)
        return list(dict.fromkeys(rows.variant(found) for row in alike for found in self._rows(query, row["run_id"])))

    def range_results(self, selects: Selector = everything) -> list[RangeResult]:
        """Returns the selected ranges of which any interval stands."""
        range_ids = dict.fromkeys(stored.range_id for stored in standing_intervals(self._db))
        return [self.range_result(run_id) for run_id in range_ids if self._is_selected(run_id, selects)]

    def range_result(self, run_id: int) -> RangeResult:
        query = """
        SELECT intervals.* FROM intervals JOIN finalists ON finalists.id = finalist_id
        WHERE range_id = ? AND NOT disqualified ORDER BY first_m
        """
        intervals = [
            replace(self._result(row["finalist_id"], searches=False), interval=rows.interval(row))
            for row in self._rows(query, run_id)
        ]
        return RangeResult(*self._range_key(run_id), intervals, self._samples(run_id), run_id)

    def failed_trials(self, run_id: int) -> list[Trial]:
        """Returns the failures of a search, or of a range at all of its Ms."""
        query = """
        SELECT * FROM trials WHERE run_id IN (SELECT id FROM runs WHERE ? IN (id, search_id)) AND status NOT IN (?, ?)
        ORDER BY id
        """
        return list(map(rows.trial, self._rows(query, run_id, Status.OK.value, Status.PRUNED.value)))

    def _is_selected(self, run_id: int, selects: Selector) -> bool:
        gpu, tuned = self._range_key(run_id)
        return selects(gpu, tuned.largest, tuned.first_m)

    def _range_key(self, run_id: int) -> tuple[Gpu, Range]:
        run = self._row("runs", run_id)
        largest = rows.problem(self._row("problems", run["problem_id"]))
        return rows.gpu(self._row("gpus", run["gpu_id"])), Range(run["first_m"], largest)

    def _ranges(self, gpu: Gpu, scope: Scope) -> list[Row]:
        return self._rows(_RANGES, self._id_of("gpus", rows.gpu_key(gpu)), rows.to_json(range_scope(scope)))

    def _samples(self, run_id: int) -> list[Sample]:
        """Leaves out a kernel that has failed at any M of the range."""
        failed = self._failed(run_id)
        return [_sample(row) for row in self._rows(_SAMPLES, run_id) if rows.variant(row) not in failed]

    def _failed(self, run_id: int) -> set[Variant]:
        return {trial.variant for trial in self.failed_trials(run_id) if trial.status not in HARMLESS}


def _sample(row: Row) -> Sample:
    is_optional = row["cublaslt_us"] is not None and rows.pick(row).serves_any_m(rows.problem(row))
    is_optional = is_optional and not rows.is_invariant(row)
    figures = row["time_us"], row["cublaslt_us"], row["margin"]
    return Sample(row["m"], rows.variant(row), row["digest"], *figures, is_optional)
