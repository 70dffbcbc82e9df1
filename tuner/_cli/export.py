"""`tune export`."""

from pathlib import Path

import click

from tuner._cli.arguments import database_option, gpu_option
from tuner._errors import InputError, TunerError


@click.command()
@click.option("--format", "form", type=click.Choice(["json", "csv"], case_sensitive=False), required=True)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="-",
    metavar="PATH",
    help="The file to write. Default: standard output.",
)
@gpu_option
@database_option
def export(form: str, out: Path, gpu: str | None, database: Path) -> None:
    """Write the winners as a table. Needs no GPU.

    \b
    Example:
      tune export --format csv --out winners.csv
    """
    from tuner._cli.selection import stored_winners
    from tuner._export.tables import csv_table, json_table
    from tuner._files import replace_file

    results = stored_winners(database, gpu)
    if not results:
        raise TunerError(f"{database} holds no winners to export. Add one with: tune gemm --shape MxNxK")
    text = json_table(results) if form == "json" else csv_table(results)
    if out == Path("-"):
        click.echo(text, nl=False)
        return
    if out.exists() and out.samefile(database):
        raise InputError(f"--out {out} is the database itself. Name another file.")
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a regular file. Name a file, or leave --out off for standard output.")
    try:
        replace_file(out.resolve(), text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Check the folder and its permissions.") from None
    click.echo(f"Wrote {len(results)} winners to {out}.", err=True)
