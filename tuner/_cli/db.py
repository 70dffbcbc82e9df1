"""`tune db`, and those of its commands that only look."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import filter_options, json_option, kernel_option, shapes_option, source_options
from tuner._cli.db_diff import diff
from tuner._cli.db_upkeep import merge, prune
from tuner._core.errors import TunerError

if TYPE_CHECKING:
    from tuner._store.reader import Headline

_ORDERS: dict[str, Callable[["Headline"], Any]] = {
    "shape": lambda line: (line.problem.m, line.problem.n, line.problem.k),
    "time": lambda line: line.time_us,
    "speedup": lambda line: (line.cublaslt_us or 0) / line.time_us,
    "tflops": lambda line: line.problem.flops / line.time_us,
    "date": lambda line: line.measured_at,
}
_LISTED_WINNERS = 100
_shape_option = click.option("--shape", required=True, metavar="MxNxK", help="The shape to show.")


@click.group(commands=[diff, merge, prune])
def db() -> None:
    """Inspect and maintain stored results. Needs no GPU."""


@db.command("list")
@shapes_option
@filter_options
@click.option("--family", metavar="NAME", help="Only winners of this family.")
@click.option("--stale/--fresh", default=None, help="Only winners whose kernel would, or would not, differ today.")
@click.option("--sort", type=click.Choice(list(_ORDERS), case_sensitive=False), help="Smallest first, within each GPU.")
@click.option("--reverse", is_flag=True, help="Largest first.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Default: 100; for JSON, all.")
@source_options
@json_option
def list_(
    family: str | None,
    stale: bool | None,
    sort: str | None,
    reverse: bool,
    limit: int | None,
    database: Path,
    as_json: bool,
    **filters: Any,
) -> None:
    """List the winner of each problem, and each range's intervals, on each GPU.

    \b
    Example:
      tune db list --gpu H200 --dtype e4m3 --sort speedup
    """
    from tuner._cli import printing, views
    from tuner._cli.selection import make_selector
    from tuner._inspect.records import result_record
    from tuner._inspect.staleness import Staleness
    from tuner._kernels.compiler import nvrtc
    from tuner._kernels.compiler.templates import Templates
    from tuner._store import connection
    from tuner._store.reader import Reader

    if stale is not None:
        nvrtc.version()  # raises if there is none, when staleness is unknown
    with connection.reading(database) as store:
        staleness = Staleness(Reader(store), Templates())
        lines = [
            line
            for line in Reader(store).headlines(make_selector(store, database, **filters))
            if (not family or line.family == family.lower())
            and (stale is None or stale == staleness.of(line.gpu, line.problem, line.digest))
        ]
        lines = sorted(lines, key=_ORDERS[sort]) if sort else lines
        lines = sorted(lines[:: -1 if reverse else 1], key=lambda line: (line.gpu.name, line.gpu.sm_count))
        results = Reader(store).results_of(lines[: limit or (None if as_json else _LISTED_WINNERS)])
        winners = [(result, staleness.of(result.gpu, result.problem, result.best.digest)) for result in results]
    if as_json:
        printing.print_json([result_record(result) | {"stale": is_old} for result, is_old in winners])
    elif winners:
        views.print_winners(winners)
        if len(lines) > len(winners):
            printing.print_text(f"{len(lines) - len(winners):,} more; see --limit, or filter them.")
    elif family or stale is not None or any(filters.values()):
        printing.print_text(f"No winner in {database} matches. Leave out the filters to see them all.")
    else:
        printing.print_text(f"{database} holds no winners yet. Add one with: tune gemm --shape MxNxK")


@db.command()
@_shape_option
@filter_options
@kernel_option
@source_options
@json_option
def show(
    shape: str,
    dtype: str | None,
    layout: str | None,
    gpu: str | None,
    kernel: str | None,
    database: Path,
    as_json: bool,
) -> None:
    """Show a shape's finalists, pruning and conditions.

    \b
    Example:
      tune db show --shape 16x4096x4096
    """
    from tuner._cli import printing, views
    from tuner._cli.selection import stored_results
    from tuner._inspect.records import detailed_record
    from tuner._inspect.staleness import is_stale
    from tuner._kernels.compiler.templates import Templates

    templates = Templates()
    results = stored_results(database, gpu, [shape], dtype, layout, kernel=kernel, searches=True)
    results.sort(key=lambda result: result.interval is not None)
    matches = [(result, is_stale(database, result, templates)) for result in results]
    if not matches:
        raise _nothing_for(database, shape, dtype, layout)
    if as_json:
        printing.print_json([detailed_record(result) | {"stale": stale} for result, stale in matches])
        return
    for result, stale in matches:
        views.print_result(result, stale)
        views.print_conditions(result)


@db.command()
@_shape_option
@filter_options
@click.option("--status", metavar="STATUS", help="Only ok, pruned or failed trials, or those with one fault.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="For each problem. Default: 10; for JSON, all.")
@source_options
@json_option
def trials(shape: str, status: str | None, limit: int | None, database: Path, as_json: bool, **filters: Any) -> None:
    """List the candidates that were compiled for a shape, and their fates.

    \b
    Example:
      tune db trials --shape 16x4096x4096 --status pruned
    """
    from dataclasses import asdict

    from tuner._cli import printing, views
    from tuner._cli.selection import make_selector
    from tuner._core.results import Status
    from tuner._store import connection, rows
    from tuner._store.reader import Reader

    status = status and status.strip().lower()
    if status not in (None, "failed", *Status):
        raise click.BadParameter(f"Use failed, or one of {', '.join(Status)}.", param_hint="--status")
    with connection.reading(database) as store:
        logs = Reader(store).trial_logs(make_selector(store, database, shapes=[shape], **filters))
    if not logs:
        raise _nothing_for(database, shape, filters["dtype"], filters["layout"])
    records = []
    for log in logs:
        chosen = [t for t in log.trials if status in (None, t.status) or (status == "failed" and t.status.is_failure)]
        chosen.sort(key=lambda trial: (trial.time_us is None, trial.time_us))
        if not as_json:
            views.print_trials(log, chosen, limit or 10)
        listed = [rows.trial_row(trial) | {"config": trial.variant.config} for trial in chosen[:limit]]
        records.append({"gpu": log.gpu.name, **asdict(log.problem), "pruned": log.pruned, "trials": listed})
    if as_json:
        printing.print_json(records)


@db.command()
@click.argument("statement")
@source_options
@json_option
def sql(statement: str, database: Path, as_json: bool) -> None:
    """Run one SELECT. Start from the views results, trial_log and run_log.

    \b
    Example:
      tune db sql "SELECT family, count(*) FROM results GROUP BY family"
    """
    from tuner._cli import printing
    from tuner._store import connection, questions

    with connection.reading(database) as store:
        names, found = questions.ask(store, statement)
    if as_json:
        keys = [f"{name}:{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)]
        printing.print_json([dict(zip(keys, map(_json_value, row), strict=True)) for row in found])
    else:
        printing.print_table(names, [list(map(_cell, row)) for row in found], wordy=names)


def _json_value(value: Any) -> Any:
    """JSON has neither bytes nor infinities."""
    return value.hex() if isinstance(value, bytes) else str(value) if value in (float("inf"), -float("inf")) else value


def _cell(value: Any) -> str:
    return f"({len(value):,} bytes)" if isinstance(value, bytes) else "" if value is None else str(value)


def _nothing_for(database: Path, *wanted: str | None) -> TunerError:
    named = " ".join(filter(None, wanted))
    return TunerError(f"{database} has no result for {named}. See tune db list, or tune it with tune gemm.")
