"""Shortens the start of a command. These act on the whole process, so they are for the command line alone."""

import atexit
import contextlib
import gc
import importlib
import sys
import threading

from tuner._core.errors import TunerError


def collect_less_often() -> None:
    """Imports and pruning make many objects and little garbage, and what is left at exit needs no collecting."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def import_database_library() -> None:
    """sqlite-utils imports NumPy and pandas wherever it finds them. That can take a second, and we store neither."""
    hidden = [name for name in ("numpy", "pandas") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("sqlite_utils")
    finally:
        for name in hidden:
            del sys.modules[name]


def start_driver() -> None:
    """Starts CUDA while the command imports the rest. Whoever asks for a GPU next hears of any fault."""
    from tuner._gpu import device

    def start() -> None:
        with contextlib.suppress(TunerError):
            device.device_count()

    threading.Thread(target=start, name="driver").start()
