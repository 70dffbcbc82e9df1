"""JSON: parsing it within limits, and our own list of problems."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tuner._core.errors import InputError
from tuner._core.text import MAX_CHARACTERS
from tuner._workloads.columns import plain_name
from tuner._workloads.lines import Line, LineError
from tuner._workloads.sheet import Sheet
from tuner._workloads.workload import Found, Note

MAX_NESTING = 32
# A string may be unfinished, so that no quote is ever scanned twice.
_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')


def parse(lines: Iterable[Line]) -> Any:
    texts, size, depth = [], 0, 0
    for number, line in lines:
        texts.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise LineError(number, f"JSON may be up to {MAX_CHARACTERS >> 20} MiB. Check that this is the right file.")
        for token in map(re.Match.group, _STRUCTURE.finditer(line)):
            if (depth := depth + (token in "[{") - (token in "]}")) > MAX_NESTING:
                raise LineError(number, f"JSON may nest {MAX_NESTING} deep. Check that this is the right file.")
    try:
        return json.loads("".join(texts), object_pairs_hook=_object, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise LineError(error.lineno, f"It is not valid JSON at column {error.colno}: {error.msg}.") from None


def _integer(text: str) -> int | float:
    """Python refuses to convert thousands of digits, and no size has more than a few."""
    return int(text) if len(text) < 40 else float(text)


def _object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise InputError(f"The key {key[:40]!r} appears twice, with different values. Keep one.")
    return found


def recognises(document: Any) -> bool:
    """Whether it is a list of problems, bare or under the key `problems`, or a single one."""
    if not isinstance(document, dict):
        return isinstance(document, list)
    names = set(map(plain_name, document))
    return isinstance(document.get("problems"), list) or names >= set("mnk") or "shape" in names


def read(document: Any) -> Iterator[Found]:
    items = document if isinstance(document, list) else [document]
    if isinstance(document, dict) and isinstance(document.get("problems"), list):
        items = document["problems"]
        if others := [repr(key[:60]) for key in document if key != "problems"]:
            yield Note(f"The keys beside problems are not read: {', '.join(others)}.")
    sheet = Sheet("key")
    column_of = functools.cache(sheet.add_column)
    for number, item in enumerate(items, 1):
        try:
            yield sheet.read({column_of(key): text for key, text in _cells(item)}, f"item {number}")
        except InputError as error:
            raise InputError(f"Item {number}: {error}") from None
    yield from sheet.notes()


def _cells(item: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(item, dict | str):
        raise InputError('It is not a problem. Write one as: {"m": 16, "n": 4096, "k": 4096, "count": 32}')
    for key, value in ({"shape": item} if isinstance(item, str) else item).items():
        if value is not None and (text := str(value).strip()):
            yield key, text
