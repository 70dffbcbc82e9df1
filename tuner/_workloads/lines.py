"""A text file as a stream of numbered lines, in bounded memory. It is read once, so it may be a pipe."""

import functools
from collections.abc import Iterator
from typing import TextIO, TypeAlias

from tuner._core.errors import InputError
from tuner._core.text import MAX_CHARACTERS

Line: TypeAlias = tuple[int, str]


class LineError(InputError):
    """The importer puts the file's name in front."""

    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {cause}")


def numbered_lines(text: TextIO) -> Iterator[Line]:
    """Every line but an unfinished last one ends in a newline."""
    for number, line in enumerate(iter(functools.partial(text.readline, MAX_CHARACTERS + 1), ""), 1):
        if "\0" in line:
            raise LineError(number, "This is not a text file. Unpack it, or save it as UTF-8 text.")
        if len(line) > MAX_CHARACTERS:
            raise LineError(number, f"It is over {MAX_CHARACTERS >> 20} MiB long. Check that this is the right file.")
        yield number, line
