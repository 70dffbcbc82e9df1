"""The `wgmma` family: persistent, warp-specialised Hopper kernels fed by TMA."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from tuner._families import hopper
from tuner._families.config import Config, Domains, Footprint, Reason
from tuner._families.cost import NO_BETTER, Work, usable_sms
from tuner._families.launch import CHUNK, MAX_COUNT, OUTPUT, SIZES, make_plan, output_aligned, step, tile_count
from tuner._families.repack import LINE, Repack, Source, repack_for
from tuner._families.schedule import SPLITS, Load, busiest, make_schedule, partial_slots
from tuner._hardware import Gpu, ceil_div, register_allowance
from tuner._kernel import Knob
from tuner._plan import Expr, Plan, Precondition, Scalar, TensorMap
from tuner._problem import Problem

_TEAMS = {64: 1, 128: 2, 192: 3, 256: 2, 384: 3, 512: 2}  # the warpgroups that make a tile, by its rows
# setmaxnreg's budgets for the producer and each consumer. Their sum must not pass what the block starts with.
_REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}
_OVERHEAD_REGISTERS = 26
_DEFERRING_REGISTERS = 14
_HAND_STORE_REGISTERS = 16
_STORED_PER_CYCLE = {0: 17, 1: 27}  # elements, with fewer than two buffers
_PATCH_ELEMENTS = 512  # what one block of `reduce` adds up


@dataclass(frozen=True)
class Wgmma(Config):
    bm: int
    bn: int
    bk: int = 64
    stages: int = 4
    unroll: int = 1
    swizzle: str = "128B"
    raster: int = 8
    cluster_m: int = 1
    cluster_n: int = 1
    store_buffers: int = 2
    swap: int = 0
    overlap: str = "none"
    split_k: str = "none"
    align: int = CHUNK
    evict_first: str = "none"

    family = "wgmma"
    tiling = frozenset({"bm", "bn", "cluster_m", "cluster_n", "swap", "overlap", "split_k"})
    trades_registers = True
    domains: ClassVar[Domains] = {
        "bm": range(1, 513),
        "bn": range(1, 513),
        "bk": range(1, 257),
        "stages": range(2, 33),
        "unroll": range(1, 9),
        "swizzle": tuple(hopper.SWIZZLE_BYTES),
        "raster": range(1, 257),
        "cluster_m": range(1, 5),
        "cluster_n": range(1, 5),
        "store_buffers": range(9),
        "swap": (0, 1),
        "overlap": ("none", "defer", "pingpong"),
        "split_k": SPLITS,
        "align": (CHUNK, LINE),
        "evict_first": ("none", "a", "b"),
    }

    unsuited = staticmethod(hopper.unsuited)

    @property
    def _result(self) -> tuple[int, int]:
        """The tile as the tensor cores see it: rows in slabs of 64, and wgmma's N."""
        return (self.bn, self.bm) if self.swap else (self.bm, self.bn)

    @property
    def _cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def _team(self) -> int:
        return 1 if self.overlap == "pingpong" else _TEAMS[self._result[0]]

    @property
    def _consumers(self) -> int:
        return 2 if self.overlap == "pingpong" else self._team

    @property
    def _threads(self) -> int:
        return 128 * (self._consumers + 1)

    @property
    def _registers(self) -> int:
        accumulators = self.bm * self.bn // (128 * self._team)
        deferred = accumulators // 2 + _DEFERRING_REGISTERS if self.overlap == "defer" else 0
        return accumulators + deferred + _OVERHEAD_REGISTERS

    @property
    def _budgets(self) -> tuple[int, int]:
        """Zeros where an even share leaves room to spare."""
        if self._registers + 20 <= register_allowance(self._threads):
            return 0, 0
        return _REGISTER_BUDGETS.get(self._consumers, (0, 0))

    @property
    def _register_limit(self) -> int:
        return self._budgets[1] or register_allowance(self._threads)

    def _stores_by_hand(self, problem: Problem) -> bool:
        """TMA clips a store only to 16 bytes."""
        return self.store_buffers > 0 and problem.n % CHUNK != 0

    def _store_panel(self, problem: Problem) -> int:
        return 64 if self._stores_by_hand(problem) else math.gcd(self._result[1], 64)

    def _repack(self, problem: Problem) -> Repack:
        return repack_for(problem, self.align)

    def _tiles(self, problem: Problem) -> tuple[hopper.PanelTile, hopper.PanelTile]:
        return (
            hopper.panel_tile(self.bm, self.bk, problem.a_mn_major, self.swizzle, self.cluster_n),
            hopper.panel_tile(self.bn, self.bk, problem.b_mn_major, self.swizzle, self.cluster_m),
        )

    def _tile_count(self, problem: Problem) -> int:
        return ceil_div(problem.m, self.bm * self.cluster_m) * ceil_div(problem.n, self.bn * self.cluster_n)

    def reject_tiling(self) -> Reason | None:
        rows, columns = self._result
        if rows not in _TEAMS or columns > 256 or columns % (8 if self.swap else 16):
            return Reason.DIVISIBILITY
        if self._cluster > hopper.MAX_CLUSTER or (self.overlap == "pingpong" and self.split_k != "none"):
            return Reason.DIVISIBILITY
        # ptxas fits each single instruction into the even share, whatever is handed over later.
        share = register_allowance(self._threads)
        if self._registers > self._register_limit or columns // 2 + _OVERHEAD_REGISTERS > share:
            return Reason.ESTIMATED_REGISTERS
        return None

    def reject(self, problem: Problem, gpu: Gpu) -> Reason | None:
        if not hopper.share_a_stage(*self._tiles(problem)):
            return Reason.DIVISIBILITY
        spare_registers = self._register_limit - self._registers
        if self._stores_by_hand(problem) and self.overlap != "none" and spare_registers < _HAND_STORE_REGISTERS:
            return Reason.ESTIMATED_REGISTERS
        return Reason.WORKSPACE if hopper.too_large(self._repack(problem), gpu) else None

    def footprint(self, problem: Problem) -> Footprint:
        ring_bytes = ceil_div(self.stages * 2 * (self.bm + self.bn) * self.bk, 1024) * 1024
        buffer_bytes = 128 * (64 if self._stores_by_hand(problem) else min(self._result[1], 64))
        staging_bytes = self._consumers * self.store_buffers * buffer_bytes
        shared_bytes = ring_bytes + staging_bytes + self.stages * hopper.BARRIER_BYTES
        return Footprint(self._threads, shared_bytes, self._budgets[1] or self._registers)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        (rows, columns), (a, b), repack = self._result, self._tiles(problem), self._repack(problem)
        resident = max(1, usable_sms(gpu, self._cluster) // self._cluster)
        load = busiest(self.split_k, self._tile_count(problem), ceil_div(problem.k, self.bk), resident)
        a_cost = a.fetch_cost(repack, "a", self.cluster_n, ceil_div(problem.n, self.bn))
        b_cost = b.fetch_cost(repack, "b", self.cluster_m, ceil_div(problem.m, self.bm))
        area = self.bm * self.bn
        per_cycle = _STORED_PER_CYCLE.get(self.store_buffers, 32) / (1 if problem.n % CHUNK == 0 else 3)
        hidden = max(0, load.whole_tiles - 1) if self.overlap != "none" else 0
        stores = max(1, load.whole_tiles) - 0.8 * hidden
        lonely = self._team == 1 and not (self.overlap == "pingpong" and hidden)
        return Work(
            blocks=load.clusters * self._cluster,
            steps=load.slices * self.bk // 16,
            step_cycles=hopper.step_cycles(rows // 64, columns, rows + columns) * (1.15 if lonely else 1),
            step_bytes=32 * (rows + columns),
            step_l2_bytes=a_cost + b_cost,
            steps_in_flight=(self.stages - 1.7) * self.bk / 16,
            tile_cycles=stores * (150 + area / per_cycle),
            cluster=self._cluster,
            persistent=True,
            handicap=self._handicap(problem, load),
            other_launches=bool(repack.operands) + (self.split_k != "none"),
            other_bytes=2 * repack.copied_bytes + 16 * area * self._cluster * load.partials,
        )

    def _handicap(self, problem: Problem, load: Load) -> float:
        nothing_to_overlap = self.overlap != "none" and load.whole_tiles < 2
        nothing_to_share = self.split_k != "none" and not load.partials
        # Tiles that share K cannot move in from the edge, and TMA is slow beyond it.
        ragged = problem.m % (self.bm * self.cluster_m) or problem.n % (self.bn * self.cluster_n)
        return (
            (NO_BETTER if nothing_to_overlap or nothing_to_share else 1.0)
            * (1.04 if ragged and load.partials else 1.0)
            * (1.0 if self.evict_first == "none" else 1.02)
        )

    def behaviour(self, problem: Problem) -> Hashable:
        effective = {
            "raster": min(self.raster, ceil_div(problem.m, self.bm * self.cluster_m)),
            "align": self._repack(problem).operands,
            "swizzle": tuple(tile.width_bytes for tile in self._tiles(problem)),
        }
        return self.family, *(vars(self) | effective).values()

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        a, b = self._tiles(problem)
        return self._repack(problem).constants | {
            "wgmma_n": self._result[1],
            "a_width": a.width_bytes,
            "b_width": b.width_bytes,
            "consumers": self._consumers,
            "producer_registers": self._budgets[0],
            "consumer_registers": self._budgets[1],
            "store_panel": self._store_panel(problem),
            "store_by_hand": int(self._stores_by_hand(problem)),
            "reduce_batch": 16 if self._tile_count(problem) * self._cluster <= 16 else 4,
        }

    def _output(self, problem: Problem) -> tuple[Scalar | TensorMap, ...]:
        if not self.store_buffers or self._stores_by_hand(problem):
            return OUTPUT
        panel = self._store_panel(problem)
        width_bytes, rows = (128, panel) if self.swap else (2 * panel, 64)
        return (hopper.panel_map(problem, "c", Source("c", "ldc", "n"), width_bytes, rows),)

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        (a, b), repack, cluster = self._tiles(problem), self._repack(problem), self._cluster
        tiles = tile_count(self.bm * self.cluster_m, self.bn * self.cluster_n)
        slices: Expr = "ceil_div", "k", self.bk
        schedule = make_schedule(self.split_k, tiles, slices, ("max", ("div", "cluster_sms", cluster), 1))
        workspace_bytes, splits = repack.workspace_bytes, self.split_k != "none"
        partials = Scalar("pointer", ("add", "workspace", workspace_bytes) if splits else 0)
        common = partials, *SIZES, Scalar("i32", schedule.whole), Scalar("i32", schedule.sharers)
        gemm = step(
            "gemm",
            gpu,
            blocks=("mul", schedule.clusters, cluster),
            threads=self._threads,
            cluster=cluster,
            shared_bytes=self.footprint(problem).shared_bytes,
            arguments=(a.tensor_map(repack, "a"), b.tensor_map(repack, "b"), *self._output(problem), *common),
        )
        steps = [*repack.steps(gpu), gemm]
        rules = [Precondition(tiles, maximum=MAX_COUNT), *repack.preconditions, *output_aligned(problem)]
        if splits:
            elements = cluster * self.bm * self.bn
            blocks: Expr = "max", ("mul", schedule.shared, elements // _PATCH_ELEMENTS), 1
            steps.append(step("reduce", gpu, blocks=blocks, threads=128, arguments=(*OUTPUT, *common)))
            rules.append(Precondition(("mul", ("min", tiles, "sm_count"), slices), maximum=MAX_COUNT))
            slots = partial_slots(self.split_k, tiles, ("max", ("div", "sm_count", cluster), 1))
            workspace_bytes = "add", workspace_bytes, ("mul", slots, 4 * elements)
        return make_plan(steps, rules, workspace_bytes)
