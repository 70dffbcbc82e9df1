"""CSV with a header, as people and spreadsheets save it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tuner._core.errors import InputError
from tuner._workloads.columns import DEEPBENCH_FIELDS, field_of, plain_name
from tuner._workloads.lines import Line, LineError
from tuner._workloads.sheet import Sheet
from tuner._workloads.workload import Found, Skip, Use

_DELIMITERS = ",;\t|"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+")
_SIZE = re.compile(r"[\s\"]*\d")
_CLOSE_THE_QUOTE = 'Close the quote, and write one that is inside a quoted cell as "".'


class Header(NamedTuple):
    line: int
    delimiter: str


def find_header(lines: Sequence[Line]) -> Header | None:
    """A cell that says `shape` may be a title over the columns m, n and k, so those come first."""
    for wanted, (number, text), delimiter in itertools.product((set("mnk"), {"shape"}), lines, _DELIMITERS):
        cells = next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        if wanted <= set(map(plain_name, cells)):
            return Header(number, delimiter)
    return None


def read(lines: Iterable[Line], header: Header) -> Iterator[Found]:
    """Whatever stands above the header is a title. An error names the line on which its row begins."""
    first, delimiter = header
    texts = (text for number, text in lines if number >= first)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, number = None, first
    try:
        for cells in reader:
            rows = rows or _Rows(cells, delimiter)
            if first + reader.line_num > number + 1:
                rows.require_no_row_within(cells)
            if found := rows.read(cells, number):
                yield found
            number = first + reader.line_num
    except LineError:  # from reading the next line
        raise
    except csv.Error as error:
        raise LineError(number, f"It is not valid CSV ({error}). {_CLOSE_THE_QUOTE}") from None
    except InputError as error:
        raise LineError(number, error) from None
    yield from rows.sheet.notes() if rows else ()


class _Rows:
    def __init__(self, header: Sequence[str], delimiter: str) -> None:
        self._names, self._delimiter = list(map(plain_name, header)), delimiter
        self.sheet = Sheet("column", deepbench=any(name in self._names for name in DEEPBENCH_FIELDS))
        known = {
            column: name for column, name in enumerate(self._names) if field_of(name, "1") or field_of(name, "half")
        }
        if twice := [name for name, count in Counter(known.values()).items() if count > 1]:
            raise InputError(f"The column {twice[0]} appears twice. Keep one.")
        for title in header:
            self.sheet.add_column(title)
        self._needed = max(known) + 1
        sizes = "mnk" if set("mnk") <= set(self._names) else ["shape"]
        self._sizes = [self._names.index(name) for name in sizes]

    def require_no_row_within(self, cells: Sequence[str]) -> None:
        """Two stray quotes make valid CSV, in which the rows between them are the text of one cell."""
        for line in self._delimiter.join(cells).split("\n")[1:]:
            parts = line.split(self._delimiter)
            if len(parts) >= self._needed and all(_SIZE.match(parts[column]) for column in self._sizes):
                raise InputError(f"A quoted cell runs on into the row {line[:40]!r}. {_CLOSE_THE_QUOTE}")

    def read(self, raw: Sequence[str], number: int) -> Use | Skip | None:
        cells = list(map(str.strip, raw))
        if not any(cells) or self._is_header(cells):
            return None
        if cells[0].startswith("#"):
            if len(cells) < self._needed or not any(cells[1:]):
                return None
            if not _SPREADSHEET_ERROR.fullmatch(cells[0]):
                return Skip("a row that begins with # is a comment", number)
        if len(cells) < self._needed or any(cells[len(self._names) :]):
            raise InputError(f"it has {len(cells)} cells, and the header has {len(self._names)}. Correct that line.")
        return self.sheet.read({column: cell for column, cell in enumerate(cells) if cell}, number)

    def _is_header(self, cells: Sequence[str]) -> bool:
        """Tables that were joined end to end repeat it."""
        if len(cells) < self._needed or cells[self._sizes[0]].isdigit():
            return False
        return list(map(plain_name, cells[: self._needed])) == self._names[: self._needed]
