"""Hardware for workers with no GPU: times come from a table, and the card's name from CUDA_VISIBLE_DEVICES."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tests.tuning.timetable import Timetable
from tuner._core.errors import TunerError
from tuner._core.hardware import typical_gpu
from tuner._core.results import Pick
from tuner._kernels.compiler import nvrtc
from tuner._tuning.cluster.station import Hardware, Station

TIMES = {raster: 20 - raster for raster in range(1, 5)}


def card():
    return os.environ["CUDA_VISIBLE_DEVICES"]


@dataclass
class Cards(Hardware):
    """`mishap` befalls the problem whose M is 128, up to `times` times. Every measurement is logged in `folder`."""

    folder: Path
    mishap: str = ""
    times: int = 1
    models: tuple = ("A", "A")
    slots: tuple = ("0", "1")

    def station(self):
        index = int(card())
        return Station(replace(typical_gpu("sm_80"), name=self.models[index]), self.slots[index], nvrtc.version())

    @contextlib.contextmanager
    def bench(self):
        yield _Bench(self)

    def log(self, event=None):
        """(event, card, pid, M, raster) for each."""
        path = self.folder / "log"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [(name, *map(int, rest)) for name, *rest in lines if event in (None, name)]


class _Bench(Timetable):
    def __init__(self, cards):
        super().__init__(TIMES)
        self.cards = cards

    def prepare(self, problem, protocol, time_limit_s):
        self.m, self.screened = problem.m, []
        return super().prepare(problem, protocol, time_limit_s)

    def screen(self, entrant, best_us=None):
        if self.m == 128 and not isinstance(entrant, Pick):
            if len(self.screened) == 1 or self.cards.mishap == "dawdle":
                time.sleep(1.1)  # so that a batch of trials falls due
            if len(self.screened) == 2 and self.cards.mishap == "die in the search" and self._is_due():
                os.kill(os.getpid(), signal.SIGKILL)
        self._record("screen", entrant)
        return super().screen(entrant)

    def turn(self, entrant, settle_ms, measure_ms):
        if self.m == 128 and self.cards.mishap == "die in a race" and self._is_due():
            os.kill(os.getpid(), signal.SIGKILL)
        if self.m == 128 and self.cards.mishap == "lose the GPU" and self._is_due():
            raise TunerError("The GPU fell off the bus.")
        self._record("turn", entrant)
        return super().turn(entrant, settle_ms, measure_ms)

    def _is_due(self):
        if due := len(self.cards.log("mishap")) < self.cards.times:
            self._write("mishap", 0)
        return due

    def _record(self, event, entrant):
        if not isinstance(entrant, Pick):
            self._write(event, entrant.variant.config["raster"])

    def _write(self, event, raster):
        with (self.cards.folder / "log").open("a") as file:
            file.write(f"{event} {card()} {os.getpid()} {self.m} {raster}\n")
