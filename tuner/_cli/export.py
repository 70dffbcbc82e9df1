"""`tune export`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import filter_options, kernel_option, shapes_option, source_options
from tuner._cli.output import STANDARD_OUTPUT, cannot_write, require_writable, write_output
from tuner._core.errors import InputError, TunerError

if TYPE_CHECKING:
    from tuner._core.entry import Entry


@click.command()
@click.option(
    "--format", "form", type=click.Choice(["json", "csv", "bundle", "optuna"], case_sensitive=False), required=True
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="-",
    metavar="PATH",
    help="A table's file (default: standard output), a bundle's folder, or the studies' file.",
)
@click.option("--kernels-only", is_flag=True, help="Use our kernel even where cuBLASLt is expected to win.")
@click.option("--checksums", is_flag=True, help="Add the checked kernels that load(check_every=N) needs.")
@kernel_option
@shapes_option
@filter_options
@source_options
def export(form: str, out: Path, kernels_only: bool, checksums: bool, database: Path, **filters: Any) -> None:
    """Write the winners as a table, or as a bundle that runs them, or the trials as Optuna's studies. Needs no GPU.

    \b
    Examples:
      tune export --format bundle --out bundle
      tune export --format csv --out winners.csv --dtype bf16
      tune export --format optuna --out study.db --shape 16x4096x4096
    """
    from tuner._cli.selection import stored_entries, stored_results
    from tuner._deploy.exporting import export_bundle
    from tuner._inspect.tables import csv_table, json_table

    if checksums and form != "bundle":
        raise InputError("--checksums adds kernels to a bundle. Give --format bundle, or leave it out.")
    if form == "optuna":
        _export_studies(out, database, **filters)
        return
    if form == "bundle" and out == STANDARD_OUTPUT:
        raise InputError("A bundle is a folder. Name it with --out.")
    results = stored_results(database, **filters)
    if not results:
        raise TunerError(f"{database} holds no such winners. See tune db list, or add one with tune gemm.")
    if form == "bundle":
        entries = stored_entries(database, results, kernels_only=kernels_only)
        try:
            export_bundle(out, _with_checksums(entries) if checksums else entries)
        except OSError as error:
            raise cannot_write(out, error) from None
    else:
        write_output((json_table if form == "json" else csv_table)(results, kernels_only), out)
    if out != STANDARD_OUTPUT:
        click.echo(f"Wrote {len(results):,} {'entry' if len(results) == 1 else 'entries'} to {out}.", err=True)


def _with_checksums(entries: list["Entry"]) -> list["Entry"]:
    from tuner._kernels.compiler.templates import Templates
    from tuner._tuning.soak import with_checked_kernels

    entries, skipped = with_checked_kernels(entries, Templates())
    for reason, count in Counter(found.reason for found in skipped).items():
        click.echo(f"{reason} That leaves {count:,} of the entries unchecked.", err=True)
    return entries


def _export_studies(out: Path, database: Path, kernel: str | None, **filters: Any) -> None:
    from tuner._cli.selection import make_selector, reader_for
    from tuner._inspect.studies import write_studies
    from tuner._store.connection import reading

    if out == STANDARD_OUTPUT:
        raise InputError("Optuna's studies are a database of their own. Name it with --out.")
    require_writable(out)
    with reading(database) as db:
        logs = reader_for(db, database, kernel).trial_logs(make_selector(db, database, **filters))
    if not any(log.trials for log in logs):
        raise TunerError(f"{database} holds no such trials. See tune db list, or add some with tune gemm.")
    count = write_studies(logs, out.resolve())
    command = f"optuna-dashboard {shlex.quote(f'sqlite:///{out}')}"
    click.echo(f"Wrote {count:,} {'study' if count == 1 else 'studies'} to {out}. Open it with: {command}", err=True)
