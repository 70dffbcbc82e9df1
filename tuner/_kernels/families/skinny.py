"""The `skinny` family: Hopper kernels for small M or small N, with K split over a cluster."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Knob
from tuner._core.plan import Plan, Scalar, TensorMap
from tuner._core.problem import Problem
from tuner._core.summation import Order, Summation
from tuner._kernels.families import hopper, normalising, packed
from tuner._kernels.families.config import Config, Domains, Footprint, Reason, tensor_core_sum
from tuner._kernels.families.cost import NO_BETTER, Work
from tuner._kernels.families.launch import OUTPUT, SIZES, STEP_BYTES, make_plan, step, tile_count
from tuner._kernels.families.repack import repack_for

# The long operand is read once for every tile of the short side, and those are at most 256 wide.
_MAX_SHORT_SIDE = 1024
# Every block normalises all of its rows of A, so with more chunks than this to a thread a pass should be quicker.
_MAX_NORM_TURNS = 8
_NORM_DEPTHS = 16, 32, 64, 128, 256


@dataclass(frozen=True)
class Skinny(Config):
    bm: int
    bn: int
    bk: int = 128
    stages: int = 4
    swizzle: str = "128B"
    split: int = 1
    evict_first: int = 0
    swap: int = 1
    multicast: int = 1
    teams: int = 1
    norm_pass: int = 0

    family = "skinny"
    tiling = frozenset({"bm", "bn", "split", "swap", "multicast", "teams", "norm_pass"})
    domains: ClassVar[Domains] = {
        "bm": range(1, 257),
        "bn": range(1, 257),
        "bk": range(1, 513),
        "stages": range(1, 33),
        "swizzle": tuple(hopper.SWIZZLE_BYTES),
        "split": range(1, hopper.MAX_CLUSTER + 1),
        "evict_first": (0, 1),
        "swap": (0, 1),
        "multicast": range(1, hopper.MAX_CLUSTER + 1),
        "teams": range(1, 5),
        "norm_pass": (0, 1),
    }

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        too_wide = min(problem.m, problem.n) > _MAX_SHORT_SIDE or problem.experts
        return hopper.reject_family(problem, gpu) or (Reason.PROBLEM_SHAPE if too_wide else None)

    @property
    def _result(self) -> tuple[int, int]:
        """The tile as the tensor cores see it: the long operand's rows, and the short one's."""
        return (self.bn, self.bm) if self.swap else (self.bm, self.bn)

    @property
    def _consumers(self) -> int:
        return ceil_div(self._result[0], 64)

    @property
    def _cluster(self) -> int:
        return self.split * self.multicast

    @property
    def _shares(self) -> int:
        return self.split * self.teams

    @property
    def _span(self) -> tuple[int, int]:
        """The rows and columns of C that a cluster makes."""
        return (self.bm, self.bn * self.multicast) if self.swap else (self.bm * self.multicast, self.bn)

    def _tiles(self, problem: Problem) -> tuple[hopper.PanelTile, hopper.PanelTile]:
        return (
            hopper.panel_tile(problem, "a", self.bm, self.bk, self.swizzle),
            hopper.panel_tile(problem, "b", self.bn, self.bk, self.swizzle),
        )

    def _norm_turns(self, problem: Problem) -> int:
        """Counts the 16-byte chunks of a stage that a thread normalises. It is zero if the kernel does not do that.

        In fp16 a value times its weight could overflow, before the row's factor had brought it down.
        """
        is_able = problem.dtype == "bf16" and self.swap and self.bk in _NORM_DEPTHS
        if self.norm_pass or not (problem.has_prologue and is_able):
            return 0
        turns = ceil_div(self.bm * self.bk // 8, 128 * self._consumers)
        return turns if turns <= _MAX_NORM_TURNS else 0

    def reject_tiling(self) -> Reason | None:
        whole_patches = self.bm % 8 == 0 and self.bn % (8 if self.swap else 16) == 0
        fits = self._cluster <= hopper.MAX_CLUSTER and 1 in (self.teams, self.multicast)
        return None if whole_patches and fits else Reason.DIVISIBILITY

    def reject_tiling_for(self, problem: Problem) -> Reason | None:
        """Only dequantising gives more warps anything to do."""
        dequantises = problem.is_quantised or problem.is_bf12
        mismatched = (problem.is_packed and not self.swap) or (self.teams > 1 and not dequantises)
        return Reason.DTYPE if mismatched or (self.norm_pass and not problem.has_prologue) else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        if reason := self.reject_tiling_for(problem):
            return reason
        tiles = self._tiles(problem)
        stalls = self.stages * self.teams == 1  # a lone team releases a packed stage only once the next has arrived
        if problem.is_packed and (stalls or not packed.fits(problem, self.bn, self.bk, tiles[0].width_bytes)):
            return Reason.DIVISIBILITY
        long = tiles[self.swap]
        if (long.mn_major and long.side % 64) or not hopper.share_a_stage(*tiles):
            return Reason.DIVISIBILITY
        if not hopper.takes(problem, self.bk, self._result[1], self.swap):
            return Reason.DIVISIBILITY
        return Reason.WORKSPACE if repack_for(problem).is_too_large(gpu) else None

    def footprint(self, problem: Problem) -> Footprint:
        rows, columns = self._result
        stage_bytes = sum(tile.bytes for tile in self._tiles(problem)) + hopper.BARRIER_BYTES
        slack_bytes = (64 * self._consumers - rows) * 128
        inbox_bytes = ceil_div(ceil_div(rows, 16) * columns // 8, self._shares) * (self._shares - 1) * 512 + 8
        registers = columns // 2 + 20 + hopper.loop_registers(problem, 1, columns, self.swap, self.bk)
        team_bytes = self.stages * stage_bytes + slack_bytes + inbox_bytes
        if turns := self._norm_turns(problem):
            registers, team_bytes = registers + turns + 12, team_bytes + 8 + 4 * self._shares * self.bm
        shared_bytes = team_bytes if self.teams == 1 else self.teams * ceil_div(team_bytes, 1024) * 1024
        return Footprint(self.teams * (128 * self._consumers + 32), shared_bytes, registers)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        (rows, columns), (a, b), repack = self._result, self._tiles(problem), repack_for(problem)
        slices = ceil_div(ceil_div(problem.k, self.bk), self._shares) * self.teams
        slice_steps = max(1, self.bk * problem.element_bytes // STEP_BYTES)
        # Each slice, or each 128 of K that is promoted, waits for the tensor cores to drain.
        waiting_cycles = 56.25 / slice_steps + (problem.promotes and not problem.is_packed) * (15 + columns / 8)
        if turns := self._norm_turns(problem):
            waiting_cycles += (40 + 25 * turns * min(1, problem.m / self.bm)) / slice_steps
        clusters = problem.batch * ceil_div(problem.m, self._span[0]) * ceil_div(problem.n, self._span[1])
        warpgroups = self._consumers * self.teams * ceil_div(clusters * self._cluster, gpu.sm_count)
        adding_cycles = 300 + 200 * self.split + rows * columns / 7 if self.split > 1 else 0
        lags = problem.is_packed and not problem.promotes
        held_stages = 0.65 if self.teams > 1 else 1.33 if lags else 1
        a_cost = a.fetch_cost(repack, "a", self.multicast if self.swap else 1, ceil_div(problem.n, self.bn))
        b_cost = b.fetch_cost(repack, "b", 1 if self.swap else self.multicast, ceil_div(problem.m, self.bm))
        short_side, short = (problem.m, a) if self.swap else (problem.n, b)
        oversized = not short.mn_major and columns - (8 if self.swap else 16) >= short_side
        return Work(
            blocks=clusters * self._cluster,
            steps=slices * slice_steps,
            step_cycles=hopper.step_cycles(problem, self._consumers, rows, columns, warpgroups) + waiting_cycles,
            step_bytes=32 * hopper.loaded_rows(problem, rows, columns),
            step_l2_bytes=a_cost + b_cost,
            steps_in_flight=(self.stages - held_stages) * slice_steps * self.teams,
            tile_cycles=170 + rows * columns / 7 / self.split + adding_cycles,
            cluster=self._cluster,
            handicap=(1.03 if (short_side > columns) == self.evict_first else 1.0) * (NO_BETTER if oversized else 1.0),
            other_launches=bool(repack.operands),
            other_bytes=2 * repack.copied_bytes,
            normalises=turns > 0,
        )

    def mapping(self, problem: Problem) -> str:
        return f"{self.family} after a norm" if self.norm_pass else self.family

    def behaviour(self, problem: Problem) -> Hashable:
        widths = tuple(tile.width_bytes for tile in self._tiles(problem))
        return self.family, *(vars(self) | {"swizzle": widths, "norm_pass": not self._norm_turns(problem)}).values()

    def summation(self, problem: Problem) -> Summation:
        whole = tensor_core_sum("wgmma", problem, self.bk)
        return replace(whole, k_split="shares", k_parts=self._shares, k_slice=self.bk) if self._shares > 1 else whole

    def order(self, problem: Problem) -> Order | None:
        """A norm inside the kernel rounds elsewhere, and adds its squares by the tile's shape."""
        return None if self._norm_turns(problem) else super().order(problem)

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        tiles = hopper.tile_constants(*self._tiles(problem), self.bk, 1, self._result[1])
        norm = {"normalises": 1, "norm_threads": 0} if self._norm_turns(problem) else {"normalises": 0}
        return {**tiles, **repack_for(problem).constants, **norm}

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        (a, b), repack, footprint = self._tiles(problem), repack_for(problem), self.footprint(problem)
        arguments: list[Scalar | TensorMap] = [
            *a.tensor_maps(repack, "a"),
            *b.tensor_maps(repack, "b"),
            *OUTPUT,
            *SIZES,
        ]
        rules = list(repack.preconditions)
        if self._norm_turns(problem):
            arguments += normalising.ARGUMENTS
            rules += normalising.RULES
            problem = replace(problem, prologue="none")  # so that no pass is added
        gemm = step(
            "gemm",
            problem,
            gpu,
            blocks=("mul", tile_count(*self._span), self._cluster),
            threads=footprint.threads,
            cluster=self._cluster,
            shared_bytes=footprint.shared_bytes,
            arguments=arguments,
        )
        return make_plan(problem, [*repack.steps(gpu), gemm], rules, repack.workspace_bytes)
