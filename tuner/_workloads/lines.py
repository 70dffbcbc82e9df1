"""A text file as a stream of numbered lines, in bounded memory. It is read once, so it may be a pipe."""

import codecs
import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from tuner._errors import InputError

MAX_LINE = 2**20

Line: TypeAlias = tuple[int, str]


class LineError(InputError):
    """The importer puts the file's name in front."""

    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {cause}")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("tuner.cp1252", _as_windows_1252)


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Iterator[Line]]:
    """Decodes UTF-8, UTF-16 or Windows-1252. Every line but an unfinished last one ends in a newline."""
    try:
        with path.open("rb") as file:
            encoding = _encoding(file.peek(4))
            with io.TextIOWrapper(file, encoding, errors="tuner.cp1252") as text:
                yield _numbered(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:4]]
    if zeros in ([False, True] * 2, [True, False] * 2):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8-sig"


def _numbered(text: io.TextIOBase) -> Iterator[Line]:
    for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE + 1), ""), 1):
        if "\0" in line:
            raise LineError(number, "This is not a text file. Unpack it, or save it as UTF-8 text.")
        if len(line) > MAX_LINE:
            raise LineError(number, f"It is over {MAX_LINE:,} characters long. Check that this is the right file.")
        yield number, line
