"""Reads a bundle, checking every byte, and writes one in a single step."""

import ctypes
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from tuner._bundle.manifest import FORMAT, MANIFEST, VERSION, checksum, sha256, unpack
from tuner._errors import BundleError, InputError
from tuner._table import Entry

_AGAIN = "Copy or export the bundle again."
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def read_bundle(folder: Path) -> list[Entry]:
    manifest = _read_manifest(folder)
    if manifest.get("checksum") != checksum(manifest):
        raise BundleError(f"{folder / MANIFEST} has been altered: it does not match its checksum. {_AGAIN}")
    try:
        return unpack(manifest, {name: _read_file(folder, name, digest) for name, digest in manifest["files"].items()})
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BundleError(f"{folder / MANIFEST} is malformed ({error!r}). {_AGAIN}") from None


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(
            f"{folder} is not a bundle: cannot read {MANIFEST} ({error.strerror}). "
            "Make one with: tune export --format bundle"
        ) from None
    except (ValueError, RecursionError):
        raise BundleError(f"{path} is truncated or altered: it is not valid JSON. {_AGAIN}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or type(manifest.get("version")) is not int:
        raise BundleError(f"{path} is not the manifest of a gemm-tuner bundle. Check the path.")
    if manifest["version"] > VERSION:
        raise BundleError(
            f"{folder} is a newer bundle (version {manifest['version']}; this gemm-tuner reads up to {VERSION}). "
            "Upgrade gemm-tuner."
        )
    return manifest


def _read_file(folder: Path, name: str, digest: str) -> bytes:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise BundleError(f"{folder / MANIFEST} names {name!r}, which is outside the bundle. {_AGAIN}")
    try:
        data = (folder / name).read_bytes()
    except OSError as error:
        raise BundleError(f"Cannot read {folder / name}: {error.strerror}. {_AGAIN}") from None
    if sha256(data) != digest:
        raise BundleError(f"{folder / name} is truncated or altered: it does not match its checksum. {_AGAIN}")
    return data


def write_bundle(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces an earlier bundle or an empty folder, and nothing else."""
    folder = folder.resolve()
    _require_replaceable(folder)
    draft = folder.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.mkdir()
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(data)
        if folder.exists():
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or folder == Path.cwd():
        raise InputError(f"A bundle is a folder of its own, and {folder} cannot be replaced by one. Name a new folder.")
    try:
        ours = {MANIFEST, *_read_manifest(folder)["files"]}
    except (BundleError, KeyError, TypeError):
        ours = set()
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    if other := next((name for name in present if name not in ours), None):
        raise InputError(f"{folder} holds {other}, which exporting would lose. Move it, or name a new folder.")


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
