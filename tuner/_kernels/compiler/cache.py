"""Keeps compiled kernels on disk. It only saves time: a missing, damaged or unwritable cache is no error."""

import contextlib
import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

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
    key = hashlib.sha256("\0".join([nvrtc.version(), *options, source]).encode()).hexdigest()
    path = cache_directory() / key[:2] / key[2:]
    # zlib's checksum tells a damaged entry from a whole one.
    with contextlib.suppress(OSError, zlib.error):
        log, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\0")
        with contextlib.suppress(OSError):
            os.utime(path)
        return nvrtc.Compiled(cubin, log.decode())
    compiled = nvrtc.compile_source(source, options)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, zlib.compress(compiled.log.encode() + b"\0" + compiled.cubin))
        _trim(path.parent, cache_limit_bytes() // _FOLDERS)
    return compiled


def _trim(folder: Path, limit_bytes: int) -> None:
    """Drops the entries that were used longest ago. Keys spread evenly, so each folder can keep to its own share."""
    entries = [(path.stat(), path) for path in folder.iterdir() if re.fullmatch("[0-9a-f]{62}", path.name)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit_bytes := limit_bytes - status.st_size) < 0:
            path.unlink(missing_ok=True)
