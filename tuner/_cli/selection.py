"""Picks winners out of the database for the commands that only read."""

from collections.abc import Sequence
from pathlib import Path

from sqlite_utils import Database

from tuner._bundle.folder import read_bundle
from tuner._errors import InputError
from tuner._formats import parse_dtype
from tuner._problem import parse_layout, parse_shape
from tuner._results import Result
from tuner._store.connection import reading
from tuner._store.reader import Reader, Selector
from tuner._table import Entry, matching_names


def make_selector(
    db: Database, database: Path, gpu: str | None, shapes: Sequence[str], dtype: str | None, layout: str | None
) -> Selector:
    sizes = {parse_shape(shape) for shape in shapes}
    dtype, layout = dtype and parse_dtype(dtype), layout and parse_layout(layout)
    names = sorted({card.name for card in Reader(db).gpus()})
    chosen = None if gpu is None else matching_names(gpu, names)
    if chosen == []:
        raise InputError(f"{database} has no results from a GPU named {gpu!r}. It has: {', '.join(names) or 'none'}.")
    return lambda card, problem: (
        (chosen is None or card.name in chosen)
        and (not sizes or (problem.m, problem.n, problem.k) in sizes)
        and dtype in (None, problem.dtype)
        and layout in (None, problem.layout)
    )


def stored_winners(
    database: Path,
    gpu: str | None = None,
    shapes: Sequence[str] = (),
    dtype: str | None = None,
    layout: str | None = None,
    *,
    searches: bool = True,
) -> list[Result]:
    with reading(database) as db:
        return Reader(db).winners(make_selector(db, database, gpu, shapes, dtype, layout), searches=searches)


def stored_entries(database: Path, results: Sequence[Result], *, kernels_only: bool = False) -> list[Entry]:
    with reading(database) as db:
        return [
            Entry.of(result, Reader(db).kernel(result.best.digest), kernels_only=kernels_only) for result in results
        ]


def table_entries(database: Path, bundle: Path | None) -> list[Entry]:
    """Those of the bundle if one is named, else those that exporting the database would give."""
    return read_bundle(bundle) if bundle else stored_entries(database, stored_winners(database, searches=False))
