"""CSV with a header, as people and spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tuner._errors import InputError
from tuner._workloads.lines import Line, LineError
from tuner._workloads.records import DEEPBENCH_FIELDS, FIELDS, field_name, read_record
from tuner._workloads.workload import REMEMBERED, Skip, Use

_DELIMITERS = ",;\t|"
_REMEMBERED_LENGTH = 200
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+")


class Header(NamedTuple):
    line: int
    delimiter: str


def find_header(lines: Sequence[Line]) -> Header | None:
    """A cell that says `shape` may be a title over the columns m, n and k, so those come first."""
    for wanted, (number, text), delimiter in itertools.product((set("mnk"), {"shape"}), lines, _DELIMITERS):
        cells = next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        if wanted <= set(map(field_name, cells)):
            return Header(number, delimiter)
    return None


def read(lines: Iterable[Line], header: Header) -> Iterator[Use | Skip]:
    """Whatever stands above the header is a title."""
    first, delimiter = header
    reader = csv.reader((text for number, text in lines if number >= first), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = _Rows(next(reader))
        for cells in reader:
            if found := rows.read(cells, first + reader.line_num - 1):
                yield found
    except LineError:  # from reading the next line
        raise
    except csv.Error as error:
        raise LineError(first + reader.line_num - 1, f"{error}. Correct that line.") from None
    except InputError as error:
        raise LineError(first + reader.line_num - 1, error) from None


class _Rows:
    def __init__(self, header: Sequence[str]) -> None:
        self._header = list(map(field_name, header))
        if twice := [name for name in FIELDS if self._header.count(name) > 1]:
            raise csv.Error(f"the column {twice[0]} appears twice")
        self._columns = {name: index for index, name in enumerate(self._header) if name in FIELDS}
        self._deepbench = any(name in self._columns for name in DEEPBENCH_FIELDS)
        self._needed = max(self._columns.values()) + 1
        # A table with a row for each call repeats itself.
        self._known: dict[tuple[str, ...], Use] = {}

    def read(self, raw: Sequence[str], number: int) -> Use | Skip | None:
        cells = [cell.strip() for cell in raw]
        if not any(cells):
            return None
        if cells[0].startswith("#"):
            if len(cells) < self._needed or not any(cells[1:]):
                return None
            if not _SPREADSHEET_ERROR.fullmatch(cells[0]):
                return Skip("a row that begins with # is a comment", number)
        if len(cells) < self._needed or any(cells[len(self._header) :]):
            raise csv.Error(f"it has {len(cells)} cells, and the header has {len(self._header)}")
        values = tuple([cells[index] for index in self._columns.values()])
        if known := self._known.get(values):
            return known
        if all(field_name(value) == name for name, value in zip(self._columns, values, strict=True)):
            return None
        fields = {name: value for name, value in zip(self._columns, values, strict=True) if value}
        found = read_record(fields, number, deepbench=self._deepbench)
        if len(self._known) == REMEMBERED:
            self._known.clear()
        if isinstance(found, Use) and len("".join(values)) < _REMEMBERED_LENGTH:
            self._known[values] = found
        return found
