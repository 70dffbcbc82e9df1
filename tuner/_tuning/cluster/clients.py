"""Joins a cluster, or starts one on this machine."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from distributed import Client, Nanny, Scheduler, SpecCluster

from tuner._core.errors import InputError, TunerError

_CONNECT_LIMIT_S = 10
# Dask listens on every interface unless told not to, and finds its own address by way of a public one.
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_WORKER = {
    "nthreads": 1,
    "resources": {"GPU": 1},
    "memory_limit": 0,
    "silence_logs": logging.CRITICAL,
    # Ctrl-C reaches every process of the terminal, and is for the client to handle.
    "preload": ["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
}


@contextlib.contextmanager
def join(address: str) -> Iterator[Any]:
    # Given no host, Dask would start a cluster of its own or try this machine.
    if not re.fullmatch(r"(\w+://)?([\w.-]+|\[[\w:.]+\]):[0-9]{1,5}", address := address.strip()):
        raise InputError(f"--scheduler {address!r} is no address. Write tcp://HOST:PORT.")
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=_CONNECT_LIMIT_S, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address!r} is no address ({error}). Write tcp://HOST:PORT.") from None
    except (OSError, RuntimeError) as error:
        raise TunerError(f"No Dask scheduler answered at {address} ({error}). Check that it is running.") from None
    with client:
        yield client


@contextlib.contextmanager
def start(devices: Sequence[int]) -> Iterator[Any]:
    """A worker for each device, which it sees as its only one. A worker that dies is started again."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index].strip() if visible else str(index) for index in devices]
    with tempfile.TemporaryDirectory() as scratch:
        shared = _LOOPBACK | _WORKER | {"local_directory": scratch}
        workers = {
            name: {
                "cls": Nanny,
                "options": shared | {"env": {"CUDA_VISIBLE_DEVICES": name}},
            }
            for name in names
        }
        scheduler = {"cls": Scheduler, "options": _LOOPBACK | {"port": 0}}
        try:
            cluster = SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL)
        except (OSError, RuntimeError) as error:
            raise TunerError(
                f"Dask could not start its workers ({error.__cause__ or error}). --device tunes on one GPU without it."
            ) from None
        with cluster, join(cluster.scheduler_address) as client:
            yield client
