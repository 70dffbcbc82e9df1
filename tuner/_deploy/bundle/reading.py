"""Reads a bundle's folder. Every byte is checked first, and only what is asked for is kept."""

import contextlib
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tuner._core.entry import Entry, Listing
from tuner._core.errors import BundleError
from tuner._core.problem import Problem
from tuner._deploy.bundle.manifest import FORMAT, MANIFEST, VERSION, checksum, unpack

_AGAIN = "Copy or export the bundle again."
_BLOCK_BYTES = 1 << 20
_RUNNABLE = ".cubin", ".plan.json"


def read_bundle(folder: Path) -> list[Entry]:
    return [listing.open() for listing in list_bundle(folder)]


def list_bundle(folder: Path, problems: Iterable[Problem] | None = None) -> list[Listing]:
    """Opening one of these reads its kernel from the folder.

    With `problems`, only the entries with the N and K of one of them are listed, and one more for each card.
    """
    manifest = _checked_manifest(folder)
    for name in manifest["files"]:
        _check_file(folder, manifest, name)
    if problems is not None:
        with _well_formed(folder):
            sizes, records = {(problem.n, problem.k) for problem in problems}, manifest["entries"]
            others = {(x["gpu"], x["sm_count"]): x for x in records if (x["n"], x["k"]) not in sizes}
            manifest["entries"] = [*(x for x in records if (x["n"], x["k"]) in sizes), *others.values()]
    return _listings(folder, manifest, functools.partial(_read_file, folder, manifest))


def load_bundle(folder: Path) -> list[Listing]:
    """These outlive the folder, which may be replaced while a server runs. Their kernels have no source.

    Machine code and plans are held compressed, to a quarter of their size, until they are used.
    """
    manifest, held = _checked_manifest(folder), {}
    for name in manifest["files"]:
        if name.endswith(_RUNNABLE):
            held[name] = zlib.compress(_read_file(folder, manifest, name), 1)
        else:
            _check_file(folder, manifest, name)
    return _listings(folder, manifest, lambda name: b"" if name.endswith(".cu") else zlib.decompress(held[name]))


def read_manifest(folder: Path) -> dict[str, Any]:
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


def _checked_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    if manifest.get("checksum") != checksum(manifest):
        raise BundleError(f"{folder / MANIFEST} has been altered: it does not match its checksum. {_AGAIN}")
    with _well_formed(folder):
        names = manifest["files"].keys()
    if outside := next((name for name in names if name.startswith("/") or ".." in name.split("/")), None):
        raise BundleError(f"{folder / MANIFEST} names {outside!r}, which is outside the bundle. {_AGAIN}")
    return manifest


def _listings(folder: Path, manifest: dict[str, Any], read: Callable[[str], bytes]) -> list[Listing]:
    def open_entry(listing: Listing) -> Entry:
        with _well_formed(folder):
            return listing.open()

    with _well_formed(folder):
        return [x._replace(open=functools.partial(open_entry, x)) for x in unpack(manifest, read)]


@contextlib.contextmanager
def _well_formed(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BundleError(f"{folder / MANIFEST} is malformed ({error!r}). {_AGAIN}") from None


def _read_file(folder: Path, manifest: dict[str, Any], name: str) -> bytes:
    blocks: list[bytes] = []
    _check_file(folder, manifest, name, blocks.append)
    return b"".join(blocks)


def _check_file(folder: Path, manifest: dict[str, Any], name: str, keep: Callable[[bytes], object] = len) -> None:
    """Reads a block at a time, since the C header embeds every kernel."""
    digest = hashlib.sha256()
    try:
        with (folder / name).open("rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                keep(block)
    except OSError as error:
        raise BundleError(f"Cannot read {folder / name}: {error.strerror}. {_AGAIN}") from None
    if digest.hexdigest() != manifest["files"][name]:
        raise BundleError(f"{folder / name} is truncated or altered: it does not match its checksum. {_AGAIN}")
