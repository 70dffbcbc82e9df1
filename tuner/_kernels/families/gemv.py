"""The `gemv` family: a few rows of A against a B stored [N,K], with no staging. It runs on sm_80 and later."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Knob
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._core.summation import Summation
from tuner._kernels.families.config import (
    Config,
    Domains,
    Footprint,
    Reason,
    fills,
    tensor_core_sum,
    without_tensor_cores,
)
from tuner._kernels.families.cost import Work
from tuner._kernels.families.launch import CHUNK_BYTES, STEP_BYTES, tile_count, whole_vectors
from tuner._kernels.families.repack import Repack
from tuner._kernels.families.words import words_plan

# Every block reads all of A for a few rows of B, so a taller A would be most of the traffic.
MAX_M = 32


@dataclass(frozen=True)
class Gemv(Config):
    bm: int
    bn: int
    bk: int = 128
    warps: int = 8
    evict_first: int = 1

    family = "gemv"
    tiling = frozenset({"bm", "bn", "warps"})
    domains: ClassVar[Domains] = {
        "bm": range(1, MAX_M + 1),
        "bn": range(1, 129),
        "bk": range(1, 1025),
        "warps": range(1, 33),
        "evict_first": (0, 1),
    }

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        if reason := without_tensor_cores(problem, gpu):
            return reason
        if problem.scaling == "block" or problem.is_packed:
            return Reason.DTYPE
        if problem.m > MAX_M or problem.experts or problem.a_mn_major or problem.b_mn_major:
            return Reason.PROBLEM_SHAPE
        return Reason.ALIGNMENT if problem.k * problem.element_bytes % CHUNK_BYTES else None

    @property
    def _patches(self) -> int:
        return ceil_div(self.bn, 16) * self.bm // 8

    def reject_tiling(self) -> Reason | None:
        return Reason.DIVISIBILITY if self.bm % 8 or self.bn % 8 else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        uneven = self.bk * problem.element_bytes % (2 * STEP_BYTES) or (problem.is_gated and self.bn % 16)
        return Reason.DIVISIBILITY if uneven else None

    def footprint(self, problem: Problem) -> Footprint:
        in_flight = (self.bm + self.bn) * self.bk * problem.element_bytes // 128
        registers = in_flight * 5 // 4 + 4 * self._patches + 16
        return Footprint(32 * self.warps, self.warps * self._patches * 512, registers)

    def is_cramped(self, problem: Problem, gpu: Gpu) -> bool:
        return fills(self.footprint(problem), 0.78)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        rows = min(self.bm, problem.m) + self.bn
        turn_steps = self.bk * self.warps * problem.element_bytes // STEP_BYTES
        return Work(
            blocks=problem.batch * ceil_div(problem.m, self.bm) * ceil_div(problem.n, self.bn),
            steps=ceil_div(problem.k, self.bk * self.warps) * turn_steps,
            step_cycles=rows / 2,
            step_bytes=32 * rows,
            step_l2_bytes=32 * (self.bn + min(self.bm, problem.m) / 2),  # L1 catches some of A
            steps_in_flight=turn_steps * 0.7,
            tile_cycles=200,
            handicap=1.08 if self.evict_first else 1.12,
        )

    def summation(self, problem: Problem) -> Summation:
        whole = tensor_core_sum("mma.sync", problem, STEP_BYTES)
        return replace(whole, k_split="turns", k_parts=self.warps, k_slice=self.bk)

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        return {}

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        threads, shared_bytes, _ = self.footprint(problem)
        blocks, chunk = tile_count(self.bm, self.bn), CHUNK_BYTES // problem.element_bytes
        rules = *whole_vectors(problem, "a", chunk), *whole_vectors(problem, "b", chunk)
        return words_plan(
            Repack(problem, ""), gpu, blocks=blocks, threads=threads, shared_bytes=shared_bytes, rules=rules
        )
