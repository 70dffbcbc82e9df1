"""Where `--out` sends a command's text."""

from pathlib import Path

import click

from tuner._errors import InputError
from tuner._files import replace_file

STANDARD_OUTPUT = Path("-")


def cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {out}: {error.strerror}. Check the folder and its permissions.")


def write_output(text: str, out: Path, database: Path) -> None:
    """A file is replaced in one step."""
    if out == STANDARD_OUTPUT:
        click.echo(text, nl=False)
        return
    try:
        if out.exists() and out.samefile(database):
            raise InputError(f"--out {out} is the database itself. Name another file.")
        if out.exists() and not out.is_file():
            raise InputError(f"--out {out} is not a regular file. Name a file, or - for standard output.")
        replace_file(out.resolve(), text.encode())
    except OSError as error:
        raise cannot_write(out, error) from None
