"""Text, tables and JSON. Nothing is parsed as markup, since names come from files and databases."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

_WORDY = ("kernel", "gpu", "shape", "dtype", "layout", "family", "group", "config", "layers", "fate", "")
# rich takes about a millisecond over each row, so a longer table that fits the terminal is laid out here.
_MAX_RICH_ROWS = 200
_CONTROLS = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f]")


def print_json(records: Sequence[Mapping[str, Any]]) -> None:
    """A long list has an object to a line, which is several times as quick to write."""
    long = len(records) > _MAX_RICH_ROWS
    click.echo("[\n" + ",\n".join(map(json.dumps, records)) + "\n]" if long else json.dumps(records, indent=2))


def print_text(text: str, *, stderr: bool = False) -> None:
    _console(stderr).print(_harmless(text), soft_wrap=True)


def print_paragraph(text: str) -> None:
    _console(False).print(_harmless(text))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, stderr: bool = False, wordy: Collection[str] = _WORDY
) -> None:
    """Columns are aligned to the right, unless their header is `wordy`."""
    console, cells = _console(stderr), [[*map(_harmless, row), *[""] * (len(headers) - len(row))] for row in rows]
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    if len(cells) > _MAX_RICH_ROWS and sum(widths) + 2 * len(widths) <= console.width:
        line = "  ".join(f"{{:{'<' if name in wordy else '>'}{w}}}" for name, w in zip(headers, widths, strict=True))
        click.echo("\n".join(["", *(f" {line.format(*row)}" for row in (headers, *cells)), ""]), err=stderr)
        return
    columns = (Column(header, justify="left" if header in wordy else "right", overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in cells:
        table.add_row(*row)
    console.print(table)


def _harmless(text: str) -> str:
    """A control character could rewrite the terminal."""
    return text if text.isprintable() else _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


def _console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
