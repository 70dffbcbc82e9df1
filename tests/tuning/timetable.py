"""A bench whose times come from a table, by the config's `raster`."""

from tuner._core.results import Pick, Toolchain
from tuner._kernels.compiler import nvrtc
from tuner._measure.bench import ChainTime, Screening, Setup, Turn

# (short window, sustained) for each pick. The second only looks the fastest.
PICKS = {0: (21, 20), 1: (19, 22), 2: (50, 50)}


class Timetable:
    """A time, a (short, sustained) pair, or an exception to raise in place of either."""

    def __init__(self, times):
        self.times, self.screened, self.raced = times, [], set()

    def start(self):
        self.started = True

    def prepare(self, problem, protocol, time_limit_s):
        return Setup(Toolchain("580", nvrtc.version(), "13", "0"), 2, tuple(Pick(rank, b"", 0) for rank in PICKS))

    def _time(self, entrant, sustained):
        entry = PICKS[entrant.rank] if isinstance(entrant, Pick) else self.times[entrant.variant.config["raster"]]
        time_us = entry[sustained] if isinstance(entry, tuple) else entry
        if isinstance(time_us, BaseException):
            raise time_us
        return time_us

    def screen(self, entrant, best_us=None):
        if not isinstance(entrant, Pick):
            self.screened.append(entrant.variant.config["raster"])
        return Screening(self._time(entrant, False), 1e-3)

    def check(self, entrant):
        return 1e-3

    def output_checksum(self, kernel):
        return b""

    def turn(self, entrant, settle_ms, measure_ms):
        if not isinstance(entrant, Pick):
            self.raced.add(entrant.variant.config["raster"])
        return Turn(self._time(entrant, True))

    def back_to_back_us(self, entrant, settle_ms, measure_ms):
        return self._time(entrant, True) - 0.5

    def prepare_chain(self, problems, protocol, time_limit_s):
        pass

    def time_chain(self, links):
        return ChainTime(*[sum(self._time(link[1], True) for link in links if link)] * 2)
