"""Keeps compiled kernels and templates on disk. A missing, damaged or unwritable cache costs only time."""

import contextlib
import hashlib
import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from tuner._core.errors import InputError
from tuner._core.files import replace_file
from tuner._kernels.compiler import nvrtc

_DEFAULT_MB = 1000
_FOLDERS = 256  # one for each first byte of a key


def cache_directory() -> Path:
    if chosen := os.environ.get("TUNE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemm-tuner"


def cache_limit_bytes() -> int:
    megabytes = os.environ.get("TUNE_CACHE_MB") or str(_DEFAULT_MB)
    if not re.fullmatch("[0-9]{1,9}", megabytes):
        raise InputError(f"TUNE_CACHE_MB is {megabytes[:40]!r}. Write a whole number of megabytes, such as 500.")
    return int(megabytes) * 10**6


def compile_cached(source: str, options: Sequence[str]) -> nvrtc.Compiled:
    path = _path_for(nvrtc.version(), *options, source)
    if entry := _read(path):
        log, _, cubin = entry.partition(b"\0")
        return nvrtc.Compiled(cubin, log.decode())
    compiled = nvrtc.compile_source(source, options)
    _write(path, compiled.log.encode() + b"\0" + compiled.cubin)
    return compiled


class TemplateCache(jinja2.BytecodeCache):
    """Keeps Jinja's compiled templates beside the kernels, and within the same limit."""

    def load_bytecode(self, bucket: Bucket) -> None:
        if entry := _read(self._path(bucket)):
            bucket.bytecode_from_string(entry)

    def dump_bytecode(self, bucket: Bucket) -> None:
        _write(self._path(bucket), bucket.bytecode_to_string())

    @staticmethod
    def _path(bucket: Bucket) -> Path:
        return _path_for(jinja2.__version__, sys.version, bucket.key, bucket.checksum)


def _path_for(*identity: str) -> Path:
    key = hashlib.sha256("\0".join(identity).encode()).hexdigest()
    return cache_directory() / key[:2] / key[2:]


def _read(path: Path) -> bytes | None:
    # zlib's checksum tells a damaged entry from a whole one.
    with contextlib.suppress(OSError, zlib.error):
        entry = zlib.decompress(path.read_bytes())
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry
    return None


def _write(path: Path, entry: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, zlib.compress(entry))
        _trim(path.parent, cache_limit_bytes() // _FOLDERS)


def _trim(folder: Path, limit_bytes: int) -> None:
    """Drops the entries that were used longest ago. Keys spread evenly, so each folder can keep to its own share."""
    entries = [(path.stat(), path) for path in folder.iterdir() if re.fullmatch("[0-9a-f]{62}", path.name)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit_bytes := limit_bytes - status.st_size) < 0:
            path.unlink(missing_ok=True)
