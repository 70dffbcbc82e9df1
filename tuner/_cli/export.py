"""`tune export`."""

from pathlib import Path
from typing import Any

import click

from tuner._cli.arguments import database_option, filter_options
from tuner._errors import InputError, TunerError

_STANDARD_OUTPUT = Path("-")


@click.command()
@click.option("--format", "form", type=click.Choice(["json", "csv", "bundle"], case_sensitive=False), required=True)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="-",
    metavar="PATH",
    help="A table's file (default: standard output), or a bundle's folder.",
)
@click.option("--kernels-only", is_flag=True, help="Use our kernel even where cuBLASLt was faster.")
@click.option("--shape", "shapes", multiple=True, metavar="MxNxK", help="Only this shape. Repeatable.")
@filter_options
@database_option
def export(form: str, out: Path, kernels_only: bool, database: Path, **filters: Any) -> None:
    """Write the winners as a table, or as a bundle that runs them. Needs no GPU.

    \b
    Examples:
      tune export --format bundle --out bundle
      tune export --format csv --out winners.csv --dtype bf16
    """
    from tuner._bundle.folder import write_bundle
    from tuner._bundle.manifest import pack
    from tuner._cli.selection import stored_entries, stored_winners
    from tuner._export.header import HEADER, c_header
    from tuner._export.tables import csv_table, json_table

    if form == "bundle" and out == _STANDARD_OUTPUT:
        raise InputError("A bundle is a folder. Name it with --out.")
    results = stored_winners(database, **filters)
    if not results:
        raise TunerError(f"{database} holds no such winners. See tune db list, or add one with tune gemm.")
    try:
        if form == "bundle":
            entries = stored_entries(database, results, kernels_only=kernels_only)
            write_bundle(out, pack(entries, {HEADER: c_header(entries).encode()}))
        else:
            _write_table((json_table if form == "json" else csv_table)(results, kernels_only), out, database)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Check the folder and its permissions.") from None
    if out != _STANDARD_OUTPUT:
        click.echo(f"Wrote {len(results)} entries to {out}.", err=True)


def _write_table(text: str, out: Path, database: Path) -> None:
    from tuner._files import replace_file

    if out == _STANDARD_OUTPUT:
        click.echo(text, nl=False)
    elif out.exists() and out.samefile(database):
        raise InputError(f"--out {out} is the database itself. Name another file.")
    elif out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a regular file. Name a file, or leave --out off for standard output.")
    else:
        replace_file(out.resolve(), text.encode())
