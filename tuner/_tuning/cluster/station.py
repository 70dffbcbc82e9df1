"""What runs on a Dask worker: whole contests, on its one card, with all that they find sent to the client."""

import contextlib
import hashlib
import pickle
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distributed import get_worker

import tuner
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.ranges import Choice
from tuner._core.results import Baseline, Trial
from tuner._gpu import device
from tuner._kernels.compiler import nvrtc
from tuner._measure.bench import Bench
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._store.writer import Confirmation, Run, Standing
from tuner._tuning.contest import Contest
from tuner._tuning.options import Recipe
from tuner._tuning.prior import PriorResults
from tuner._tuning.progress import Progress
from tuner._tuning.ranges.prior import RangePrior
from tuner._tuning.ranges.sweep import sweep_range

# Starting a bench takes seconds, so it is kept between problems, but not for ever: the client may have been killed.
_IDLE_S = 20


class Station(NamedTuple):
    """`card` is the same for two workers that see the same one."""

    gpu: Gpu
    card: str
    nvrtc_version: str


@dataclass
class Hardware:
    """The worker's first visible GPU."""

    def station(self) -> Station:
        gpu = device.describe(0)
        device.require_usable(gpu)
        return Station(gpu, f"{socket.gethostname()} {device.pci_bus_id(0)}", nvrtc.version())

    @contextlib.contextmanager
    def bench(self) -> Iterator[Bench]:
        with contextlib.closing(RemoteBench(lambda: gpu_worker(0))) as bench:
            yield bench


def code_digest() -> str:
    """Pickled values and stored plans mean the same only to the same code."""
    package = Path(tuner.__file__).parent
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cu"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def identify(hardware: Hardware) -> tuple[str, Station]:
    return code_digest(), hardware.station()


class _Outbox:
    """A journal whose calls the client repeats on the database. The queue is the scheduler's, and outlives a worker."""

    def __init__(self, queue: Any, ticket: str) -> None:
        self._queue, self._ticket = queue, ticket

    def begin(self, run: Run) -> None:
        self._send("begin", run)

    def add_trials(self, trials: Sequence[Trial], search_s: float) -> None:
        self._send("add_trials", trials, search_s)

    def disqualify(self, digest: str, trial: Trial) -> None:
        self._send("disqualify", digest, trial)

    def finish(
        self, standings: Sequence[Standing], baseline: Baseline | None, confirmation: Confirmation | None = None
    ) -> None:
        self._send("finish", standings, baseline, confirmation)

    def begin_range(self, run: Run, resumed_uid: str | None) -> None:
        self._send("begin_range", run, resumed_uid)

    def finish_range(self, choices: Sequence[Choice], kernels: Sequence[Kernel]) -> None:
        self._send("finish_range", choices, kernels)

    def _send(self, method: str, *arguments: Any) -> None:
        self._queue.put(pickle.dumps((self._ticket, method, arguments)))


class _SharedBench:
    """One for the process, used by one task at a time however many threads the worker has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = contextlib.ExitStack()
        self._bench: Bench | None = None
        self._hardware: Hardware | None = None
        self._uses = 0

    @contextlib.contextmanager
    def use(self, hardware: Hardware) -> Iterator[Bench]:
        with self._lock:
            if hardware != self._hardware:
                self._close()
            self._hardware, self._uses = hardware, self._uses + 1
            try:
                self._bench = self._bench or self._open.enter_context(hardware.bench())
                yield self._bench
            except BaseException:
                self._close()
                raise
            timer = threading.Timer(_IDLE_S, self._close_if_idle, [self._uses])
            timer.daemon = True
            timer.start()

    def _close_if_idle(self, uses: int) -> None:
        with self._lock:
            if uses == self._uses:
                self._close()

    def _close(self) -> None:
        self._bench = None
        self._open.close()


_SHARED = _SharedBench()


class _Abandoned(Exception):
    """The client has gone."""


def _watch_for_cancellation() -> Callable[[Progress], None]:
    """Dask cannot stop a running task, and a long search would hold the card against the rerun."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def listener(_: Progress) -> None:
        if task.state == "cancelled":
            raise _Abandoned

    return listener


def contest(hardware: Hardware, queue: Any, ticket: str, parcel: bytes) -> None:
    prior: PriorResults | RangePrior
    recipe: Recipe
    prior, recipe, search_s = pickle.loads(parcel)
    with contextlib.suppress(_Abandoned), _SHARED.use(hardware) as bench:
        bench.start()
        journal, listener = _Outbox(queue, ticket), _watch_for_cancellation()
        if isinstance(prior, RangePrior):
            sweep_range(prior, recipe, bench, journal, listener, search_s)
        else:
            Contest(prior, recipe).run(bench, journal, listener, search_s)
