"""`tuner.autotune`: from a model and one step of its program to a model that is quicker, or untouched."""

import hashlib
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner._core.entry import Entry, Listing
from tuner._core.hardware import Gpu
from tuner._deploy.lookup import Index
from tuner._gpu import device
from tuner._kernels.families.cost import roofline_us
from tuner._programs.demands import demands_of
from tuner._programs.recorder import Recorder
from tuner._programs.report import Product, Report
from tuner._programs.timing import race_steps
from tuner._store import connection
from tuner._store.evidence import with_arithmetic
from tuner._store.reader import Reader
from tuner._tuning.campaign.campaign import PLACES, Job, Row, usual_time_s
from tuner._tuning.campaign.one_gpu import tune_workload
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import open_tuner
from tuner._workloads.workload import Demand, invariant_demands
from tuner.runtime import Table
from tuner.runtime._dispatch import Dispatcher
from tuner.runtime._patching.modules import patch, unpatch
from tuner.runtime._patching.patches import TablePatch
from tuner.runtime._patching.serving import HOST_US
from tuner.runtime._quantised.joined import JoinedLinear

# A product with less than this share of the products' estimated time is not worth a search.
_LEAST_SHARE = 0.002
_MINOR = "too little of the time to tune"


def autotune(
    model: Any,
    step: Callable[[Any], object],
    budget: float,
    db: str | os.PathLike[str] | None,
    progress: bool,
    invariant: bool,
) -> Report:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}. Give a function that takes the model and runs it once.")
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise ValueError(f"budget is {budget!r}. Give a number of seconds above zero.")
    database = Path(db or os.environ.get("TUNE_DB") or "tuning.db")
    say: Callable[[str], None] = partial(print, "gemm-tuner:", file=sys.stderr) if progress else lambda _: None

    if any(isinstance(module, JoinedLinear) for module in model.modules()):
        verdict = "The model is untouched: its quantised blocks are fused, and run on the table that fused them."
        return Report(verdict, False, None, None, 0, [], _table([]), [])
    recorder = record(model, step, fuses=not (invariant or _has_cuda_graphs()))
    if not (demands := demands_of(recorder.gpu_counts)):
        verdict = "The model is untouched: the step ran none of its products on a GPU."
        return Report(verdict, False, None, None, 0, [], _table([]), [])
    index = next((x.device.index for x in model.parameters() if x.is_cuda), 0)
    gpu = device.describe(index)
    demands = invariant_demands([replace(x, first_m=None) for x in demands]) if invariant else demands
    job = Job(demands if invariant else _worth_tuning(demands, gpu), database, _recipe(invariant), say=say)
    rows = _tune(replace(job, chains=list(recorder.chains.values())), index, budget)
    if invariant and (lacking := next((row for row in rows if row.status != "ok"), None)):
        raise RuntimeError(f"The model is untouched, since {lacking.demand.task} is not tuned. {lacking.reason}")
    with connection.reading(database, missing_ok=True) as stored:
        found = Reader(stored).layer_entries(gpu, (demand.problem for demand in demands), ordinary=not invariant)
        entries = with_arithmetic(stored, found)
    table = _table(entries)
    say("Timing the step before and after.")
    outcome = _keep_invariant(model, step, table) if invariant else _keep_what_helps(model, step, table, entries)
    verdict, is_patched, before_s, after_s = outcome
    by_task = {row.demand.task: row for row in rows}
    products = [_product(demand, by_task.get(demand.task)) for demand in demands]
    tuned = sum(row.status == "ok" and not row.cached for row in rows)
    return Report(verdict, is_patched, 1e3 * before_s, 1e3 * after_s, tuned, products, table, entries)


def _has_cuda_graphs() -> bool:
    """Fusing moves weights, whose old addresses a graph that was captured earlier would go on reading."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
    return any(any(segment["segment_pool_id"]) for segment in segments)


def record(model: Any, step: Callable[[Any], object], *, fuses: bool = False) -> Recorder:
    """Counts one step's products that a patch would reach. Compiled code runs eagerly, so that they show."""
    patch(model, recorder := Recorder(fuses=fuses), {})
    try:
        with torch.compiler.set_stance("force_eager"):
            step(model)
    finally:
        unpatch(model)
    return recorder


