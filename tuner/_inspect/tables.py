"""The winners as a JSON or CSV table."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from tuner._core.results import Result
from tuner._inspect.records import result_record

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _records(results: Sequence[Result], kernels_only: bool) -> list[dict[str, Any]]:
    return [result_record(result) | ({"backend": "kernel"} if kernels_only else {}) for result in results]


def json_table(results: Sequence[Result], kernels_only: bool) -> str:
    return json.dumps(_records(results, kernels_only), indent=2) + "\n"


def csv_table(results: Sequence[Result], kernels_only: bool) -> str:
    records = _records(results, kernels_only)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0])
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
