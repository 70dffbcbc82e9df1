"""Reads rows of named cells, from a table or a JSON list, and says what it did with each name."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tuner._core.errors import InputError
from tuner._workloads.columns import DEEPBENCH_FIELDS, field_of, plain_name, precedence
from tuner._workloads.records import read_record
from tuner._workloads.workload import REMEMBERED, Note, Skip, Use

_REMEMBERED_LENGTH = 200
_MAX_MERGE_NOTES = 20
_LAYOUT_NAMES = ("transa", "transb", "trans_a", "trans_b")
_LAYOUT_HINT = " Give a row-major layout as layout, or column-major flags as a_t and b_t."


class _FirstRow(NamedTuple):
    """Where a problem first appeared in a group, with a hash of each cell there that was not read."""

    place: int | str
    unread: dict[int, int]


class _Reading(NamedTuple):
    use: Use
    columns: frozenset[int]
    first: _FirstRow


class Sheet:
    """Rows refer to columns by number. `noun` is what the file's format calls a column."""

    def __init__(self, noun: str, *, deepbench: bool = False) -> None:
        self._noun, self._deepbench = noun, deepbench
        self._titles: list[str] = []
        self._names: list[str] = []
        # The field that each column stands for, which is decided at its first value.
        self._fields: dict[int, str | None] = {}
        self._read: set[int] = set()
        self._passed_over: set[int] = set()
        # A table with a row for each call repeats itself.
        self._readings: dict[Hashable, _Reading] = {}
        self._first_rows: dict[Hashable, _FirstRow] = {}
        self._merges: list[Note] = []
        self._reported: set[int] = set()

    def add_column(self, title: str) -> int:
        self._titles.append(title.strip())
        self._names.append(plain_name(title))
        return len(self._titles) - 1

    def read(self, cells: dict[int, str], place: int | str) -> Use | Skip:
        """`cells` has those that are not empty."""
        fields = self._fields
        if not cells.keys() <= fields.keys():
            fields |= {new: field_of(self._names[new], cells[new]) for new in cells if new not in fields}
        key = tuple([cell for cell in cells.items() if fields[cell[0]]])
        reading = self._readings.get(key) or self._parse(key, cells, place)
        if isinstance(reading, Skip):
            return reading
        if reading.first.unread or not cells.keys() - reading.columns <= self._reported:
            self._compare(reading, cells, place)
        return reading.use

    def notes(self) -> Iterator[Note]:
        for column in sorted(self._read):
            if self._names[column] != self._fields[column]:
                yield Note(f"The {self._noun} {self._spell(column)} is read as {self._fields[column]}.")
        if unread := list(filter(self._is_unread, range(len(self._names)))):
            hint = _LAYOUT_HINT * any(self._names[column] in _LAYOUT_NAMES for column in unread)
            start = f"These {self._noun}s are" if len(unread) > 1 else f"This {self._noun} is"
            yield Note(f"{start} not read: {', '.join(map(self._spell, unread))}.{hint}")
        yield from self._merges

    def _parse(self, key: Sequence[tuple[int, str]], cells: dict[int, str], place: int | str) -> _Reading | Skip:
        chosen = self._choose(dict(key))
        columns = frozenset(column for agreeing in chosen.values() for column in agreeing)
        self._read |= columns
        fields = {field: cells[agreeing[0]] for field, agreeing in chosen.items()}
        use = read_record(fields, place, deepbench=self._deepbench or any(map(fields.get, DEEPBENCH_FIELDS)))
        if isinstance(use, Skip):
            return use
        if REMEMBERED in (len(self._readings), len(self._first_rows)):
            self._readings, self._first_rows = {}, {}
        row = _FirstRow(place, self._unread(cells, columns))
        reading = _Reading(
            use, columns, self._first_rows.setdefault((use.group.casefold(), use.problem, use.first_m), row)
        )
        if sum(len(text) for _, text in key) < _REMEMBERED_LENGTH:
            self._readings[key] = reading
        return reading

    def _choose(self, cells: dict[int, str]) -> dict[str, list[int]]:
        """The columns from which each field is read. Where there are several, they agree."""
        chosen: dict[str, list[int]] = {}
        for column in sorted(cells, key=lambda column: precedence(self._names[column])):
            others = chosen.setdefault(self._fields[column] or "", [])
            if not others or cells[others[0]].casefold() == cells[column].casefold():
                others.append(column)
            elif precedence(self._names[others[0]]) == precedence(self._names[column]):
                both = f"{self._spell(others[0])} and {self._spell(column)}"
                raise InputError(f"{both} both give {self._fields[column]}, and they differ. Keep one.")
        if chosen.keys() & set("mnk"):
            chosen.pop("shape", None)
        return chosen

    def _unread(self, cells: dict[int, str], read: frozenset[int]) -> dict[int, int]:
        """A hash of each cell that is not read, unless its column has been reported already."""
        unread = cells.keys() - read
        self._passed_over |= unread
        return {column: hash(cells[column]) for column in unread if column not in self._reported}

    def _compare(self, reading: _Reading, cells: dict[int, str], place: int | str) -> None:
        """Reports a row that differs from an earlier one, and yet is merged with it."""
        first = reading.first
        differing = {column for column, _ in self._unread(cells, reading.columns).items() ^ first.unread.items()}
        if (new := differing - self._reported) and len(self._merges) < _MAX_MERGE_NOTES:
            rows = " and ".join(f"line {x}" if isinstance(x, int) else x for x in (first.place, place))
            cause = f"They differ only in what is not read: {', '.join(map(self._spell, sorted(new)))}."
            self._merges.append(Note(f"{rows.capitalize()} are merged into {reading.use.problem}. {cause}"))
        self._reported |= differing
        for column in [column for column in first.unread if column in self._reported]:
            del first.unread[column]

    def _is_unread(self, column: int) -> bool:
        """A column with no values counts too, unless it has no name or a field's."""
        if column in self._fields:
            return column in self._passed_over
        return bool(self._names[column]) and field_of(self._names[column], "") is None

    def _spell(self, column: int) -> str:
        return repr(self._titles[column][:60]) if self._titles[column] else f"number {column + 1}"
