"""Benchmark suites: CSV with the columns m, n and k, and optionally group, dtype and layout."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tuner._errors import InputError
from tuner._files import read_text
from tuner._problem import Problem, make_problem, parse_dimension

_DELIMITERS = ",;\t|"
_COLUMNS = ("group", "m", "n", "k", "dtype", "layout", "out_dtype", "epilogue", "batch")
_LINES_BEFORE_HEADER = 50
_UNGROUPED = "all"
_TOTALS = ("total", "totals", "subtotal", "grand total", "sum")


class SuiteRow(NamedTuple):
    """The problem is well-formed, but there may be no kernel for it."""

    group: str
    problem: Problem


def read_suite(path: Path, groups: Sequence[str] = ()) -> list[SuiteRow]:
    """The rows of the named groups, or all of them, in the file's order."""
    rows = []
    for line, cells in _records(path):
        try:
            rows.append(_row(cells))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise InputError(f"{path} has a header but no rows. Add a line for each shape.")
    present = {row.group.casefold(): row.group for row in rows}
    for group in groups:
        if group.casefold() not in present:
            raise InputError(f"{path} has no group {group!r}. Its groups: {', '.join(present.values())}.")
    wanted = {group.casefold() for group in groups} or present.keys()
    return [row._replace(group=present[row.group.casefold()]) for row in rows if row.group.casefold() in wanted]


def _names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip("\ufeff \t\xa0").lower()) for cell in cells]


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if {"m", "n", "k"} <= set(_names(cells)):
                return index, delimiter
    raise InputError(f"{path} has no header with the columns m, n and k. Start it with: group,m,n,k,dtype,layout")


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(read_text(path)).readlines()
    skipped, delimiter = _find_header(path, lines)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = _names(next(reader))
        if twice := [name for name in _COLUMNS if header.count(name) > 1]:
            raise csv.Error(f"the column {twice[0]} appears twice")
        if {"a_t", "b_t"} & set(header):
            raise csv.Error("a_t and b_t describe column-major products, and a suite is row-major")
        needed = max(index for index, name in enumerate(header) if name in _COLUMNS) + 1
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if not any(cells) or cells[0].startswith("#") or _names(cells) == header:
                continue
            if len(cells) < needed or any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            yield skipped + reader.line_num, {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}. Correct that line.") from None


def _whole_number(name: str, cell: str) -> int:
    """Spreadsheets write 4096.0 and 4 096. They also write 4.000, which could be 4 or 4000, so that is refused."""
    if re.fullmatch(r"\d{1,3}([ \xa0\u202f'_]\d{3})+", cell):
        cell = re.sub(r"\D", "", cell)
    # 1.024E+03 keeps every digit; 1.43E+04 has lost some.
    if (exact := re.fullmatch(r"(\d)[.,](\d+)[eE]\+?(\d{1,2})", cell)) and len(exact[2]) == int(exact[3]):
        cell = exact[1] + exact[2]
    return parse_dimension(name, re.sub(r"(?<=\d)[.,]00?$", "", cell))


def _row(cells: dict[str, str]) -> SuiteRow:
    group = "".join(filter(str.isprintable, cells.get("group", _UNGROUPED)))
    if group.casefold().rstrip(":") in _TOTALS:
        raise InputError(f"{group!r} looks like a spreadsheet's row of totals. Remove it, or rename the group.")
    m, n, k = (_whole_number(name.upper(), cells.get(name, "")) for name in "mnk")
    problem = make_problem(
        (m, n, k),
        cells.get("dtype", "bf16"),
        cells.get("layout", "nt"),
        out_dtype=cells.get("out_dtype"),
        epilogue=cells.get("epilogue", "none"),
        batch=_whole_number("batch", cells.get("batch", "1")),
    )
    return SuiteRow(group, problem)
