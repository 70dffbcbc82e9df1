"""`tune doctor`."""

from pathlib import Path

import click

from tuner._cli.arguments import database_option, json_option


@click.command()
@database_option
@json_option
def doctor(database: Path, as_json: bool) -> None:
    """Check the compiler, driver, GPUs, cuBLASLt, cache and database.

    Exits 1 if something is broken. A machine with no GPU gets a warning only, since dry runs and the
    database commands work there.
    """
    from tuner._cli import printing
    from tuner._inspect.doctor import diagnose

    findings = diagnose(database)
    if as_json:
        printing.print_json([finding._asdict() for finding in findings])
    else:
        for finding in findings:
            printing.print_text(f"{finding.status:8}{finding.check:10}{finding.detail}".replace("\n", "\n" + " " * 18))
    if any(finding.status == "error" for finding in findings):
        raise click.exceptions.Exit(1)
