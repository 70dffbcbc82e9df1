"""The `skinny` family: Hopper kernels for small M, with swapped operands and K split over a cluster."""

from dataclasses import dataclass
from typing import ClassVar

from tuner._families import hopper
from tuner._families.config import Config, Domains, Footprint, Reason
from tuner._families.cost import Work
from tuner._families.launch import SIZES, aligned, single_launch, tile_count
from tuner._hardware import Gpu, ceil_div
from tuner._kernel import Knob
from tuner._plan import Plan, Scalar
from tuner._problem import Problem

# B is read once for every `bm` rows of A, and `bm` is at most 256.
_MAX_M = 1024


@dataclass(frozen=True)
class Skinny(Config):
    bm: int
    bn: int
    bk: int
    stages: int
    swizzle: str
    split: int
    evict_first: int

    family = "skinny"
    tiling = frozenset({"bm", "bn", "split"})
    domains: ClassVar[Domains] = {
        "bm": range(1, 257),
        "bn": range(1, 257),
        "bk": range(1, 513),
        "stages": range(1, 33),
        "swizzle": tuple(hopper.SWIZZLE_BYTES),
        "split": range(1, hopper.MAX_CLUSTER + 1),
        "evict_first": (0, 1),
    }

    @staticmethod
    def unsuited(problem: Problem, gpu: Gpu) -> Reason | None:
        return hopper.unsuited(problem, gpu) or (Reason.PROBLEM_SHAPE if problem.m > _MAX_M else None)

    @property
    def _consumers(self) -> int:
        return ceil_div(self.bn, 64)

    def _tiles(self, problem: Problem) -> tuple[hopper.PanelTile, hopper.PanelTile]:
        width = hopper.SWIZZLE_BYTES[self.swizzle]
        return (
            hopper.PanelTile(self.bm, self.bk, problem.a_mn_major, width),
            hopper.PanelTile(self.bn, self.bk, problem.b_mn_major, width),
        )

    def reject(self, problem: Problem) -> Reason | None:
        whole_slabs = self.bn % 64 == 0 or not problem.b_mn_major
        return None if whole_slabs and all(tile.divides for tile in self._tiles(problem)) else Reason.DIVISIBILITY

    def footprint(self, problem: Problem) -> Footprint:
        stage_bytes = 2 * (self.bm + self.bn) * self.bk + hopper.BARRIER_BYTES
        slack_bytes = (64 * self._consumers - self.bn) * hopper.SWIZZLE_BYTES[self.swizzle]
        quads = ceil_div(self.bm // 8, self.split) * self.split if self.split > 1 else 0
        shared_bytes = self.stages * stage_bytes + slack_bytes + quads * 128 * self._consumers * 16
        return Footprint(128 * self._consumers + 32, shared_bytes, self.bm // 2 + 20)

    def work(self, problem: Problem) -> Work:
        slices = ceil_div(ceil_div(problem.k, self.bk), self.split)
        adding_cycles = 700 + 60 * self.split + self.bm * self.bn / 16 if self.split > 1 else 0
        rereads_b = problem.m > self.bm
        return Work(
            tiles=ceil_div(problem.m, self.bm) * ceil_div(problem.n, self.bn) * self.split,
            steps=slices * self.bk // 16,
            step_cycles=hopper.step_cycles(self._consumers, self.bm, self.bm + self.bn) + 1200 / self.bk,
            step_bytes=32 * (self.bm + self.bn),
            steps_in_flight=(self.stages - 0.7) * self.bk / 16,
            tile_cycles=200 + self.bm * self.bn / 10 / self.split + adding_cycles,
            cluster=self.split,
            handicap=(1.0 if self.swizzle == "128B" else 1.04) * (1.04 if rereads_b and self.evict_first else 1.0),
        )

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        return {"wgmma_n": self.bm, "swizzle_bytes": hopper.SWIZZLE_BYTES[self.swizzle]}

    def plan(self, problem: Problem, gpu: Gpu) -> Plan:
        footprint = self.footprint(problem)
        a, b = self._tiles(problem)
        output = Scalar("pointer", "c"), Scalar("i64", "ldc")
        return single_launch(
            gpu,
            blocks=("mul", tile_count(self.bm, self.bn), self.split),
            threads=footprint.threads,
            cluster=self.split,
            shared_bytes=footprint.shared_bytes,
            arguments=(a.tensor_map(problem, "a"), b.tensor_map(problem, "b"), *output, *SIZES),
            preconditions=(*hopper.operands_aligned(problem), *aligned(problem, "c", 1)),
        )
