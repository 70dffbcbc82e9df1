"""Picks winners out of the database for the commands that only read."""

from pathlib import Path

from tuner._errors import InputError
from tuner._results import Result
from tuner._store.connection import reading
from tuner._store.reader import Reader


def stored_winners(database: Path, gpu: str | None) -> list[Result]:
    with reading(database) as db:
        results = Reader(db).winners()
    if gpu is None:
        return results
    names, wanted = sorted({result.gpu.name for result in results}), gpu.strip().casefold()
    chosen = [name for name in names if name.casefold() == wanted] or [
        name for name in names if wanted in name.casefold()
    ]
    if not chosen:
        raise InputError(f"{database} has no results from a GPU named {gpu!r}. It has: {', '.join(names) or 'none'}.")
    return [result for result in results if result.gpu.name in chosen]
