"""JSON: parsing it within limits, and our own list of problems."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tuner._errors import InputError
from tuner._workloads.lines import Line, LineError
from tuner._workloads.records import DEEPBENCH_FIELDS, FIELDS, field_name, read_record
from tuner._workloads.workload import Skip, Use

MAX_CHARACTERS = 8 * 2**20
MAX_NESTING = 32
# A string may be unfinished, so that no quote is ever scanned twice.
_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')


def parse(lines: Iterable[Line]) -> Any:
    texts, size, depth = [], 0, 0
    for number, line in lines:
        texts.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise LineError(number, f"JSON may be up to {MAX_CHARACTERS >> 20} MiB. Check that this is the right file.")
        for token in _STRUCTURE.findall(line):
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


def problems_in(document: Any) -> list[Any] | None:
    """The items of a list of ours, or None for any other document."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if isinstance(listed := document.get("problems"), list):
        return listed
    names = set(map(field_name, document))
    return [document] if names >= set("mnk") or "shape" in names else None


def read(items: Sequence[Any]) -> Iterator[Use | Skip]:
    for number, item in enumerate(items, 1):
        try:
            fields = _fields({"shape": item} if isinstance(item, str) else item)
            yield read_record(fields, f"item {number}", deepbench=any(name in fields for name in DEEPBENCH_FIELDS))
        except InputError as error:
            raise InputError(f"Item {number}: {error}") from None


def _fields(item: Any) -> dict[str, str]:
    if not isinstance(item, dict):
        raise InputError('It is not a problem. Write one as: {"m": 16, "n": 4096, "k": 4096, "count": 32}')
    fields = {}
    for key, value in item.items():
        if (name := field_name(key)) in FIELDS and value is not None and (text := str(value).strip()):
            if name in fields:
                raise InputError(f"It has {name} twice. Keep one.")
            fields[name] = text
    return fields
