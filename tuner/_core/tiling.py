"""How a kernel's work grows with M, read from its plan."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tuner._core.hardware import ceil_div
from tuner._core.plan import Expr, Plan, Step
from tuner._core.problem import Problem


class Tiling(NamedTuple):
    """Each row of tiles takes `rows` of M and has `tiles_in_row`. The GPU works on `tiles_at_once`, which is a wave."""

    rows: int
    tiles_in_row: int
    tiles_at_once: int

    @staticmethod
    def of(plan: Plan, problem: Problem, sm_count: int) -> "Tiling":
        """Experts' tiles depend on the routing, so their work is taken to be in proportion to M."""
        for step in () if problem.experts else plan.steps:
            for rows, columns in itertools.chain(_tile_sizes(step.grid[0]), _tile_sizes_by_side(step)):
                at_once = max(1, sm_count // math.prod(step.cluster))
                return Tiling(rows, problem.batch * ceil_div(problem.n, columns), at_once)
        return Tiling(1, 1, 1)

    def growth(self, tuned_m: int, m: int) -> float:
        """Returns the most that the kernel should take at `m`, as a multiple of its time at `tuned_m`.

        gemm_tuner.h mirrors this.
        """
        tuned_tiles, tiles = (ceil_div(size, self.rows) * self.tiles_in_row for size in (tuned_m, m))
        tuned_waves, waves = (ceil_div(count, self.tiles_at_once) for count in (tuned_tiles, tiles))
        if tiles < tuned_tiles:  # a kernel that splits K may not have paid for all of its last wave
            return min(1.0, waves * self.tiles_at_once / tuned_tiles)
        return max(tiles / tuned_tiles, waves / tuned_waves)


def _tile_sizes(expr: Expr) -> Iterator[tuple[int, int]]:
    match expr:
        case ("mul", ("ceil_div", "m", int(rows)), ("ceil_div", "n", int(columns))):
            yield rows, columns
        case (_, left, right):
            yield from _tile_sizes(left)
            yield from _tile_sizes(right)


def _tile_sizes_by_side(step: Step) -> Iterator[tuple[int, int]]:
    """A user's grid may well have M along one side and N along another."""
    for sides in itertools.permutations(step.grid, 2):
        yield from _tile_sizes(("mul", *sides))
