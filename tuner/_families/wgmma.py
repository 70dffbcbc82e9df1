"""The `wgmma` family: persistent, warp-specialised Hopper kernels fed by TMA."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from tuner._families import hopper
from tuner._families.config import Config, Domains, Footprint, Reason
from tuner._families.cost import Work
from tuner._families.launch import SIZES, aligned, single_launch, stores_pairs, tile_count
from tuner._hardware import Gpu, ceil_div, register_allowance
from tuner._kernel import Knob
from tuner._plan import Expr, Plan, Precondition, Scalar, TensorMap
from tuner._problem import Problem

_CONSUMERS = {64: 1, 128: 2, 192: 3, 256: 2, 384: 3, 512: 2}  # by bm
# setmaxnreg's budgets for the producer and each consumer. Their sum must not pass what the block starts with.
_REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}
_OVERHEAD_REGISTERS = 26


@dataclass(frozen=True)
class Wgmma(Config):
    bm: int
    bn: int
    bk: int
    stages: int
    unroll: int
    swizzle: str
    raster: int
    cluster_m: int
    cluster_n: int
    store_buffers: int

    family = "wgmma"
    tiling = frozenset({"bm", "bn", "cluster_m", "cluster_n"})
    trades_registers = True
    domains: ClassVar[Domains] = {
        "bm": range(1, 513),
        "bn": range(1, 257),
        "bk": range(1, 257),
        "stages": range(2, 33),
        "unroll": range(1, 9),
        "swizzle": tuple(hopper.SWIZZLE_BYTES),
        "raster": range(1, 257),
        "cluster_m": (1, 2, 4),
        "cluster_n": (1, 2),
        "store_buffers": range(9),
    }

    unsuited = staticmethod(hopper.unsuited)

    @property
    def _consumers(self) -> int:
        return _CONSUMERS[self.bm]

    @property
    def _threads(self) -> int:
        return 128 * (self._consumers + 1)

    @property
    def _registers(self) -> int:
        return self.bm * self.bn // (128 * self._consumers) + _OVERHEAD_REGISTERS

    @property
    def _budgets(self) -> tuple[int, int]:
        """Zeros where an even share leaves room to spare."""
        if self._registers + 20 <= register_allowance(self._threads):
            return 0, 0
        return _REGISTER_BUDGETS.get(self._consumers, (0, 0))

    @property
    def _store_width(self) -> int:
        return math.gcd(2 * self.bn, 128)

    def _tiles(self, problem: Problem) -> tuple[hopper.PanelTile, hopper.PanelTile]:
        width = hopper.SWIZZLE_BYTES[self.swizzle]
        return (
            hopper.PanelTile(self.bm, self.bk, problem.a_mn_major, width, self.cluster_n),
            hopper.PanelTile(self.bn, self.bk, problem.b_mn_major, width, self.cluster_m),
        )

    def reject(self, problem: Problem) -> Reason | None:
        if self.bm not in _CONSUMERS or self.bn % 16 or not all(tile.divides for tile in self._tiles(problem)):
            return Reason.DIVISIBILITY
        if self.store_buffers and self.stages * 2 * (self.bm + self.bn) * self.bk % (8 * self._store_width):
            return Reason.DIVISIBILITY  # the staging buffers would start in the middle of a swizzle pattern
        if self.store_buffers and problem.n % hopper.TMA_ALIGNMENT:
            return Reason.ALIGNMENT  # TMA clips a store only to 16 bytes
        # ptxas fits each single instruction into the even share, whatever is handed over later.
        share = register_allowance(self._threads)
        if self._registers > (self._budgets[1] or share) or self.bn // 2 + _OVERHEAD_REGISTERS > share:
            return Reason.ESTIMATED_REGISTERS
        return None

    def footprint(self, problem: Problem) -> Footprint:
        stage_bytes = 2 * (self.bm + self.bn) * self.bk + hopper.BARRIER_BYTES
        staging_bytes = self._consumers * self.store_buffers * 128 * min(self.bn, 64)
        return Footprint(self._threads, self.stages * stage_bytes + staging_bytes, self._budgets[1] or self._registers)

    def work(self, problem: Problem) -> Work:
        cluster = self.cluster_m * self.cluster_n
        clusters = ceil_div(problem.m, self.bm * self.cluster_m) * ceil_div(problem.n, self.bn * self.cluster_n)
        store_cycles = self.bm * self.bn / (32 if self.store_buffers else 10)
        step_cycles = hopper.step_cycles(self.bm // 64, self.bn, self.bm + self.bn)
        return Work(
            tiles=clusters * cluster,
            steps=ceil_div(problem.k, self.bk) * self.bk // 16,
            step_cycles=step_cycles * (1.1 if self._consumers == 1 else 1),
            step_bytes=32 * (self.bm + self.bn),
            steps_in_flight=(self.stages - 1.5) * self.bk / 16,
            tile_cycles=300 + store_cycles,
            cluster=cluster,
            persistent=True,
            handicap=1.0 if self.swizzle == "128B" else 1.04,
        )

    def behaviour(self, problem: Problem) -> Hashable:
        rows = ceil_div(problem.m, self.bm * self.cluster_m)
        return self.family, *(vars(self) | {"raster": min(self.raster, rows)}).values()

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        return {
            "wgmma_n": self.bn,
            "swizzle_bytes": hopper.SWIZZLE_BYTES[self.swizzle],
            "consumers": self._consumers,
            "producer_registers": self._budgets[0],
            "consumer_registers": self._budgets[1],
            "store_width": self._store_width,
            "c_paired": int(stores_pairs(problem)),
        }

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        cluster = self.cluster_m * self.cluster_n
        tiles = tile_count(self.bm * self.cluster_m, self.bn * self.cluster_n)
        # As many waves as a full grid would take, on as few clusters as give that count.
        waves: Expr = "ceil_div", tiles, ("max", ("div", "sm_count", cluster), 1)
        a, b = self._tiles(problem)
        output: tuple[Scalar | TensorMap, ...]
        if self.store_buffers:
            output = (hopper.panel_map(problem, "c", self._store_width, 64),)
            output_rules = (*aligned(problem, "c", hopper.TMA_ALIGNMENT), Precondition("n", hopper.TMA_ALIGNMENT))
        else:
            output = Scalar("pointer", "c"), Scalar("i64", "ldc")
            output_rules = aligned(problem, "c", 2 if stores_pairs(problem) else 1)
        return single_launch(
            gpu,
            blocks=("mul", ("ceil_div", tiles, waves), cluster),
            threads=self._threads,
            cluster=cluster,
            shared_bytes=self.footprint(problem).shared_bytes,
            arguments=(a.tensor_map(problem, "a"), b.tensor_map(problem, "b"), *output, *SIZES),
            preconditions=(
                Precondition(tiles, maximum=2**31 - 1),
                *hopper.operands_aligned(problem),
                *output_rules,
            ),
        )
