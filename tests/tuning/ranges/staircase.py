"""A bench on which a kernel's time steps with its tiles and waves, and cuBLASLt's rises smoothly."""

import random

from tests.support import write_space
from tuner._core.hardware import ceil_div, typical_gpu
from tuner._core.problem import make_problem
from tuner._core.ranges import Range
from tuner._core.results import Pick, Toolchain
from tuner._kernels.compiler import nvrtc
from tuner._measure.bench import Screening, Setup, Turn
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner

GPU = typical_gpu("sm_80")
N, K = 2304, 128


def three_tiles(path):
    knobs = {"bk": 32, "warp_m": 16, "warp_n": 32, "stages": 2, "unroll": 1, "raster": 1, "max_registers": 128}
    return write_space(path, bm=[16, 32, 64], bn=64, swizzle="xor", **knobs)


def ours_us(config, m):
    """36 tiles make a row, and three rows a wave."""
    waves = ceil_div(ceil_div(m, config["bm"]) * N // config["bn"], GPU.sm_count)
    return waves * (4 + config["bm"] / 8)


def cublaslt_us(m):
    return 7 + m / 19


class Staircase:
    """`fault` is given a config and an M, and may raise."""

    def __init__(self, noise=0.002, fault=lambda config, m: None):
        self.rng, self.noise, self.fault, self.prepared = random.Random(0), noise, fault, []

    def start(self):
        pass

    def prepare(self, problem, protocol, time_limit_s):
        self.prepared.append(problem.m)
        return Setup(Toolchain("580", nvrtc.version(), "13.1.1", "0"), 2, (Pick(0, bytes(64), 0),))

    def _time(self, entrant):
        m, jitter = self.prepared[-1], self.rng.gauss(1, self.noise)
        if isinstance(entrant, Pick):
            return cublaslt_us(m) * jitter
        self.fault(entrant.variant.config, m)
        return ours_us(entrant.variant.config, m) * jitter

    def screen(self, entrant, best_us=None):
        return Screening(self._time(entrant), 1e-3)

    def check(self, entrant):
        return 1e-3

    def output_checksum(self, kernel):
        return b""

    def turn(self, entrant, settle_ms, measure_ms):
        return Turn(self._time(entrant))

    def back_to_back_us(self, entrant, settle_ms, measure_ms):
        return self._time(entrant)


def tune_range(first_m=1, last_m=1000, bench=None, *, into, retune=False, kind=None, gpu=GPU, **options):
    """Tunes a range with real compiles into a real database, and returns its result and whether it searched."""
    recipe = Recipe(Options(space=three_tiles(into.with_name("space.toml")), **{"budget_s": 600} | options))
    tuner = Tuner(gpu, bench or Staircase(), into, recipe, lambda _: None)
    return tuner.tune_range(Range(first_m, make_problem((last_m, N, K), **kind or {})), retune=retune)
