"""`tune gemm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import (
    PROBLEM_OPTIONS,
    database_option,
    invariant_option,
    json_option,
    make_recipe,
    make_tasks,
    problem_options,
    search_options,
)
from tuner._cli.startup import start_driver
from tuner._core.errors import InputError
from tuner._core.hardware import ARCHITECTURES, typical_gpu

if TYPE_CHECKING:
    from tuner._core.problem import Problem
    from tuner._core.ranges import Task
    from tuner._core.results import Result, Trial
    from tuner._tuning.options import Recipe


@click.command()
@problem_options
@invariant_option
@search_options()
@click.option("--dry-run", is_flag=True, help="Generate, compile and prune only. With --arch it needs no GPU.")
@click.option("--arch", metavar="ARCH", help=f"For --dry-run: one of {', '.join(ARCHITECTURES)}.")
@database_option
@json_option
def gemm(
    retune: bool, device: int, dry_run: bool, arch: str | None, database: Path, as_json: bool, **options: Any
) -> None:
    """Find the fastest kernel for a shape, or for every M in a range, and store it.

    \b
    Examples:
      tune gemm --shape 16x4096x4096
      tune gemm --shape 1..8192x4096x4096
      tune gemm --shape 4096x4096x4096 --dtype fp16 --layout nn --budget 30s
      tune gemm --shape 16384x3072x768 --epilogue bias+gelu --out-dtype e4m3
      tune gemm --shape 64x2112x7168 --dtype e4m3 --scaling block
      tune gemm --shape 16x4096x4096 --weights int4 --group-size 128
      tune gemm --shape 512x1536x2048 --experts 128
      tune gemm --shape 1024x1024x1024 --kernel k/kernel.toml
      tune gemm --shape 4096x4096x4096 --dry-run --arch sm_80
    """
    if not dry_run:
        start_driver()
    from tuner._core.ranges import Range, invariant_ranges
    from tuner._core.support import require_supported

    tasks = make_tasks(**{name: options.pop(name) for name in PROBLEM_OPTIONS})
    if options["invariant"]:
        tasks = list(invariant_ranges(tasks).values())
    problems = [
        end for task in tasks for end in ([task.at(task.first_m), task.largest] if isinstance(task, Range) else [task])
    ]
    for problem in problems:
        require_supported(problem)
    if arch and not dry_run:
        raise InputError("--arch goes with --dry-run. A real search compiles for the GPU that it runs on.")
    recipe = make_recipe(**options)
    for problem in problems:
        if reason := recipe.own and recipe.own.why_unsuited(problem):
            raise InputError(reason)
    if dry_run:
        _dry_run(problems, recipe, arch, device, as_json)
    else:
        _tune(tasks, recipe, retune, device, database, as_json)


def _tune(tasks: list["Task"], recipe: "Recipe", retune: bool, device: int, database: Path, as_json: bool) -> None:
    from tuner._cli import printing, range_views, views
    from tuner._cli.progress import ProgressDisplay
    from tuner._core.ranges import Range
    from tuner._inspect.records import detailed_record
    from tuner._inspect.staleness import is_stale
    from tuner._tuning.tuner import open_tuner, require_feasible

    records = []
    display = ProgressDisplay()
    with open_tuner(device, database, recipe, display.update, tasks[0]) as tuner:
        for task in tasks:
            require_feasible(task, tuner.gpu)
        for task in tasks:
            with display:
                if isinstance(task, Range):
                    tuned, searched = tuner.tune_range(task, retune=retune)
                    results = tuned.intervals
                else:
                    result, searched = tuner.tune(task, retune=retune)
                    results = [result]
            stale = [is_stale(database, result, recipe.templates) for result in results]
            records += [
                detailed_record(result) | {"stale": is_old, "cached": not searched}
                for result, is_old in zip(results, stale, strict=True)
            ]
            if as_json:
                continue
            if isinstance(task, Range):
                range_views.print_range(tuned, any(stale))
                range_views.print_guarantee(tuned, database)
            else:
                views.print_result(results[0], stale[0])
            if recipe.own:
                views.print_own_notes(_failures(database, results[0]), recipe.own.path)
            note = f"Stored in {database}." if searched else f"From {database}; --retune searches again."
            printing.print_text(f"{note}\n")
    if as_json:
        printing.print_json(records)


def _failures(database: Path, result: "Result") -> list["Trial"]:
    from tuner._store import connection
    from tuner._store.ranges import RangeReader

    with connection.reading(database) as db:
        return RangeReader(db).failed_trials(result.search.run_id)


def _dry_run(problems: list["Problem"], recipe: "Recipe", arch: str | None, device: int, as_json: bool) -> None:
    from dataclasses import asdict

    from tuner._cli import printing, views
    from tuner._cli.progress import ProgressDisplay
    from tuner._gpu.device import NoGpuError, describe, require_usable
    from tuner._tuning.dry_run import dry_run

    try:
        gpu = typical_gpu(arch) if arch else describe(device)
        require_usable(gpu)
    except NoGpuError:
        raise InputError(f"With no usable GPU, --dry-run needs --arch: one of {', '.join(ARCHITECTURES)}.") from None
    records = []
    for problem in problems:
        with ProgressDisplay() as display:
            run = dry_run(problem, gpu, recipe, display.update)
        candidates = [
            {"family": kernel.variant.family, "config": kernel.variant.config, **asdict(kernel.resources)}
            for kernel in run.kept
        ]
        counts = {"arch": run.arch, "valid": run.valid, "compiled": run.compiled}
        records.append(asdict(problem) | counts | {"candidates": candidates, "pruned": run.pruned})
        if not as_json:
            views.print_dry_run(run)
    if as_json:
        printing.print_json(records)
