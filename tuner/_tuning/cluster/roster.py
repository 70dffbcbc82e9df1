"""The workers that can tune, as they come and go."""

import uuid
from collections.abc import Callable
from typing import Any

from tuner._core.errors import TunerError
from tuner._tuning.cluster.station import Hardware, Station, code_digest, identify


class Roster:
    def __init__(self, client: Any, hardware: Hardware, warn: Callable[[str], None]) -> None:
        self._client, self._hardware, self._warn = client, hardware, warn
        self._digest = code_digest()
        self._workers: dict[str, Any] = {}
        self._asked: dict[str, Any] = {}
        self._stations: dict[str, Station] = {}
        self.refusals: dict[str, str] = {}

    def __contains__(self, address: str) -> bool:
        return address in self._workers

    @property
    def is_asking(self) -> bool:
        return bool(self._asked)

    @property
    def all_refused(self) -> bool:
        return bool(self._workers) and self._workers.keys() <= self.refusals.keys()

    @property
    def stations(self) -> dict[str, Station]:
        """Returns one worker for each card, by address.

        Two workers timing on the same one would spoil each other's figures.
        """
        first = {station.card: (address, station) for address, station in reversed(self._stations.items())}
        return dict(reversed(first.values()))

    def refresh(self) -> None:
        self._workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        self._stations = {address: station for address, station in self._stations.items() if address in self}
        self._asked = {address: future for address, future in self._asked.items() if address in self}
        for address in self._workers.keys() - {*self._stations, *self._asked, *self.refusals}:
            self._asked[address] = self.submit(address, identify, self._hardware)
        for address in [address for address, future in self._asked.items() if future.done()]:
            self._enlist(address, self._asked.pop(address))

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """It claims the worker's GPU resource, where there is one, against other people's tasks."""
        resources = {"GPU": 1} if self._workers[address].get("resources", {}).get("GPU", 0) >= 1 else None
        key = f"{function.__name__}-{uuid.uuid4().hex}"
        return self._client.submit(function, *arguments, key=key, workers=[address], resources=resources)

    def refuse(self, address: str, error: BaseException) -> None:
        known = isinstance(error, TunerError)
        cause = str(error).splitlines()[0] if known else f"{error!r}. Check that it has the same gemm-tuner installed."
        self._stations.pop(address, None)
        self.refusals[address] = cause
        self._warn(f"Leaving out the worker at {address}: {cause}")

    def _enlist(self, address: str, future: Any) -> None:
        try:
            digest, station = future.result(timeout=30)
            if digest != self._digest:
                raise TunerError("It runs other gemm-tuner code than this. Install the same version on both.")
        except Exception as error:
            self.refuse(address, error)
        else:
            self._stations[address] = station
