"""Opens the database safely: a file that is not ours to change is never written.

It keeps SQLite's rollback journal. WAL fails on the network file systems where clusters keep their homes.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database

from tuner._core.errors import InputError, TunerError
from tuner._store.schema import APPLICATION_ID, MIGRATIONS

_BUSY_LIMIT_S = 60
_OLDEST_SQLITE = 3, 26
_ELSEWHERE = "Name another file with --db."


@contextlib.contextmanager
def transaction(db: Database) -> Iterator[None]:
    """Takes the write lock up front. A deferred transaction that meets another writer fails without waiting."""
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.commit()
    except BaseException:
        db.rollback()
        raise


@contextlib.contextmanager
def reading(path: Path, *, missing_ok: bool = False) -> Iterator[Database]:
    """Never creates or changes the file. An empty or older one is brought up to date in memory."""
    with _explained(path), contextlib.ExitStack() as stack:
        if path.exists():
            db = stack.enter_context(_open_untouched(path))
        elif missing_ok:
            db = stack.enter_context(Database(memory=True, execute_plugins=False))
        else:
            raise InputError(f"There is no database at {path}. Make one with tune gemm, or name one with --db.")
        if MIGRATIONS.pending(db):
            copy = stack.enter_context(Database(memory=True, execute_plugins=False))
            db.conn.backup(copy.conn)
            _migrate(db := copy)
        yield db


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[Database]:
    """A temporary copy, which holds no lock on the file and does not change while others write to that."""
    with Database(sqlite3.connect(""), execute_plugins=False) as copy:
        with reading(path) as db:
            db.conn.backup(copy.conn)
        yield copy


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Database]:
    with _explained(path):
        require_writable(path)
        if path.exists():
            with _open_untouched(path) as db:
                require_whole(db)
        with _connect(path, "rwc") as db:
            db.execute("PRAGMA foreign_keys = ON")
            with transaction(db):
                _require_ours(db, path)
                _migrate(db)
            yield db


def require_writable(path: Path) -> None:
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InputError(f"The folder of the database {path} does not exist. Create it. {_ELSEWHERE}")
    # The journal goes beside the file. Mode bits count even for root: they say what the owner meant.
    for place in (path, folder) if path.exists() else (folder,):
        if not os.access(place, os.W_OK) or not place.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
            what = f"The database {path}" if place is path else f"The folder of the database {path}"
            raise InputError(f"{what} is read-only. Make it writable, or name a copy with --db.")


def require_whole(db: Database) -> None:
    """Reads every page, so it is for use before writing, not before every look-up."""
    if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(finding.splitlines()[-1])


def _connect(path: Path, mode: str) -> Database:
    connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True, timeout=_BUSY_LIMIT_S)
    return Database(connection, execute_plugins=False)


@contextlib.contextmanager
def _open_untouched(path: Path) -> Iterator[Database]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. {_ELSEWHERE}")
    with contextlib.ExitStack() as stack:
        db = stack.enter_context(_connect(path, "ro"))
        try:
            _require_ours(db, path)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
                raise
            # A writer was killed in mid-commit. Rolling that back is a write, so do it to a copy.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "copy.db"
            with contextlib.suppress(FileNotFoundError):  # another writer has just rolled it back
                shutil.copyfile(f"{path.resolve()}-journal", f"{copy}-journal")
            shutil.copyfile(path, copy)
            db = stack.enter_context(_connect(copy, "rw"))
            _require_ours(db, path)
        yield db


def _require_ours(db: Database, path: Path) -> None:
    # One statement, so that it cannot straddle another process's creating of the schema.
    application, version, objects = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes a file of one byte for an empty database.
    if (application != APPLICATION_ID and (application or version or objects)) or path.stat().st_size == 1:
        raise InputError(f"{path} is not a gemm-tuner database, and was left untouched. {_ELSEWHERE}")
    known = len(MIGRATIONS.pending(Database(memory=True, execute_plugins=False)))
    if version > known:
        raise InputError(
            f"{path} was written by a newer gemm-tuner (schema {version}; this one reads up to {known}). "
            "Upgrade gemm-tuner, or name another file with --db."
        )


def _require_capable_sqlite() -> None:
    """Python uses the system's library, which on long-lived clusters is old."""
    remedy = "Use a Python with a newer SQLite, such as conda-forge's or uv's."
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        oldest = ".".join(map(str, _OLDEST_SQLITE))
        raise TunerError(f"This Python has SQLite {sqlite3.sqlite_version}, and {oldest} or later is needed. {remedy}")
    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("SELECT json('1')")
    except sqlite3.OperationalError:
        raise TunerError(f"This Python's SQLite {sqlite3.sqlite_version} lacks the JSON functions. {remedy}") from None


def _migrate(db: Database) -> None:
    if MIGRATIONS.pending(db):
        # A released migration calls iif, which SQLite has only from 3.32.
        db.conn.create_function("iif", 3, lambda condition, yes, no: yes if condition else no)
        MIGRATIONS.apply(db)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS.applied(db))}")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    _require_capable_sqlite()
    try:
        yield
    except (sqlite3.Error, zlib.error, json.JSONDecodeError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            raise TunerError(
                f"Another process has kept {path} locked for {_BUSY_LIMIT_S} s. Stop it, then retry."
            ) from None
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")):
            raise TunerError(f"Cannot use {path}: {error}. Check its permissions and the free disk space.") from None
        state = "is damaged or not a database" if name == "SQLITE_NOTADB" else "is damaged"
        raise InputError(f"{path} {state} ({error}). Restore it from a copy, or name another file with --db.") from None
