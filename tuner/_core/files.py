"""Finds the shipped data, and replaces files whole."""

import contextlib
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from tuner._core.errors import InputError

_SQLITE_MAGIC = b"SQLite format 3\0"
# A draft's name has a hash of the host that made it, and the id of the process.
_DRAFT = re.compile(r"\.gemm-tuner-([0-9a-f]{8})-([0-9]{1,7})-[0-9a-f]{8}\.(tmp|old)")
_ABANDONED_S = 86400


def data_path(name: str) -> Path:
    """`templates`, `search_spaces` or `tuning.db`: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_data" / name
    return installed if installed.exists() else package.parent / name


def replace_file(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new, never a part. The file keeps its permissions."""
    with draft_of(path) as draft:
        with draft.open("xb") as file:
            copy_permissions(path, draft)
            file.write(data)
        draft.replace(path)


def write_user_file(path: Path, text: str) -> None:
    require_replaceable(path)
    replace_file(path.resolve(), text.encode(errors="backslashreplace"))


def require_replaceable(path: Path) -> None:
    """Refuses a path that the user named if writing it would destroy a database or something that is no file."""
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a file.")
        with path.open("rb") as file:
            if file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
                raise InputError(f"{path} is a database, which writing there would destroy. Name another file.")


def copy_permissions(old: Path, new: Path) -> None:
    """Does nothing if there is no `old`. The owner is copied too where the process may do that."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        status = old.stat()
        shutil.copymode(old, new)
        os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Gives an unused name beside `path`, and afterwards removes whatever still has that name.

    It first removes the drafts that killed processes left in the same folder.
    """
    with contextlib.suppress(OSError):
        for other in filter(_is_abandoned, path.parent.glob(".gemm-tuner-*")):
            _remove(other)
    draft = path.with_name(f".gemm-tuner-{_host()}-{os.getpid()}-{secrets.token_hex(4)}.tmp")
    try:
        yield draft
    finally:
        _remove(draft)


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _is_abandoned(draft: Path) -> bool:
    """Another host's processes cannot be seen from here, so only age gives their drafts away."""
    if not (named := _DRAFT.fullmatch(draft.name)):
        return False
    has_died = named[1] == _host() and not Path("/proc", named[2]).exists()
    return has_died or time.time() - draft.lstat().st_ctime > _ABANDONED_S


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
