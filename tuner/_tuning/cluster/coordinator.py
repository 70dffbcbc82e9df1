"""Hands problems to free workers, and is the only writer of what they find."""

import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import CancelledError, KilledWorker, Queue
from sqlite_utils import Database

from tuner._core.errors import InputError, NoKernelError, TunerError, UnsupportedError
from tuner._core.hardware import Gpu
from tuner._core.ranges import Range, Task
from tuner._store import connection
from tuner._tuning.campaign.campaign import Campaign, Job, Row
from tuner._tuning.cluster.roster import Roster
from tuner._tuning.cluster.station import Hardware, Station, contest
from tuner._tuning.journal import StoredJournal, StoredRangeJournal
from tuner._tuning.prior import read_prior_results
from tuner._tuning.ranges.prior import read_range_prior

_POLL_S = 0.1
_ATTEMPTS = 3
# For a first worker, or one to replace the last of its kind.
_PATIENCE_S = 600


class _Assignment(NamedTuple):
    address: str
    campaign: Campaign
    problem: Task
    journal: StoredJournal
    future: Any


def _model(gpu: Gpu) -> tuple[str, str, int]:
    return gpu.name, gpu.arch, gpu.sm_count


def tune_on_cluster(job: Job, client: Any, warn: Callable[[str], None], hardware: Hardware | None = None) -> list[Row]:
    """Each problem is tuned once for each model of GPU, since a result holds for its own model alone."""
    with connection.writing(job.database) as db:
        try:
            return _Coordinator(job, db, client, hardware or Hardware(), warn).run()
        except (OSError, CancelledError) as error:
            raise TunerError(
                f"The Dask scheduler stopped answering ({error}). Finished work is stored; run again to go on."
            ) from None


class _Coordinator:
    def __init__(self, job: Job, db: Database, client: Any, hardware: Hardware, warn: Callable[[str], None]) -> None:
        self._job, self._db, self._hardware, self._warn = job, db, hardware, warn
        self._roster = Roster(client, hardware, warn)
        self._queue = Queue(client=client)
        self._campaigns: dict[tuple[str, str, int], Campaign] = {}
        self._assignments: dict[str, _Assignment] = {}
        self._deaths: Counter[tuple[Campaign, Task]] = Counter()

    def run(self) -> list[Row]:
        try:
            self._work()
        finally:
            for assignment in self._assignments.values():
                assignment.future.release()
        self._queue.close()
        return [row for campaign in self._campaigns.values() for row in campaign.rows]

    def _work(self) -> None:
        idle_since: float | None = None
        while True:
            self._roster.refresh()
            self._collect()
            # The first shares of the budget depend on how many cards there are.
            if self._campaigns or not self._roster.is_asking:
                self._dispatch()
            if self._assignments or self._roster.is_asking:
                idle_since = None
            elif self._campaigns and not self._unfinished:
                return None
            elif self._roster.all_refused:
                return self._give_up(f"No worker can tune. {[*self._roster.refusals.values()][-1]}")
            elif idle_since is None:
                idle_since = time.monotonic()
                self._warn(f"Waiting up to {_PATIENCE_S:g} s for {self._wanted}.")
            elif time.monotonic() > min(idle_since + _PATIENCE_S, self._job.deadline or float("inf")):
                return self._give_up(f"The wait for {self._wanted} ran out. Start one, and run again.")
            time.sleep(_POLL_S)

    @property
    def _unfinished(self) -> list[Campaign]:
        return [campaign for campaign in self._campaigns.values() if campaign.agenda.upcoming]

    @property
    def _wanted(self) -> str:
        return f"a worker with {' or '.join(campaign.gpu.name for campaign in self._unfinished) or 'a GPU'}"

    def _give_up(self, reason: str) -> None:
        if not self._campaigns:
            raise TunerError(reason)
        for campaign in self._unfinished:
            campaign.abandon(reason)

    def _dispatch(self) -> None:
        stations = self._roster.stations
        cards = Counter(_model(station.gpu) for station in stations.values())
        busy = {assignment.address for assignment in self._assignments.values()}
        for address, station in stations.items():
            model = _model(station.gpu)
            if model not in self._campaigns:
                self._campaigns[model] = Campaign(self._job, station.gpu)
            if address not in busy and (slot := self._campaigns[model].take(cards[model])):
                self._assign(address, station, *slot)

    def _assign(self, address: str, station: Station, problem: Task, search_s: float | None) -> None:
        recipe, ticket = self._job.recipe, uuid.uuid4().hex
        prior: object
        journal: StoredJournal
        if isinstance(problem, Range):
            prior = read_range_prior(self._db, station.gpu, problem, recipe, station.nvrtc_version)
            journal = StoredRangeJournal(self._db)
        else:
            prior = read_prior_results(self._db, station.gpu, problem, recipe, station.nvrtc_version)
            journal = StoredJournal(self._db)
        # As bytes, since Dask would walk the tuples in search of tasks.
        parcel = pickle.dumps((prior, recipe, search_s))
        future = self._roster.submit(address, contest, self._hardware, self._queue, ticket, parcel)
        campaign = self._campaigns[_model(station.gpu)]
        self._assignments[ticket] = _Assignment(address, campaign, problem, journal, future)

    def _collect(self) -> None:
        """A task's messages are queued before it ends, so reading them after seeing it end misses none."""
        ended = [
            ticket
            for ticket, assignment in self._assignments.items()
            if assignment.future.done() or assignment.address not in self._roster
        ]
        for message in self._queue.get(batch=True):
            ticket, method, arguments = pickle.loads(message)
            if ticket in self._assignments:
                getattr(self._assignments[ticket].journal, method)(*arguments)
        for ticket in ended:
            self._conclude(self._assignments.pop(ticket))

    def _conclude(self, assignment: _Assignment) -> None:
        address, campaign, problem, journal, future = assignment
        error = future.exception() if future.status == "error" else None
        future.release()
        if journal.result:
            campaign.succeed(journal.result, journal.search_s)
        elif isinstance(journal, StoredRangeJournal) and journal.range_result:
            campaign.succeed_in_range(journal.range_result)
        elif isinstance(error, UnsupportedError | NoKernelError):
            campaign.fail(problem, error)
        elif isinstance(error, InputError):
            raise error
        elif error and not isinstance(error, KilledWorker):
            self._roster.refuse(address, error)
            campaign.agenda.put_back(problem)
        else:
            self._deaths[campaign, problem] += 1
            if self._deaths[campaign, problem] < _ATTEMPTS:
                self._warn(f"The worker at {address} died while tuning {problem}. Its trials are kept for a retry.")
                campaign.agenda.put_back(problem)
            else:
                campaign.fail(problem, TunerError(f"{_ATTEMPTS} workers died while tuning it. Check their logs."))
