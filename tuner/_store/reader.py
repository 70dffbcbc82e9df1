"""Questions put to the database."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeAlias

from sqlite_utils import Database

from tuner._core.card import Card
from tuner._core.entry import Entry, Listing
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel, Variant
from tuner._core.problem import Problem
from tuner._core.results import Interval, Result, SearchSummary, Status, Trial
from tuner._store import rows
from tuner._store.intervals import Layer, StoredInterval, invariant_layers, standing_intervals
from tuner._store.rows import HARMLESS, LISTED, Row

# How a search differed from a plain one: its families, space, templates, limits or L2 mode. Empty if in no way.
Scope: TypeAlias = Mapping[str, Any]

_FINALISTS = """
SELECT finalists.*, digest, family, config, template_hash, nvrtc_version, registers, shared_bytes, spill_bytes
FROM finalists JOIN kernels ON kernels.id = kernel_id
"""

# Whether a GPU and a problem are wanted at any M from the number given up to the problem's own.
Selector: TypeAlias = Callable[[Gpu, Problem, int], bool]


def everything(gpu: Gpu, problem: Problem, first_m: int) -> bool:
    return True


def _is_among(layers: Collection[Layer], gpu_id: int, problem: Problem) -> bool:
    return bool(layers) and (gpu_id, replace(problem, m=0)) in layers


class Headline(NamedTuple):
    """Enough of a winner or an interval to filter and sort by, and much quicker to read."""

    finalist_id: int
    interval: Interval | None
    gpu: Gpu
    problem: Problem
    family: str
    digest: str
    time_us: float
    cublaslt_us: float | None
    measured_at: str


class TrialLog(NamedTuple):
    """The trials of every run of one problem, oldest first, and what its latest search pruned before compiling."""

    gpu: Gpu
    problem: Problem
    trials: list[Trial]
    pruned: dict[str, int]


class Unfinished(NamedTuple):
    """What interrupted searches had done."""

    trials: list[Trial]
    search_s: float


class Reader:
    def __init__(self, db: Database) -> None:
        self._db = db

    def gpus(self) -> list[Gpu]:
        return [rows.gpu(row) for row in self._rows("SELECT * FROM gpus ORDER BY name, sm_count")]

    def keys(self, selects: Selector = everything) -> dict[tuple[int, int], tuple[Gpu, Problem]]:
        """Returns each GPU and problem that has a run, by their ids, in the order in which they are listed."""
        gpus = {row["id"]: rows.gpu(row) for row in self._rows("SELECT * FROM gpus")}
        query = """
        SELECT gpu_id, problems.* FROM (SELECT DISTINCT problem_id, gpu_id FROM runs)
        JOIN gpus ON gpus.id = gpu_id JOIN problems ON problems.id = problem_id
        ORDER BY name, sm_count, dtype, layout, out_dtype, acc_dtype, scaling, epilogue, batch,
            experts, weights, group_size, zero_points, prologue, n, k, m
        """
        keys = {(row["gpu_id"], row["id"]): (gpus[row["gpu_id"]], rows.problem(row)) for row in self._rows(query)}
        return {ids: key for ids, key in keys.items() if selects(*key, key[1].m)}

    def headlines(self, selects: Selector = everything) -> list[Headline]:
        """Returns the selected winners and standing intervals."""
        holders: dict[tuple[int, int], list[tuple[int, Interval | None]]] = {
            ids: [(finalist_id, None)] for ids, finalist_id in self._winner_ids().items()
        }
        for stored in self._intervals():
            holders.setdefault(stored.ids, []).append((stored.finalist_id, stored.interval))
        query = f"""
        SELECT finalists.id, family, digest, finalists.time_us, baselines.time_us, finished_at
        FROM finalists JOIN kernels ON kernels.id = kernel_id JOIN runs ON runs.id = finalists.run_id
        LEFT JOIN baselines ON baselines.run_id = runs.id WHERE finalists.id IN {LISTED}
        """
        finalist_ids = rows.to_json([finalist_id for held in holders.values() for finalist_id, _ in held])
        figures = {row[0]: row[1:] for row in self._db.execute(query, [finalist_ids])}
        invariant = self._invariant_layers()
        return [
            Headline(finalist_id, interval, gpu, problem, *figures[finalist_id])
            for ids, (gpu, problem) in self.keys().items()
            for finalist_id, interval in holders.get(ids, ())
            if (
                selects(gpu, replace(problem, m=interval.last_m), interval.first_m)
                if interval
                else selects(gpu, problem, problem.m) and not _is_among(invariant, ids[0], problem)
            )
        ]

    def winners(self, selects: Selector = everything, *, searches: bool = True) -> list[Result]:
        """Returns the selected winners of single shapes.

        Without `searches` it is much quicker, and says nothing of trials or runners-up.
        """
        return self.results_of([line for line in self.headlines(selects) if not line.interval], searches=searches)

    def listings(self, problems: Iterable[Problem], *, ordinary: bool = False) -> list[Listing]:
        """The winners and intervals with the N and K of one of `problems`. Each is read only when it is opened.

        With `ordinary`, it is as if no range were invariant.
        """
        invariant = {} if ordinary else invariant_layers(self._db)
        query = f"""
        SELECT gpu_id, finalist_id, problems.* FROM winners JOIN problems ON problems.id = problem_id
        WHERE n || 'x' || k IN {LISTED}
        """
        sizes = {f"{problem.n}x{problem.k}" for problem in problems}
        cards = {row["id"]: Card.of(rows.gpu(row)) for row in self._rows("SELECT * FROM gpus")}

        def listing(gpu_id: int, problem: Problem, finalist_id: int, interval: Interval | None = None) -> Listing:
            @functools.cache
            def entry() -> Entry:
                result = replace(self._result(finalist_id, searches=False), interval=interval)
                return Entry.of(result, self.kernel(result.best.digest))

            span = (interval.first_m, interval.last_m) if interval else None
            return Listing(cards[gpu_id], problem, entry, span, _is_among(invariant, gpu_id, problem))

        found = self._rows(query, rows.to_json(list(sizes)))
        points = (listing(row["gpu_id"], rows.problem(row), row["finalist_id"]) for row in found)
        return [point for point in points if not point.is_invariant] + [
            listing(stored.ids[0], stored.problem, stored.finalist_id, stored.interval)
            for stored in standing_intervals(self._db, ordinary=ordinary)
            if f"{stored.problem.n}x{stored.problem.k}" in sizes
        ]

    def layer_entries(self, gpu: Gpu, problems: Iterable[Problem], *, ordinary: bool = False) -> list[Entry]:
        """Returns this card's winners and intervals that differ from one of `problems` in M alone."""
        layers, card = {replace(problem, m=0) for problem in problems}, Card.of(gpu)
        listings = self.listings(layers, ordinary=ordinary)
        return [x.open() for x in listings if x.card == card and replace(x.problem, m=0) in layers]

    def tuned_cards(self) -> list[Card]:
        query = """
        SELECT * FROM gpus WHERE EXISTS (SELECT 1 FROM winners WHERE gpu_id = gpus.id)
            OR id IN (SELECT gpu_id FROM intervals JOIN runs ON runs.id = range_id)
        """
        return [Card.of(rows.gpu(row)) for row in self._rows(query)]

    def results_of(self, headlines: Sequence[Headline], *, searches: bool = False) -> list[Result]:
        """Returns the results of these headlines, in the same order."""
        finalist_ids = rows.to_json([line.finalist_id for line in headlines])
        found = {row["id"]: row for row in self._rows(f"{_FINALISTS} WHERE finalists.id IN {LISTED}", finalist_ids)}
        run_ids = rows.to_json([row["run_id"] for row in found.values()])
        runs = {row["id"]: row for row in self._rows(f"SELECT * FROM runs WHERE id IN {LISTED}", run_ids)}
        baselines = {
            row["run_id"]: row for row in self._rows(f"SELECT * FROM baselines WHERE run_id IN {LISTED}", run_ids)
        }

        def result(line: Headline) -> Result:
            best = found[line.finalist_id]
            run, baseline = runs[best["run_id"]], baselines.get(best["run_id"])
            return self._assemble((line.gpu, line.problem), best, run, baseline, searches, line.interval)

        return list(map(result, headlines))

    def trial_logs(self, selects: Selector = everything) -> list[TrialLog]:
        logs = []
        for ids, key in self.keys(selects).items():
            runs = self._rows("SELECT * FROM runs WHERE gpu_id = ? AND problem_id = ? ORDER BY id", *ids)
            latest = max(runs, key=lambda run: (not run["search_id"], run["scope"] == "{}", run["id"]))
            logs.append(
                TrialLog(*key, [t for run in runs for t in self.trials(run["id"])], json.loads(latest["pruned"]))
            )
        return logs

    def winner(self, gpu: Gpu, problem: Problem) -> Result | None:
        found = self._rows("SELECT * FROM winners WHERE gpu_id = ? AND problem_id = ?", *self._key(gpu, problem))
        return self._result(found[0]["finalist_id"]) if found else None

    def winner_or_interval(self, gpu: Gpu, problem: Problem) -> Result | None:
        """An interval's result has the M at which it was timed, which need not be this one."""

        def has_it(card: Gpu, other: Problem, first_m: int) -> bool:
            is_layer = Card.of(card) == Card.of(gpu) and replace(other, m=problem.m) == problem
            return is_layer and first_m <= problem.m <= other.m

        return self.winner(gpu, problem) or next(iter(self.results_of(self.headlines(has_it), searches=True)), None)

    def answer(self, gpu: Gpu, problem: Problem, scope: Scope) -> Result | None:
        """What a finished search of this scope found. For a plain one that is the winner, whoever found it."""
        finished = [run for run in self._runs(gpu, problem, scope) if run["finished_at"]]
        if not finished:
            return None
        if not scope:
            return self.winner(gpu, problem)
        best = self._finalists(finished[-1]["id"])[0]
        return None if best["disqualified"] else self._result(best["id"])

    def kernel(self, digest: str) -> Kernel:
        """Returns a kernel with its code, which is stored only if it was some result's best finalist."""
        return rows.kernel(self._rows("SELECT * FROM kernels WHERE digest = ?", digest)[0])

    def failures(self, gpu: Gpu, problem: Problem, nvrtc_version: str) -> set[Variant]:
        """Candidates that misbehaved on the GPU. Compile errors are left out: meeting them again explains them."""
        query = """
        SELECT family, config, template_hash FROM trials JOIN runs ON runs.id = run_id
        WHERE gpu_id = ? AND problem_id = ? AND nvrtc_version = ? AND status NOT IN (?, ?, ?)
        """
        return set(map(rows.variant, self._rows(query, *self._key(gpu, problem), nvrtc_version, *HARMLESS)))

    def unfinished(self, gpu: Gpu, problem: Problem, scope: Scope, nvrtc_version: str) -> Unfinished:
        runs = self._since_last_finished(self._runs(gpu, problem, scope))
        runs = [run for run in runs if run["nvrtc_version"] == nvrtc_version]
        return Unfinished(
            [trial for run in runs for trial in self.trials(run["id"])], sum(run["search_s"] for run in runs)
        )

    def trials(self, run_id: int) -> list[Trial]:
        return [rows.trial(row) for row in self._rows("SELECT * FROM trials WHERE run_id = ? ORDER BY id", run_id)]

    def search_trials(self, run_id: int) -> list[Trial]:
        """Returns a search's trials, with those of the interrupted searches that this one carried on."""
        return [trial for run in self._with_resumed_runs(self._row("runs", run_id)) for trial in self.trials(run["id"])]

    def _winner_ids(self) -> dict[tuple[int, int], int]:
        """Returns each winning finalist, by the ids of its GPU and problem."""
        found = self._db.execute("SELECT gpu_id, problem_id, finalist_id FROM winners")
        return {(gpu_id, problem_id): finalist_id for gpu_id, problem_id, finalist_id in found}

    def _invariant_layers(self) -> Collection[Layer]:
        return invariant_layers(self._db)

    def _intervals(self) -> list[StoredInterval]:
        return standing_intervals(self._db)

    def _with_resumed_runs(self, search: Row) -> list[Row]:
        query = "SELECT * FROM runs WHERE gpu_id = ? AND problem_id = ? AND scope = ? AND id < ?"
        earlier = self._rows(query, search["gpu_id"], search["problem_id"], search["scope"], search["id"])
        return [*self._since_last_finished(earlier), search]

    def _rows(self, query: str, *parameters: Any) -> list[Row]:
        return list(self._db.query(query, parameters))

    def _row(self, table: str, row_id: int) -> Row:
        return self._rows(f"SELECT * FROM {table} WHERE id = ?", row_id)[0]

    def _key(self, gpu: Gpu, problem: Problem) -> list[int | None]:
        return [self._id_of("gpus", rows.gpu_key(gpu)), self._id_of("problems", asdict(problem))]

    def _id_of(self, table: str, columns: Row) -> int | None:
        where = " AND ".join(f"{name} = ?" for name in columns)
        found = self._rows(f"SELECT id FROM {table} WHERE {where}", *columns.values())
        return found[0]["id"] if found else None

    def _runs(self, gpu: Gpu, problem: Problem, scope: Scope) -> list[Row]:
        query = "SELECT * FROM runs WHERE gpu_id = ? AND problem_id = ? AND scope = ? ORDER BY id"
        return self._rows(query, *self._key(gpu, problem), rows.to_json(scope))

    @staticmethod
    def _since_last_finished(runs: list[Row]) -> list[Row]:
        searches = [run for run in runs if run["search_id"] is None]
        last = max((run["id"] for run in searches if run["finished_at"]), default=0)
        return [run for run in searches if run["id"] > last]

    def _finalists(self, run_id: int) -> list[Row]:
        return self._rows(f"{_FINALISTS} WHERE run_id = ? AND in_scope ORDER BY time_us, finalists.id", run_id)

    def _result(self, finalist_id: int, *, searches: bool = True) -> Result:
        best = self._rows(f"{_FINALISTS} WHERE finalists.id = ?", finalist_id)[0]
        run = self._row("runs", best["run_id"])
        baselines = self._rows("SELECT * FROM baselines WHERE run_id = ?", run["id"])
        key = rows.gpu(self._row("gpus", run["gpu_id"])), rows.problem(self._row("problems", run["problem_id"]))
        return self._assemble(key, best, run, baselines[0] if baselines else None, searches)

    def _assemble(
        self,
        key: tuple[Gpu, Problem],
        best: Row,
        run: Row,
        baseline: Row | None,
        searches: bool,
        interval: Interval | None = None,
    ) -> Result:
        search_id = run["search_id"] or run["id"]
        return Result(
            *key,
            best=rows.finalist(best),
            baseline=rows.baseline(baseline) if baseline else None,
            toolchain=rows.toolchain(run),
            protocol=rows.protocol(run["protocol"]),
            operand_sets=run["operand_sets"],
            measured_at=run["finished_at"],
            run_id=run["id"],
            search=self._summary(self._row("runs", search_id), best["digest"])
            if searches
            else SearchSummary(search_id, {}, {}, ()),
            interval=interval,
            is_invariant=rows.is_invariant(run),
        )

    def _summary(self, search: Row, best_digest: str) -> SearchSummary:
        """Counts the trials of the interrupted searches that this one carried on, too."""
        pruned: Counter[str] = Counter(json.loads(search["pruned"]))
        trials: Counter[str] = Counter()
        for run in self._with_resumed_runs(search):
            query = "SELECT status, detail, count(*) AS count FROM trials WHERE run_id = ? GROUP BY status, detail"
            for row in self._rows(query, run["id"]):
                trials[row["status"]] += row["count"]
                if row["status"] == Status.PRUNED:
                    pruned[row["detail"]] += row["count"]
        others = [
            row for row in self._finalists(search["id"]) if row["digest"] != best_digest and not row["disqualified"]
        ]
        runners_up = tuple(map(rows.finalist, others))
        outsiders = self._rows(f"{_FINALISTS} WHERE run_id = ? AND NOT in_scope", search["id"])
        counts = dict(pruned.most_common()), dict(trials.most_common())
        return SearchSummary(search["id"], *counts, runners_up, next(map(rows.finalist, outsiders), None))