def _worth_tuning(demands: Sequence[Demand], gpu: Gpu) -> list[Demand]:
    times_us = [demand.calls * roofline_us(demand.problem, gpu) for demand in demands]
    least_us = min(_LEAST_SHARE * sum(times_us), max(times_us))
    return [demand for demand, time_us in zip(demands, times_us, strict=True) if time_us >= least_us]


def _recipe(invariant: bool) -> Recipe:
    return Recipe(Options(places=PLACES, invariant=invariant))


def _tune(job: Job, index: int, budget_s: float) -> list[Row]:
    def report(row: Row, left: int) -> None:
        job.say(f"[{left} left] {row.demand.task}: {f'{speedup:.2f}x' if (speedup := _speedup(row)) else row.status}")

    job.say(f"The step has {len(job.demands):,} products to look up in {job.database}, or to tune.")
    torch.cuda.empty_cache()  # the tuner's own process needs room on the card
    # A deadline is spent in full, so it is set only where the usual searches might not fit.
    deadline = time.monotonic() + budget_s if 1.5 * usual_time_s(job.demands) > budget_s else None
    with open_tuner(index, job.database, job.recipe, lambda _: None) as tuner:
        return tune_workload(replace(job, deadline=deadline, report=report), tuner)


def _table(entries: Sequence[Entry]) -> Table:
    contents = [(x.card, x.problem, x.span, x.backend, x.kernel.digest, x.time_us) for x in entries]
    return Table(Dispatcher(Index(map(Listing.of, entries)), hashlib.sha256(repr(contents).encode()).hexdigest()))


def _keep_what_helps(
    model: Any, step: Callable[[Any], object], table: Table, entries: Sequence[Entry]
) -> tuple[str, bool, float, float]:
    """Returns the verdict, whether the model is left patched, and the step's seconds before and after.

    A step that waits for the GPU hides the host's cost, so a patch that takes every gain, however small, is tried too.
    """
    dispatcher, wins = table._dispatcher, any(entry.backend == "kernel" for entry in entries)
    patches = [TablePatch(table, host_us) for host_us in (HOST_US, 0) if wins]
    patches += [TablePatch(table, fuses=True)] * any(entry.problem.has_prologue for entry in entries)
    arrangements: list[Callable[[], object]] = [partial(unpatch, model)]
    arrangements += [partial(patch, model, how, dispatcher.layers_left_alone) for how in patches]
    run = partial(step, model)
    try:
        plain, *patched = race_steps(run, arrangements)
        speedups = [times.speedup_over(plain) for times in patched]
        if best := max(speedups, default=None):
            index = speedups.index(best)
            if best.low > 1:  # The best of several is partly the luckiest, so it must win again.
                plain, again = race_steps(run, [arrangements[0], arrangements[1 + index]])
                best = again.speedup_over(plain)
    finally:
        unpatch(model)
    before_s = plain.median_s
    before = f"{1e3 * before_s:,.3f} ms"
    if not best:
        return f"The model is untouched: a step takes {before}, and no kernel won.", False, before_s, before_s
    after_s = before_s / best.median
    after = f"{1e3 * after_s:,.3f} ms"
    if best.low <= 1:
        cause = f"patched it took {after}, which is no clear gain"
        return f"The model is untouched: a step takes {before}, and {cause}.", False, before_s, before_s
    arrangements[1 + index]()
    how = "patched and fused" if patches[index].fuses else "patched"
    verdict = f"The model is {how}: a step takes {after} instead of {before}, {best.median:.3f} times as fast."
    return verdict, True, before_s, after_s


def _keep_invariant(model: Any, step: Callable[[Any], object], table: Table) -> tuple[str, bool, float, float]:
    try:
        plain, patched = race_steps(partial(step, model), [partial(unpatch, model), partial(table.patch, model)])
    finally:
        unpatch(model)
    table.patch(model)
    before_s, after_s = plain.median_s, plain.median_s / patched.speedup_over(plain).median
    cost = f"a step takes {1e3 * after_s:,.3f} ms instead of {1e3 * before_s:,.3f} ms"
    return f"The model is patched, and its products are invariant: {cost}.", True, before_s, after_s


def _speedup(row: Row) -> float | None:
    return row.result.speedup if row.result else row.tuned.mean_speedup if row.tuned else None


def _product(demand: Demand, row: Row | None) -> Product:
    return Product(str(demand.task), demand.calls, row and _speedup(row), row.reason if row else _MINOR)
