"""An object in another process, which may crash or hang without harm to this one.

It is started with `subprocess`, because a daemonic process may not have `multiprocessing` children.
"""

import os
import pkgutil
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from typing import Any

from tuner._core.errors import TunerError
from tuner._measure.bench import Fault

_START_LIMIT_S = 120


class WorkerDied(Exception):
    """The message says how."""


class WorkerTimedOut(WorkerDied):
    pass


class Worker:
    """Starts building `factory(*arguments)`, named as `module:attribute`, and returns at once."""

    def __init__(self, factory: str, *arguments: Any) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the process lives
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection = Connection(ours.detach())
        self._connection.send((factory, arguments))
        self._ready = False

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """Returns or raises as the method does. After `WorkerDied` the process is gone."""
        try:
            if not self._ready:
                self._receive(_START_LIMIT_S)
                self._ready = True
            self._connection.send((method, arguments))
            return self._receive(timeout_s)
        except (EOFError, ConnectionError):
            raise WorkerDied(self._last_words()) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._output.close()

    def _receive(self, timeout_s: float) -> Any:
        if not self._connection.poll(timeout_s):
            self.close()
            raise WorkerTimedOut(f"it was still running after {timeout_s:.3g} s")
        value, error = self._connection.recv()
        if error is not None:
            raise error
        return value

    def _last_words(self) -> str:
        code = self._process.wait()
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 1000))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        self.close()
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"the worker {ending}" + (f": {lines[-1][:200]}" if lines else "")


def _listen(connection: Connection, requests: "queue.SimpleQueue[Any]") -> None:
    """The socket closes however the parent ends. Seeing that from a thread works in mid-kernel too."""
    try:
        while True:
            requests.put(connection.recv())
    finally:
        os._exit(0)


def _serve(connection: Connection) -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    target = None
    while True:
        name, arguments = requests.get()
        try:
            if target is None:
                target, value = pkgutil.resolve_name(name)(*arguments), None
            else:
                value = getattr(target, name)(*arguments)
        except (Fault, TunerError) as error:
            connection.send((None, error))
        except Exception as error:
            connection.send(
                (None, TunerError(f"A worker process failed with {error!r}. Check the GPU with: tune doctor"))
            )
        else:
            connection.send((value, None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
