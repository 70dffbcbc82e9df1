"""Which products a kernel adds together, and in what order."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tuner._core.formats import FP8
from tuner._core.hardware import ceil_div
from tuner._core.kernel import Kernel, ideal_symbols
from tuner._core.plan import Scalar, evaluate
from tuner._core.problem import Problem
from tuner._core.summation import Cuts, Summation

# The places along K that each instruction takes, from an accumulator of zero. A place past the end holds a zero.
Run: TypeAlias = NDArray[np.intp]
# A part's runs are added up in fp32, and so then are the parts.
Part: TypeAlias = list[Run]

_STEP_BYTES = 32


def is_widened(summation: Summation, problem: Problem) -> bool:
    """Hopper runs an fp8 `mma.sync` as two in fp16, from zero, and then adds the accumulator in fp32."""
    return summation.instruction.startswith("mma.sync") and problem.dtype in FP8


def parts(summation: Summation, problem: Problem, cuts: Cuts) -> list[Part]:
    steps, is_split = _steps(summation, problem), bool(summation.k_slice)
    slices = steps.min(1) // summation.k_slice if is_split else np.zeros(len(steps), int)
    return [list(_runs(summation, problem, steps[np.isin(slices, own)])) for own in cuts]


def _steps(summation: Summation, problem: Problem) -> Run:
    width = 1 if summation.instruction.startswith("fma") else _STEP_BYTES // problem.element_bytes
    places = np.arange(ceil_div(problem.k, 2 * width) * 2 * width)
    if summation.k_split == "turns":
        # Each of four lanes loads 16 bytes, and gives one step the first eight and the next step the rest.
        places = places.reshape(-1, 4, 2, 2, 4 // problem.element_bytes).transpose(0, 2, 3, 1, 4)
    steps = places.reshape(-1, width)
    return np.asarray(steps[steps.min(1) < problem.k])


def _runs(summation: Summation, problem: Problem, steps: Run) -> Iterator[Run]:
    if is_widened(summation, problem):  # the first of the two takes the low half of each register
        yield from steps.reshape(len(steps), -1, 2, 2).transpose(0, 2, 1, 3).reshape(len(steps), 2, _STEP_BYTES // 2)
    elif lengths := [int(x) for x in re.findall(r"\d+", summation.accumulation)]:
        firsts = steps.min(1)
        starts = firsts - firsts % lengths[-1] % lengths[0]
        yield from np.split(steps, np.flatnonzero(np.diff(starts)) + 1)
    else:
        yield steps


class Schedule:
    """Where `wgmma`'s `split_k` cuts the K of each tile, as docs/kernels.md describes."""

    def __init__(self, kernel: Kernel, problem: Problem, sm_count: int) -> None:
        knobs = {name: value for name, value in kernel.variant.knobs if isinstance(value, int)}
        self.height, self.width = knobs["bm"] * knobs["cluster_m"], knobs["bn"] * knobs["cluster_n"]
        self._rows, self._columns = ceil_div(problem.m, self.height), ceil_div(problem.n, self.width)
        self._band, self._slices = knobs["raster"], ceil_div(problem.k, knobs["bk"])
        # The last launch adds up the parts. It takes M, N and K, the whole tiles, and the clusters that share the rest.
        counts = [x.value for x in kernel.plan.steps[-1].arguments if isinstance(x, Scalar) and x.type == "i32"]
        self._whole, self._sharers = (evaluate(x, ideal_symbols(problem, sm_count)) for x in counts[3:5])

    def cuts(self, row: int, column: int) -> Cuts:
        """Takes the tile's place among the tiles."""
        band, within = divmod(row, self._band)
        height = min(self._band, self._rows - band * self._band)
        column = self._columns - 1 - column if band % 2 else column
        first = (band * self._band * self._columns + column * height + within - self._whole) * self._slices
        shared = (self._rows * self._columns - self._whole) * self._slices
        starts: Sequence[int] = [shared * cluster // self._sharers - first for cluster in range(self._sharers)]
        inside = [start for start in starts if 0 < start < self._slices]
        return tuple(itertools.starmap(range, itertools.pairwise([0, *inside, self._slices])))
