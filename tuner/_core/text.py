"""Opens people's text files. This is the one place where their bytes become text."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tuner._core.errors import InputError

# The most text that is held at once: a whole file that is not streamed, or one line of a file that is.
MAX_CHARACTERS = 8 * 2**20
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Streams a file or a pipe, with every kind of line ending as a newline. Its first 8 MiB decide the encoding."""
    import chardet  # slow to import, and most commands read no file of the user's

    try:
        # The outer buffer fills even from a pipe, of which a single read returns only what has arrived so far.
        with path.open("rb") as file, io.BufferedReader(file, MAX_CHARACTERS) as buffered:
            found = chardet.detect(buffered.peek(), max_bytes=MAX_CHARACTERS, include_encodings=_ENCODINGS)
            with io.TextIOWrapper(buffered, found["encoding"] or "utf-8", errors="replace") as text:
                yield text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS >> 20} MiB. Check that it is the right file.")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text
