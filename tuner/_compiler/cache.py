"""Keeps compiled kernels on disk. It only saves time: a missing, damaged or unwritable cache is no error."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from tuner._compiler import nvrtc
from tuner._files import replace_file


def cache_directory() -> Path:
    if chosen := os.environ.get("TUNE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemm-tuner"


def compile_cached(source: str, options: Sequence[str]) -> nvrtc.Compiled:
    key = hashlib.sha256("\0".join([nvrtc.version(), *options, source]).encode()).hexdigest()
    path = cache_directory() / key[:2] / key[2:]
    # zlib's checksum tells a damaged entry from a whole one.
    with contextlib.suppress(OSError, zlib.error):
        log, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\0")
        return nvrtc.Compiled(cubin, log.decode())
    compiled = nvrtc.compile_source(source, options)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, zlib.compress(compiled.log.encode() + b"\0" + compiled.cubin))
    return compiled
