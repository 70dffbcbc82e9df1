"""Says what shape the wrong elements of a result make, since that usually names the mistake."""

import numpy as np
from numpy.typing import NDArray

# A region is named if no wrong element is outside it, and this share of it is wrong. Some are right by chance.
_MOSTLY = 0.8
_MAX_PERIOD = 512
_LISTED = 4


def describe_pattern(marks: bytes, m: int, n: int) -> str | None:
    """`marks` has a byte for each element of a batch of M x N matrices, which is 1 where that is wrong."""
    every = np.frombuffer(marks, np.bool_).reshape(-1, m, n)
    products = np.asarray(every.any((1, 2)))
    if not products.any():
        return None
    pattern = _in_one(every[products.argmax()])
    return pattern if products.all() else f"{pattern}, in {_spelled(products, 'product') or 'some products'}"


def _in_one(wrong: NDArray[np.bool_]) -> str:
    rows, columns = np.asarray(wrong.any(1)), np.asarray(wrong.any(0))
    if wrong.sum() >= _MOSTLY * rows.sum() * columns.sum():
        if rows.all() and columns.all():
            return _edges(wrong) or "all over"
        sides = [_spelled(side, name) for side, name in ((rows, "row"), (columns, "column")) if not side.all()]
        if all(sides):
            is_corner = len(sides) == 2 and all(_is_tail(side) for side in (rows, columns))
            return "the last tile, " * is_corner + " by ".join(filter(None, sides))
    return _edges(wrong) or f"scattered over {rows.sum()} rows and {columns.sum()} columns"


def _edges(wrong: NDArray[np.bool_]) -> str | None:
    """Recognises whole last rows together with whole last columns."""
    rows, columns = wrong.mean(1) >= _MOSTLY, wrong.mean(0) >= _MOSTLY
    if _is_tail(rows) and _is_tail(columns) and not wrong[: rows.argmax(), : columns.argmax()].any():
        return f"both edges, {_spelled(rows, 'row')} and {_spelled(columns, 'column')}"
    return None


def _is_tail(chosen: NDArray[np.bool_]) -> bool:
    return bool(chosen[chosen.argmax() :].all() and not chosen[0])


def _spelled(chosen: NDArray[np.bool_], name: str) -> str | None:
    """Names one run of places, or a run that repeats, or a few."""
    places = np.flatnonzero(chosen)
    first, last = int(places[0]), int(places[-1])
    if last - first + 1 == len(places):
        return f"every {name} from {first} on" if _is_tail(chosen) else _run(name, first, last)
    for period in range(2, min(_MAX_PERIOD, len(chosen) // 2) + 1):
        if (chosen[period:] == chosen[:-period]).all():
            within = np.flatnonzero(chosen[:period])
            is_run = within[-1] - within[0] + 1 == len(within)
            return f"{_run(name, within[0], within[-1]) if is_run else f'{len(within)} {name}s'} of every {period}"
    return f"{name}s {', '.join(map(str, places))}" if len(places) <= _LISTED else None


def _run(name: str, first: int, last: int) -> str:
    return f"{name} {first}" if first == last else f"{name}s {first} to {last}"
