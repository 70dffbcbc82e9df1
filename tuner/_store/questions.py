"""A user's own SQL, which may only read."""

import sqlite3
from typing import Any

from sqlite_utils import Database

from tuner._core.errors import InputError, TunerError

_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_DESCRIBING_PRAGMAS = ("table_info", "table_xinfo", "index_list", "index_info", "foreign_key_list")


def _authorise(action: int, first: str | None, *_: object) -> int:
    """The file is open read-only, but that would still let a statement attach or write another."""
    describes = action == sqlite3.SQLITE_PRAGMA and first in _DESCRIBING_PRAGMAS
    # SQLite asks about this when it first sets up a function such as json_each, and changes nothing.
    declares = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READS or describes or declares else sqlite3.SQLITE_DENY


def ask(db: Database, statement: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The names of the columns, and the rows."""
    db.conn.set_authorizer(_authorise)
    db.conn.set_progress_handler(lambda: 0, 100_000)  # Python sees Ctrl-C only while its own code runs
    try:
        cursor = db.conn.execute(statement)
        found = cursor.fetchall()
    except (sqlite3.Error, ValueError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_INTERRUPT":
            raise TunerError("The statement was interrupted.") from None
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_BUSY")):
            raise
        if "authoriz" in str(error):
            raise InputError("That statement does more than read. Give one SELECT.") from None
        remedy = "Give one SELECT, of a view such as results, trial_log or run_log."
        raise InputError(f"SQLite refused the statement: {str(error).rstrip('.')}. {remedy}") from None
    finally:
        db.conn.set_authorizer(None)
    if cursor.description is None:
        raise InputError("The statement is empty. Try: SELECT * FROM results")
    return [column[0] for column in cursor.description], found
