"""Picks winners out of the database for the commands that only read."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlite_utils import Database

from tuner._core.card import matching_names
from tuner._core.entry import Entry
from tuner._core.errors import InputError, TunerError
from tuner._core.formats import parse_dtype, parse_layout
from tuner._core.problem import Problem
from tuner._core.ranges import parse_shape_range
from tuner._core.results import Result
from tuner._deploy.bundle.reading import list_bundle, read_bundle
from tuner._deploy.lookup import Index
from tuner._store.connection import reading
from tuner._store.evidence import with_arithmetic
from tuner._store.own import OwnReader
from tuner._store.reader import Reader, Selector


def make_selector(
    db: Database, database: Path, gpu: str | None, shapes: Sequence[str], dtype: str | None, layout: str | None
) -> Selector:
    sizes = {parse_shape_range(shape) for shape in shapes}
    dtype, layout = dtype and parse_dtype(dtype), layout and parse_layout(layout)
    names = sorted({card.name for card in Reader(db).gpus()})
    chosen = None if gpu is None else matching_names(gpu, names)
    if chosen == []:
        raise InputError(f"{database} has no results from a GPU named {gpu!r}. It has: {', '.join(names) or 'none'}.")
    return lambda card, problem, first_m: (
        (chosen is None or card.name in chosen)
        and (
            not sizes
            or any(low <= problem.m and first_m <= m and (n, k) == (problem.n, problem.k) for low, (m, n, k) in sizes)
        )
        and dtype in (None, problem.dtype)
        and layout in (None, problem.layout)
    )


def reader_for(db: Database, database: Path, kernel: str | None) -> Reader:
    """`kernel` is the file of a user's kernel, for the results of its present source, or its name, for the latest."""
    if kernel is None:
        return Reader(db)
    from tuner._kernels.own.reading import read_definition

    is_file = os.path.exists(kernel) or kernel.endswith(".toml")  # noqa: PTH110 - it takes a name of any length
    wanted = read_definition(Path(kernel)).scope if is_file else {"kernel": kernel.lower()}
    if not (store := OwnReader(db, wanted)).has_results:
        what = f"{kernel} as it is now" if is_file else f"a kernel named {kernel[:40]!r}"
        raise TunerError(f"{database} has no results for {what}. Tune it with: tune gemm --shape MxNxK --kernel FILE")
    return store


def stored_results(
    database: Path,
    gpu: str | None = None,
    shapes: Sequence[str] = (),
    dtype: str | None = None,
    layout: str | None = None,
    *,
    kernel: str | None = None,
    searches: bool = False,
) -> list[Result]:
    """Returns the selected winners and intervals. `searches` adds their trials and runners-up, which is slower."""
    with reading(database) as db:
        store = reader_for(db, database, kernel)
        selects = make_selector(db, database, gpu, shapes, dtype, layout)
        return store.results_of(store.headlines(selects), searches=searches)


def stored_entries(database: Path, results: Sequence[Result], *, kernels_only: bool = False) -> list[Entry]:
    with reading(database) as db:
        kernel = functools.cache(Reader(db).kernel)
        return with_arithmetic(db, (Entry.of(x, kernel(x.best.digest), kernels_only=kernels_only) for x in results))


@contextlib.contextmanager
def table_index(database: Path, bundle: Path | None, problems: Sequence[Problem]) -> Iterator[Index]:
    """Enough of the bundle, if one is named, or else of the database, to look up these problems."""
    if bundle:
        yield Index(list_bundle(bundle, problems))
        return
    with reading(database) as db:
        yield Index(Reader(db).listings(problems), Reader(db).tuned_cards())


def table_entries(database: Path, bundle: Path | None) -> list[Entry]:
    """Returns the entries of the bundle if one is named, else those that exporting the database would give."""
    return read_bundle(bundle) if bundle else stored_entries(database, stored_results(database))
