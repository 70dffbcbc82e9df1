"""The `mma` family: mma.sync fed by cp.async. It takes any problem on sm_80 and later."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from tuner._families.config import Config, Domains, Footprint, Reason
from tuner._families.cost import Work
from tuner._families.launch import SIZES, aligned, single_launch, stores_pairs, tile_count
from tuner._hardware import MAX_REGISTERS, Gpu, ceil_div
from tuner._kernel import Knob
from tuner._plan import Plan, Scalar
from tuner._problem import Problem

_CHUNK = 8  # elements in 16 bytes
_LOAD_COST = {8: 1, 4: 2, 2: 3, 1: 6}  # by vector width
_BANK_CONFLICTS = {"none": 4.0, "pad": 1.02, "xor": 1.0}


def _vector(ld: int) -> int:
    """The widest load, in elements, that every row's alignment allows."""
    return math.gcd(ld, _CHUNK)


@dataclass(frozen=True)
class Mma(Config):
    bm: int
    bn: int
    bk: int
    warp_m: int
    warp_n: int
    stages: int
    unroll: int
    swizzle: str
    raster: int
    max_registers: int

    family = "mma"
    tiling = frozenset({"bm", "bn", "warp_m", "warp_n"})
    domains: ClassVar[Domains] = {
        **dict.fromkeys(("bm", "bn", "bk", "warp_m", "warp_n"), range(1, 513)),
        "stages": range(2, 17),
        "unroll": range(1, 9),
        "swizzle": tuple(_BANK_CONFLICTS),
        "raster": range(1, 257),
        "max_registers": range(24, MAX_REGISTERS + 1),
    }

    @property
    def _warps(self) -> int:
        return (self.bm // self.warp_m) * (self.bn // self.warp_n)

    def _tiles(self, problem: Problem) -> list[tuple[int, int]]:
        """The rows and columns of A and of B in a stage."""
        sides = (self.bm, problem.a_mn_major), (self.bn, problem.b_mn_major)
        return [(self.bk, side) if mn_major else (side, self.bk) for side, mn_major in sides]

    def reject(self, problem: Problem) -> Reason | None:
        if self.bm % self.warp_m or self.bn % self.warp_n or self.warp_m % 16 or self.warp_n % 16 or self.bk % 32:
            return Reason.DIVISIBILITY
        if any(
            columns.bit_count() != 1 or 32 * self._warps % (columns // _CHUNK) for _, columns in self._tiles(problem)
        ):
            return Reason.DIVISIBILITY
        return Reason.ESTIMATED_REGISTERS if self._registers > self.max_registers else None

    @property
    def _registers(self) -> int:
        """Accumulators, two sets of fragments, and addresses."""
        return self.warp_m * self.warp_n // 32 + (self.warp_m + self.warp_n) // 2 + 16

    def footprint(self, problem: Problem) -> Footprint:
        padding = 16 if self.swizzle == "pad" else 0
        stage_bytes = sum(rows * (2 * columns + padding) for rows, columns in self._tiles(problem))
        return Footprint(32 * self._warps, self.stages * stage_bytes, self._registers)

    def work(self, problem: Problem) -> Work:
        a_vector, b_vector = _vector(problem.lda), _vector(problem.ldb)
        copying = (self.bm * _LOAD_COST[a_vector] + self.bn * _LOAD_COST[b_vector]) / 4
        reading = self._warps * (self.warp_m + self.warp_n) / 4 * _BANK_CONFLICTS[self.swizzle]
        multiplying = self.bm * self.bn / 80 * max(1, 4 / self._warps)
        # Loads that pass through registers block the warp, so extra stages hide nothing.
        slices_in_flight = self.stages - 1.5 if min(a_vector, b_vector) > 1 else 0.5
        cramped = self.max_registers < self._registers + 24
        return Work(
            tiles=ceil_div(problem.m, self.bm) * ceil_div(problem.n, self.bn),
            steps=ceil_div(problem.k, self.bk) * self.bk // 16,
            step_cycles=max(multiplying, reading + copying) + 0.3 * (reading + copying) + 1000 / self.bk,
            step_bytes=32 * (self.bm + self.bn),
            steps_in_flight=slices_in_flight * self.bk / 16,
            tile_cycles=1000 + self.bm * self.bn / 8,
            handicap=1.1 if cramped else 1.0,
        )

    def behaviour(self, problem: Problem) -> Hashable:
        return self.family, *(vars(self) | {"raster": min(self.raster, ceil_div(problem.m, self.bm))}).values()

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        return {
            "a_vector": _vector(problem.lda),
            "b_vector": _vector(problem.ldb),
            "c_paired": int(stores_pairs(problem)),
        }

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        footprint = self.footprint(problem)
        return single_launch(
            gpu,
            blocks=tile_count(self.bm, self.bn),
            threads=footprint.threads,
            cluster=1,
            shared_bytes=footprint.shared_bytes,
            arguments=(*(Scalar("pointer", x) for x in "abc"), *SIZES, *(Scalar("i64", f"ld{x}") for x in "abc")),
            preconditions=(
                *aligned(problem, "a", _vector(problem.lda)),
                *aligned(problem, "b", _vector(problem.ldb)),
                *aligned(problem, "c", 2 if stores_pairs(problem) else 1),
            ),
        )
