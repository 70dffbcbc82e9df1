"""Runs a user's command with gemm-tuner inside each of its Python processes, and collects what they counted."""

import json
import os
import signal
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from tuner._core.errors import InputError
from tuner._core.problem import Problem

# Read by startup/sitecustomize.py and by `inside`.
COUNTS_VARIABLE, BUNDLE_VARIABLE = "TUNE_PROGRAM_COUNTS", "TUNE_PROGRAM_BUNDLE"
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80


class Count(NamedTuple):
    is_on_gpu: bool
    problem: Problem | None
    outcome: str


class Finished(NamedTuple):
    """A negative `status` is the signal that ended the command. `processes` is how many of them imported PyTorch."""

    status: int
    processes: int
    counts: Counter[Count]


def launch(command: Sequence[str], bundle: Path | None) -> Finished:
    """Runs it on the bundle, or with none only records it."""
    with tempfile.TemporaryDirectory(prefix="gemm-tuner-") as folder:
        paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        ours = {COUNTS_VARIABLE: folder, BUNDLE_VARIABLE: str(bundle.resolve()) if bundle else ""}
        status = _run(command, os.environ | ours | {"PYTHONPATH": os.pathsep.join(paths)})
        files, counts = list(Path(folder).glob("*.json")), Counter[Count]()
        for file in files:
            for is_on_gpu, problem, outcome, calls in json.loads(file.read_bytes()):
                counts[Count(is_on_gpu, problem and Problem(**problem), outcome)] += calls
    return Finished(status, len(files), counts)


def exit_as(status: int) -> NoReturn:
    """Ends this process as the command ended, so that a shell or a scheduler sees no difference."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise SystemExit(status)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    watched = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        try:
            ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
            child = os.posix_spawnp(
                command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"Cannot run {command[0]!r}: {cause}. Write a command, such as python app.py.") from None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigtimedwait(watched, 1)
            # A terminal sends Ctrl-C to the command as well.
            if received and received.si_signo in _PASSED_ON and received.si_code != _SENT_BY_KERNEL:
                os.kill(child, received.si_signo)
        while signal.sigtimedwait(watched, 0):
            pass
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
