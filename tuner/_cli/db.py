"""`tune db`."""

from pathlib import Path

import click

from tuner._cli.arguments import database_option, filter_options, gpu_option, json_option
from tuner._errors import TunerError


@click.group()
def db() -> None:
    """Inspect stored results. Needs no GPU, and changes nothing."""


@db.command("list")
@gpu_option
@database_option
@json_option
def list_(gpu: str | None, database: Path, as_json: bool) -> None:
    """List the winner of each problem on each GPU.

    \b
    Example:
      tune db list --gpu H200
    """
    from tuner._cli import views
    from tuner._cli.selection import stored_winners
    from tuner._compiler.templates import Templates
    from tuner._export.records import is_stale, result_record

    templates = Templates()
    winners = [(result, is_stale(result, templates)) for result in stored_winners(database, gpu)]
    if as_json:
        views.print_json([result_record(result) | {"stale": stale} for result, stale in winners])
    elif winners:
        views.print_winners(winners)
    else:
        views.print_text(f"{database} holds no winners yet. Add one with: tune gemm --shape MxNxK")


@db.command()
@click.option("--shape", required=True, metavar="MxNxK", help="The shape to show.")
@filter_options
@database_option
@json_option
def show(shape: str, dtype: str | None, layout: str | None, gpu: str | None, database: Path, as_json: bool) -> None:
    """Show a shape's finalists, pruning and conditions.

    \b
    Example:
      tune db show --shape 16x4096x4096
    """
    from tuner._cli import views
    from tuner._cli.selection import stored_winners
    from tuner._compiler.templates import Templates
    from tuner._export.records import detailed_record, is_stale

    templates = Templates()
    matches = [
        (result, is_stale(result, templates)) for result in stored_winners(database, gpu, [shape], dtype, layout)
    ]
    if not matches:
        wanted = " ".join(filter(None, (shape, dtype, layout)))
        raise TunerError(f"{database} has no result for {wanted}. See tune db list, or tune it with tune gemm.")
    if as_json:
        views.print_json([detailed_record(result) | {"stale": stale} for result, stale in matches])
        return
    for result, stale in matches:
        views.print_result(result, stale)
        views.print_conditions(result)
