"""The `wgmma` family: persistent, warp-specialised Hopper kernels fed by TMA."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

from tuner._core.formats import SCALE_BLOCK
from tuner._core.hardware import Gpu, ceil_div, register_allowance
from tuner._core.kernel import Knob
from tuner._core.plan import Expr, Plan, Precondition, Scalar
from tuner._core.problem import Problem
from tuner._core.summation import Order, Summation
from tuner._kernels.families import hopper, packed
from tuner._kernels.families.checking import loads_beside
from tuner._kernels.families.config import Config, Domains, Footprint, Reason, tensor_core_sum
from tuner._kernels.families.cost import NO_BETTER, Work, usable_sms
from tuner._kernels.families.dequantising import Dequantising
from tuner._kernels.families.finishing import epilogue_cycles, finishing_registers
from tuner._kernels.families.launch import (
    CHUNK_BYTES,
    MAX_COUNT,
    OUTPUT,
    SIZES,
    STEP_BYTES,
    make_plan,
    step,
    tile_count,
)
from tuner._kernels.families.repack import LINE_BYTES, Repack, repack_for
from tuner._kernels.families.schedule import (
    SPLITS,
    Load,
    busiest,
    expert_table_bytes,
    make_schedule,
    partial_slots,
    tile_rows,
)
from tuner._kernels.families.staging import Staging

_TEAMS = {64: 1, 128: 2, 192: 3, 256: 2, 384: 3, 512: 2}  # the warpgroups that make a tile, by its rows
# setmaxnreg's budgets for the producer and each consumer. Their sum must not pass what the block starts with.
_REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}
_TWIN_BUDGETS = 32, 224
_OVERHEAD_REGISTERS = 26
_DEFERRING_REGISTERS = 14
_HAND_STORE_REGISTERS = 16
_STORED_PER_CYCLE = {0: 17, 1: 27}  # 16-bit elements, with fewer than two buffers
_FEW_ROWS = 16
_SCALES_IN_CHUNK = CHUNK_BYTES // 4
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
    align: int = CHUNK_BYTES // 2
    evict_first: str = "none"
    cluster_k: int = 1
    tail: int = 0
    staged_scales: int = 0

    family = "wgmma"
    tiling = frozenset({"bm", "bn", "cluster_m", "cluster_n", "swap", "overlap", "split_k", "cluster_k", "tail"})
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
        "overlap": ("none", "defer", "pingpong", "twin"),
        "split_k": SPLITS,
        "align": (CHUNK_BYTES // 2, LINE_BYTES // 2),
        "evict_first": ("none", "a", "b"),
        "cluster_k": range(1, hopper.MAX_CLUSTER + 1),
        "tail": range(0, 129, 16),
        "staged_scales": (0, 1),
    }

    reject_family = staticmethod(hopper.reject_family)

    @property
    def _result(self) -> tuple[int, int]:
        """The tile as the tensor cores see it: rows in slabs of 64, and wgmma's N."""
        return (self.bn, self.bm) if self.swap else (self.bm, self.bn)

    @property
    def _cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def _team(self) -> int:
        return 1 if self.overlap in ("pingpong", "twin") else _TEAMS[self._result[0]]

    @property
    def _slabs(self) -> int:
        """The slabs of 64 rows that each warpgroup multiplies."""
        return self._result[0] // 64 // self._team

    @property
    def _consumers(self) -> int:
        return 2 if self.overlap == "pingpong" else self._team

    @property
    def _threads(self) -> int:
        return 128 * (self._consumers + 1)

    @property
    def _per_sm(self) -> int:
        return 2 if self.overlap == "twin" else 1

    @property
    def _even_registers(self) -> int:
        return register_allowance(self._threads * self._per_sm)

    def _registers(self, problem: Problem | None = None) -> int:
        """Estimates a consumer's registers. Without a problem, it assumes the one that needs fewest."""
        columns = self._result[1]
        accumulators = self.bm * self.bn // (128 * self._team)
        deferred = accumulators // 2 + _DEFERRING_REGISTERS if self.overlap == "defer" else 0
        if problem is None:
            return accumulators + deferred + _OVERHEAD_REGISTERS
        deferred += accumulators // 2 if deferred and problem.out_bytes == 4 and not problem.is_gated else 0
        finishing = 0 if deferred and problem.out_bytes < 4 else finishing_registers(problem)
        looping = hopper.loop_registers(problem, self._slabs, columns, self.swap, self.bk)
        return accumulators + deferred + max(looping, finishing) + _OVERHEAD_REGISTERS

    def _budgets(self, problem: Problem | None = None) -> tuple[int, int]:
        """Zeros where an even share leaves room to spare."""
        spare = 36 if problem and problem.epilogue != "none" else 20
        if self._registers(problem) + spare <= self._even_registers:
            return 0, 0
        return _TWIN_BUDGETS if self._per_sm == 2 else _REGISTER_BUDGETS.get(self._consumers, (0, 0))

    def _spare_registers(self, problem: Problem | None = None) -> int:
        return (self._budgets(problem)[1] or self._even_registers) - self._registers(problem)

    def _staging(self, problem: Problem) -> Staging:
        return Staging(problem, self._result[1], self.swap, self.store_buffers)

    def _repack(self, problem: Problem) -> Repack:
        """Only the 64-row side can come from registers, so without `swap` a packed weight is dequantised first."""
        return (
            Dequantising(problem, "b") if problem.is_packed and not self.swap else repack_for(problem, 2 * self.align)
        )

    def _tiles(self, problem: Problem) -> tuple[hopper.PanelTile, hopper.PanelTile]:
        problem = self._repack(problem).seen
        return (
            hopper.panel_tile(problem, "a", self.bm, self.bk, self.swizzle, self.cluster_n),
            hopper.panel_tile(problem, "b", self.bn, self.bk, self.swizzle, self.cluster_m),
        )

    def _tile_count(self, problem: Problem) -> int:
        return tile_rows(problem, self.bm * self.cluster_m) * ceil_div(problem.n, self.bn * self.cluster_n)

    def reject_tiling(self) -> Reason | None:
        rows, columns = self._result
        if rows not in _TEAMS or columns > 256 or columns % (8 if self.swap else 16):
            return Reason.DIVISIBILITY
        if self._cluster > hopper.MAX_CLUSTER or (self.overlap in ("pingpong", "twin") and self.split_k != "none"):
            return Reason.DIVISIBILITY
        if self.cluster_k > 1 and (self._cluster, self.overlap, self.split_k, self.tail) != (1, "none", "none", 0):
            return Reason.DIVISIBILITY
        if self.tail and not (self.swap and self.tail < self.bm and self.bm % self.tail == 0):
            return Reason.DIVISIBILITY
        # ptxas fits each single instruction into the even share, whatever is handed over later.
        if self._spare_registers() < 0 or columns // 2 + _OVERHEAD_REGISTERS > self._even_registers:
            return Reason.ESTIMATED_REGISTERS
        return None

    def _mismatches(self, problem: Problem) -> Reason | None:
        if problem.is_packed and not (self.swap or Dequantising.suits(problem)):
            return Reason.DTYPE
        if self.tail and (problem.is_packed or problem.a_mn_major):
            return Reason.DTYPE
        if self.cluster_k > ceil_div(problem.k, self.bk):
            return Reason.PROBLEM_SHAPE
        return Reason.PROBLEM_SHAPE if problem.experts and (self.split_k != "none" or self.cluster_k > 1) else None

    def _ring_bytes(self, problem: Problem) -> int:
        return ceil_div(self.stages * sum(tile.bytes for tile in self._tiles(problem)), 1024) * 1024

    def _reject_options(self, problem: Problem, gpu: Gpu) -> Reason | None:
        """Checks what a twin, a cluster's shared tile and staged scales need."""
        if self.staged_scales:
            if problem.scaling != "block" or problem.experts or problem.batch > 1:
                return Reason.DTYPE
            if self.swap or self.cluster_k > 1 or problem.m % _SCALES_IN_CHUNK:
                return Reason.DIVISIBILITY
        if self.cluster_k > 1 and self.store_buffers:
            return Reason.DIVISIBILITY
        inbox_bytes = ceil_div(self.bm * self.bn // 128, self.cluster_k) * (self.cluster_k - 1) * 512
        if self.cluster_k > 1 and inbox_bytes > self._ring_bytes(problem):
            return Reason.SHARED_MEMORY
        if self._per_sm == 2 and self.footprint(problem).shared_bytes >= gpu.shared_bytes_to_exclude(2):
            return Reason.SHARED_MEMORY
        return None

    def reject_tiling_for(self, problem: Problem) -> Reason | None:
        if reason := self._mismatches(problem):
            return reason
        if not hopper.takes(problem, SCALE_BLOCK, self._result[1], self.swap):
            return Reason.DIVISIBILITY
        return Reason.ESTIMATED_REGISTERS if self._spare_registers(problem) < 0 else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        if reason := self._mismatches(problem):
            return reason
        staging, (a, b) = self._staging(problem), self._tiles(problem)
        if not staging.is_possible:
            return Reason.DTYPE
        if not (hopper.share_a_stage(a, b) and hopper.takes(problem, self.bk, self._result[1], self.swap)):
            return Reason.DIVISIBILITY
        if b.is_packed and not packed.fits(problem, self.bn, self.bk, a.width_bytes):
            return Reason.DIVISIBILITY
        if self._spare_registers(problem) < _HAND_STORE_REGISTERS * (staging.by_hand and self.overlap != "none"):
            return Reason.ESTIMATED_REGISTERS
        return Reason.WORKSPACE if self._repack(problem).is_too_large(gpu) else self._reject_options(problem, gpu)

    def footprint(self, problem: Problem) -> Footprint:
        shared_bytes = self._ring_bytes(problem) + self._consumers * self._staging(problem).bytes
        shared_bytes += self.stages * (hopper.BARRIER_BYTES + self.staged_scales * self.bk // SCALE_BLOCK * 4 * self.bm)
        shared_bytes += expert_table_bytes(problem) + 8 * (self.cluster_k > 1)
        return Footprint(self._threads, shared_bytes, self._budgets(problem)[1] or self._registers(problem))

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        (rows, columns), (a, b), repack = self._result, self._tiles(problem), self._repack(problem)
        tiles, slices = self._tile_count(problem), ceil_div(ceil_div(problem.k, self.bk), self.cluster_k)
        resident = max(1, usable_sms(gpu, self._cluster) // self._cluster) * self._per_sm
        load = busiest(self.split_k, tiles, slices, tiles if self.cluster_k > 1 else resident)
        a_cost = a.fetch_cost(repack, "a", self.cluster_n, ceil_div(problem.n, self.bn))
        b_cost = b.fetch_cost(repack, "b", self.cluster_m, ceil_div(problem.m, self.bm))
        area = self.bm * self.bn
        slice_steps = max(1, self.bk * problem.element_bytes // STEP_BYTES)
        hidden = max(0, load.whole_tiles - 1) if self.overlap != "none" else 0
        stores = max(1, load.whole_tiles) - 0.8 * hidden
        lonely = self._team == 1 and not (self.overlap == "pingpong" and hidden) and self._per_sm == 1
        # While a warpgroup adds up, only the others of its team can keep the tensor cores busy.
        promoting = problem.promotes * (20 + columns / 8) * rows / 64 / (1 if self._team == 1 else 8)
        multiplying = hopper.step_cycles(repack.seen, rows // 64, rows, columns, self._team)
        if self.tail and problem.experts and self.cluster_m == 1:  # stacked blocks wait for the wider
            multiplying *= tile_rows(problem, self.tail) * self.tail / (tile_rows(problem, self.bm) * self.bm)
        return Work(
            blocks=load.clusters * self._cluster * self.cluster_k,
            steps=load.slices * slice_steps,
            step_cycles=multiplying * (1.15 if lonely else 1) + promoting,
            step_bytes=32 * hopper.loaded_rows(repack.seen, rows, columns),
            step_l2_bytes=a_cost + b_cost,
            steps_in_flight=(self.stages - 1.7) * slice_steps * self._per_sm,
            tile_cycles=stores * self._store_cycles(problem)
            + self._exposed_tiles(load) * area * epilogue_cycles(problem),
            cluster=self._cluster * self.cluster_k,
            persistent=True,
            handicap=self._handicap(problem, load),
            other_launches=bool(repack.operands) + (self.split_k != "none"),
            other_bytes=2 * repack.copied_bytes + 16 * area * self._cluster * load.partials,
        )

    def _store_cycles(self, problem: Problem) -> float:
        unaligned = problem.out_n * problem.out_bytes % CHUNK_BYTES
        per_cycle = _STORED_PER_CYCLE.get(self.store_buffers, 32) / (3 if unaligned else 1)
        return 150 + self.bm * self.bn * (problem.out_n * problem.out_bytes / (2 * problem.n)) / per_cycle

    def _exposed_tiles(self, load: Load) -> int:
        """Counts the tiles whose epilogue the tensor cores wait for. Deferring hides only the store."""
        return 1 if self.overlap == "pingpong" else max(1, load.whole_tiles)

    def _handicap(self, problem: Problem, load: Load) -> float:
        nothing_to_overlap = self.overlap != "none" and load.whole_tiles * self._per_sm < 2
        nothing_to_share = self.split_k != "none" and not load.partials
        # Tiles that share K cannot move in from the edge, and TMA is slow beyond it.
        ragged = problem.m % (self.bm * self.cluster_m) or problem.n % (self.bn * self.cluster_n)
        nothing_to_narrow = self.tail and not self._narrows(problem)
        skinny_does_it = self.swap and self.bm <= _FEW_ROWS and not problem.experts
        return (
            (NO_BETTER if skinny_does_it or nothing_to_overlap or nothing_to_share or nothing_to_narrow else 1.0)
            * (1.04 if ragged and load.partials else 1.0)
            * (1.0 if self.evict_first == "none" else 1.02)
            * (1.18 if self.cluster_k > 1 else 1.0)
            * (0.93 if self.staged_scales else 1.0)
        )

    def _narrows(self, problem: Problem) -> bool:
        """Whether a tail spares any work that a smaller tile would not."""
        is_short = problem.m > self.bm and -problem.m % self.bm >= self.tail
        return bool(self.tail and (problem.experts or is_short))

    def mapping(self, problem: Problem) -> str:
        if self._narrows(problem):
            return f"{self.family} with a tail"
        return f"{self.family} after dequantising" if problem.is_packed and not self.swap else self.family

    def behaviour(self, problem: Problem) -> Hashable:
        effective = {
            "raster": min(self.raster, ceil_div(problem.m, self.bm * self.cluster_m)),
            "align": self._repack(problem).operands,
            "swizzle": tuple(tile.width_bytes for tile in self._tiles(problem)),
        }
        return self.family, *(vars(self) | effective).values()

    def summation(self, problem: Problem) -> Summation:
        whole = tensor_core_sum("wgmma", problem, self.bk)
        if self.cluster_k > 1:
            return replace(whole, k_split="shares", k_parts=self.cluster_k, k_slice=self.bk)
        return whole if self.split_k == "none" else replace(whole, k_split="schedule", k_slice=self.bk)

    def order(self, problem: Problem) -> Order | None:
        return None if self.staged_scales else super().order(problem)

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        (a, b), staging, budgets = self._tiles(problem), self._staging(problem), self._budgets(problem)
        return self._repack(problem).constants | {
            **hopper.tile_constants(a, b, self.bk, self._slabs, self._result[1]),
            "consumers": self._consumers,
            "tail_columns": self.tail,
            "reads_scales": self.staged_scales,
            "cluster_shares": self.cluster_k,
            "sums_beside": loads_beside(problem, self._repack(problem), self._tile_count(problem) * self._cluster),
            "producer_registers": budgets[0],
            "consumer_registers": budgets[1],
            "store_panel": staging.panel,
            "store_by_hand": int(staging.by_hand),
            "reduce_batch": 16 if self._tile_count(problem) * self._cluster <= 16 else 4,
        }

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        (a, b), repack, cluster = self._tiles(problem), self._repack(problem), self._cluster * self.cluster_k
        each = tile_count(self.bm * self.cluster_m, self.bn * self.cluster_n)
        tiles: Expr = ("mul", each, "batch") if problem.batch > 1 else each
        if problem.experts:  # at the most, since each may end in a tile of its own
            tiles = "add", each, ("mul", ("min", problem.experts, "m"), ("ceil_div", "n", self.bn * self.cluster_n))
        slices: Expr = "ceil_div", "k", self.bk
        resident: Expr = "max", ("div", "cluster_sms", cluster), 1
        resident = ("mul", resident, self._per_sm) if self._per_sm > 1 else resident
        schedule = make_schedule(self.split_k, tiles, slices, resident)
        if self.cluster_k > 1:  # each cluster makes one tile
            schedule = schedule._replace(clusters=tiles)
        if problem.experts:
            schedule = schedule._replace(clusters=("min", tiles, resident))
        workspace_bytes, splits = repack.workspace_bytes, self.split_k != "none"
        partials = Scalar("pointer", ("add", "workspace", workspace_bytes) if splits else 0)
        maps = *a.tensor_maps(repack, "a"), *b.tensor_maps(repack, "b"), *self._staging(problem).tensor_maps
        common = *OUTPUT, partials, *SIZES, Scalar("i32", schedule.whole), Scalar("i32", schedule.sharers)
        gemm = step(
            "gemm",
            problem,
            gpu,
            blocks=("mul", schedule.clusters, cluster),
            threads=self._threads,
            cluster=cluster,
            shared_bytes=self.footprint(problem).shared_bytes,
            arguments=(*maps, *common, *[Scalar("pointer", "expert_rows")] * bool(problem.experts)),
            persistent=True,
        )
        steps = [*repack.steps(gpu), gemm]
        rules = [
            *(Precondition(count, maximum=MAX_COUNT) for count in dict.fromkeys((each, tiles))),
            *repack.preconditions,
        ]
        if self.cluster_k > 1:  # no block's share may be empty
            rules.append(Precondition(slices, minimum=self.cluster_k))
        if self.staged_scales:
            rules += Precondition("m", multiple_of=_SCALES_IN_CHUNK), Precondition("a_scale", multiple_of=CHUNK_BYTES)
        if splits:
            elements = cluster * self.bm * self.bn
            blocks: Expr = "max", ("mul", schedule.shared, elements // _PATCH_ELEMENTS), 1
            steps.append(step("reduce", problem, gpu, blocks=blocks, threads=128, arguments=common, persistent=True))
            rules.append(Precondition(("mul", ("min", tiles, "sm_count"), slices), maximum=MAX_COUNT))
            slots = partial_slots(self.split_k, tiles, ("max", ("div", "sm_count", cluster), 1))
            workspace_bytes = "add", workspace_bytes, ("mul", slots, 4 * elements)
        return make_plan(problem, steps, rules, workspace_bytes)
