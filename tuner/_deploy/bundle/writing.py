"""Writes a bundle's folder in a single step."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path

from tuner._core.errors import BundleError, InputError
from tuner._core.files import copy_permissions, draft_of
from tuner._deploy.bundle.manifest import MANIFEST
from tuner._deploy.bundle.reading import read_manifest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# The files that every released version writes beside the manifest.
_EXPORTED = re.compile(r"gemm_tuner\.h|kernels/[0-9a-f]{16}\.(cubin|cu|plan\.json)")


def write_bundle(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces an earlier bundle, whole or damaged, or an empty folder, and nothing else. Permissions are kept."""
    folder = folder.resolve()
    _require_replaceable(folder)
    with draft_of(folder) as draft:
        draft.mkdir()
        copy_permissions(folder, draft)
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(data)
        for name in {*files, *map(os.path.dirname, files)}:
            copy_permissions(folder / name, draft / name)
        if folder.exists():
            _exchange(draft, folder)
        else:
            draft.rename(folder)


def _require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or folder == Path.cwd():
        raise InputError(f"A bundle is a folder of its own, and {folder} cannot be replaced by one. Name a new folder.")
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    others = (name for name in present if not (_EXPORTED.fullmatch(name) or (name == MANIFEST and _is_bundle(folder))))
    if other := next(others, None):
        raise InputError(f"{folder} holds {other}, which exporting would lose. Move it, or name a new folder.")


def _is_bundle(folder: Path) -> bool:
    """Other programs write a manifest.json too. One that cannot be read is ours if a bundle's header lies beside it."""
    try:
        read_manifest(folder)
    except BundleError:
        return (folder / "gemm_tuner.h").is_file()
    return True


def _exchange(draft: Path, folder: Path) -> None:
    """Leaves the old contents at `draft`."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(folder), _RENAME_EXCHANGE) == 0:
        return
    # Network file systems cannot swap. There the bundle is absent for an instant, though never partial.
    aside = folder.rename(draft.with_suffix(".old"))
    try:
        draft.rename(folder)
    except BaseException:
        aside.rename(folder)
        raise
    aside.rename(draft)
