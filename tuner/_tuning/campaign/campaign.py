"""A workload on one model of GPU: what is known of each problem, and what is left to do."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from tuner._core.chains import Chain
from tuner._core.errors import TunerError, UnsupportedError
from tuner._core.hardware import Gpu
from tuner._core.ranges import Range, RangeResult, Task
from tuner._core.results import Result
from tuner._kernels.families.cost import roofline_us
from tuner._store import connection
from tuner._store.ranges import RangeReader
from tuner._store.writer import Writer
from tuner._tuning.campaign.agenda import DEFAULT_S_PER_PROBLEM, Agenda, Slot
from tuner._tuning.options import Places, Recipe
from tuner._tuning.ranges import ladder
from tuner._tuning.tuner import require_feasible
from tuner._workloads.workload import Demand

# Races take most of a short tune, and a workload reports no runners-up.
PLACES = Places(heats=5, final=2)
_OUT_OF_TIME = "The budget ran out. Run the same command to go on."


class Row(NamedTuple):
    """`reason` says why there is no result, and `cached` that the result was stored before.

    A range's result is `tuned`.
    """

    gpu: Gpu
    demand: Demand
    status: Literal["ok", "unsupported", "failed", "pending"]
    result: Result | None = None
    reason: str | None = None
    cached: bool = False
    tuned: RangeResult | None = None


@dataclass(frozen=True)
class Job:
    """`deadline` is by `time.monotonic`.

    `report` hears of each row that is settled, and of how many are then left. `say` hears what `chains` showed.
    """

    demands: Sequence[Demand]
    database: Path
    recipe: Recipe
    deadline: float | None = None
    retune: bool = False
    report: Callable[[Row, int], None] = lambda *_: None
    chains: Sequence[Chain] = ()
    say: Callable[[str], None] = lambda _: None

    def parts(self) -> Iterator["Job"]:
        """Yields the single shapes and then the ranges, which are budgeted apart. Each gets its share of the time."""
        shapes, ranges = ([x for x in self.demands if bool(x.first_m) == is_range] for is_range in (False, True))
        if shapes and ranges and self.deadline:
            spared_s = (self.deadline - time.monotonic()) * usual_time_s(ranges) / usual_time_s(self.demands)
            yield replace(self, demands=shapes, deadline=self.deadline - spared_s)
        elif shapes:
            yield replace(self, demands=shapes)
        if ranges:
            yield replace(self, demands=ranges)


def usual_time_s(demands: Sequence[Demand]) -> float:
    """Returns about what they take with no budget."""
    tasks = (demand.task for demand in demands)
    return sum(ladder.default_budget_s(task) if isinstance(task, Range) else DEFAULT_S_PER_PROBLEM for task in tasks)


class Campaign:
    """Works on one of a job's parts."""

    def __init__(self, job: Job, gpu: Gpu) -> None:
        self.gpu, self._job = gpu, job
        identity = gpu.name, gpu.sm_count, job.recipe.scope, sorted(repr(demand.task) for demand in job.demands)
        self._key = hashlib.sha256(repr(identity).encode()).hexdigest()
        outdated_run = 0
        if job.retune:
            with connection.writing(job.database) as db:
                outdated_run = Writer(db).begin_retune(self._key)
        with connection.reading(job.database, missing_ok=True) as db:
            self._rows = {demand.task: self._known(demand, RangeReader(db), outdated_run) for demand in job.demands}
        weights = {row.demand.task: row.demand.calls * roofline_us(row.demand.problem, gpu) for row in self._pending}
        if least_s := max((ladder.least_time_s(task) for task in weights if isinstance(task, Range)), default=0):
            self.agenda = Agenda(weights, job.deadline, overhead_s=least_s)
        else:
            self.agenda = Agenda(weights, job.deadline)
        self._end_retune_if_done()

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def take(self, cards: int = 1) -> tuple[Task, float | None] | None:
        """Returns a problem and its search time, or a range and its whole time. None leaves that to the options."""
        slot: Slot | None = self.agenda.take(cards)
        if slot and isinstance(slot.problem, Range):
            return slot.problem, self._job.deadline and slot.search_s + self.agenda.overhead_s
        if slot and self._job.recipe.options.trials and self._job.deadline is None:
            return slot.problem, None
        return slot

    def succeed(self, result: Result, searched_s: float) -> None:
        self.agenda.settle(result.problem, searched_s)
        self._settle(Row(self.gpu, self._rows[result.problem].demand, "ok", result))

    def succeed_in_range(self, tuned: RangeResult) -> None:
        self.agenda.settle(tuned.range)
        self._settle(Row(self.gpu, self._rows[tuned.range].demand, "ok", tuned=tuned))

    def fail(self, task: Task, error: TunerError) -> None:
        self.agenda.settle(task)
        status: Literal["unsupported", "failed"] = "unsupported" if isinstance(error, UnsupportedError) else "failed"
        self._settle(Row(self.gpu, self._rows[task].demand, status, reason=str(error)))

    def abandon(self, reason: str) -> None:
        self._rows |= {row.demand.task: row._replace(status="failed", reason=reason) for row in self._pending}

    @property
    def _pending(self) -> list[Row]:
        return [row for row in self._rows.values() if row.status == "pending"]

    def _known(self, demand: Demand, store: RangeReader, outdated_run: int) -> Row:
        try:
            require_feasible(demand.problem, self.gpu)
        except UnsupportedError as error:
            return Row(self.gpu, demand, "unsupported", reason=str(error))
        task, scope = demand.task, self._job.recipe.scope
        if isinstance(task, Range):
            if (tuned := store.range_answer(self.gpu, task, scope)) and tuned.run_id > outdated_run:
                return Row(self.gpu, demand, "ok", tuned=tuned, cached=True)
        elif (stored := store.answer(self.gpu, task, scope)) and stored.search.run_id > outdated_run:
            return Row(self.gpu, demand, "ok", stored, cached=True)
        return Row(self.gpu, demand, "pending", reason=_OUT_OF_TIME)

    def _settle(self, row: Row) -> None:
        self._rows[row.demand.task] = row
        self._end_retune_if_done()
        self._job.report(row, len(self._pending))

    def _end_retune_if_done(self) -> None:
        if self._job.retune and not self._pending:
            with connection.writing(self._job.database) as db:
                Writer(db).end_retune(self._key)
