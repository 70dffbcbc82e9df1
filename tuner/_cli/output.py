"""Where `--out` sends a command's text."""

from pathlib import Path

import click

from tuner._core.errors import InputError
from tuner._core.files import draft_of, require_replaceable, write_user_file

STANDARD_OUTPUT = Path("-")


def cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {out}: {error.strerror}. Check the folder and its permissions.")


def require_writable(out: Path) -> None:
    """For a command that would otherwise find out only after long work."""
    try:
        require_replaceable(out)
        with draft_of(out.resolve()) as draft:
            draft.touch()
    except OSError as error:
        raise cannot_write(out, error) from None


def write_output(text: str, out: Path) -> None:
    """A file is replaced in one step."""
    if out == STANDARD_OUTPUT:
        click.echo(text, nl=False)
        return
    try:
        write_user_file(out, text)
    except OSError as error:
        raise cannot_write(out, error) from None
