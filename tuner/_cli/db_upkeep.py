"""`tune db merge` and `tune db prune`, which change a database."""

from pathlib import Path

import click

from tuner._cli.arguments import database_option, filter_options, json_option, shapes_option
from tuner._core.errors import InputError


@click.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path(path_type=Path))
@database_option
@json_option
def merge(sources: tuple[Path, ...], database: Path, as_json: bool) -> None:
    """Copy other databases' runs into this one.

    Merging again adds nothing twice. Where both have a winner, the one measured later stands.

    \b
    Example:
      tune db merge node1.db node2.db --db all.db
    """
    from tuner._cli import printing
    from tuner._store import connection, merging

    for source in sources:  # a fault in any of them changes nothing
        with connection.reading(source) as db:
            connection.require_whole(db)
        if database.exists() and source.samefile(database):
            raise InputError(f"{source} is the database being merged into. Name another with --db.")
    records = []
    for source in sources:
        with connection.snapshot(source) as theirs, connection.writing(database) as ours:
            merged = merging.merge(ours, theirs, click.format_filename(source.name))
        records.append({"source": str(source), **merged._asdict()})
        if not as_json:
            printing.print_text(
                f"From {source}: runs {merged.runs:,}, trials {merged.trials:,}, winners {merged.winners:,}."
            )
    if as_json:
        printing.print_json(records)


@click.command()
@shapes_option
@filter_options
@click.option("--winners", "everything", is_flag=True, help="Remove the selected problems whole, winners included.")
@click.option("--yes", is_flag=True, help="Remove them. Without this, only say what would go.")
@database_option
@json_option
def prune(
    shapes: tuple[str, ...],
    dtype: str | None,
    layout: str | None,
    gpu: str | None,
    everything: bool,
    yes: bool,
    database: Path,
    as_json: bool,
) -> None:
    """Remove the runs that later ones have superseded.

    \b
    Examples:
      tune db prune
      tune db prune --gpu A100 --winners --yes
    """
    from dataclasses import asdict

    from tuner._cli import printing
    from tuner._cli.selection import make_selector
    from tuner._store import connection, trimming

    if everything and not (shapes or dtype or layout or gpu):
        raise click.UsageError("--winners would empty the database. Select with --gpu, --shape, --dtype or --layout.")
    with connection.reading(database) as db:
        selects = make_selector(db, database, gpu, shapes, dtype, layout)
        found = [] if yes else trimming.find_surplus(db, selects, everything=everything)
    if yes:
        with connection.writing(database) as db:
            found = trimming.remove_surplus(db, selects, everything=everything)
    if as_json:
        counts = [
            {
                "first_m": s.first_m or s.problem.m,
                "runs": len(s.run_ids),
                "trials": s.trials,
                "winner": s.winner,
                "removed": yes,
            }
            for s in found
        ]
        printing.print_json(
            [{"gpu": s.gpu.name, **asdict(s.problem), **own} for s, own in zip(found, counts, strict=True)]
        )
    elif found:
        rows = [[s.gpu.name, str(s.task), f"{len(s.run_ids):,}", f"{s.trials:,}", "winner" * s.winner] for s in found]
        printing.print_table(("gpu", "shape", "runs", "trials", ""), rows)
        printing.print_text("These were removed." if yes else "Nothing was removed. Add --yes to remove these.")
    else:
        printing.print_text("There is nothing to remove.")
