"""Finding the shipped data, reading people's text files, and replacing files whole."""

import codecs
import os
import secrets
from pathlib import Path

from tuner._errors import InputError

_MAX_TEXT_BYTES = 8 * 2**20


def data_path(name: str) -> Path:
    """`templates`, `search_spaces` or `tuning.db`: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_data" / name
    return installed if installed.exists() else package.parent / name


def read_text(path: Path) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252, and turns every kind of line ending into a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def replace_file(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new, never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        if os.path.lexists(draft):
            draft.unlink()
