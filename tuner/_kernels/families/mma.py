"""The `mma` family: mma.sync fed by cp.async. It takes any dense product but fp32 on sm_80 and later."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

from tuner._core.formats import FAST
from tuner._core.hardware import MAX_REGISTERS, Gpu, ceil_div
from tuner._core.kernel import Knob
from tuner._core.plan import Plan, Precondition
from tuner._core.problem import Problem
from tuner._core.summation import Summation
from tuner._kernels.families.config import (
    Config,
    Domains,
    Footprint,
    Reason,
    fills,
    scales_fit,
    tensor_core_sum,
    without_tensor_cores,
)
from tuner._kernels.families.cost import Work
from tuner._kernels.families.dequantising import Dequantising
from tuner._kernels.families.launch import CHUNK_BYTES, STEP_BYTES, aligned, tile_count, vector
from tuner._kernels.families.repack import Repack, repack_for
from tuner._kernels.families.words import words_plan

_CHUNK = CHUNK_BYTES // 2  # in 16-bit words, which is how the kernel counts K
_LOAD_COST = {8: 1, 4: 2, 2: 3, 1: 6}  # by vector width
_BANK_CONFLICTS = {"none": 4.0, "pad": 1.02, "xor": 1.0}
# Here ptxas makes an fp8 mma.sync out of several instructions, and it needs the registers of a promoted one.
_WITHOUT_FP8_MMA = range(90, 120)


@dataclass(frozen=True)
class Mma(Config):
    bm: int
    bn: int
    bk: int = 64
    warp_m: int = 32
    warp_n: int = 32
    stages: int = 3
    unroll: int = 1
    swizzle: str = "xor"
    raster: int = 8
    max_registers: int = MAX_REGISTERS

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

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        if problem.is_packed and not Dequantising.suits(problem):
            return Reason.DTYPE
        return Reason.PROBLEM_SHAPE if problem.experts else without_tensor_cores(problem, gpu)

    @property
    def _warps(self) -> int:
        return (self.bm // self.warp_m) * (self.bn // self.warp_n)

    def _tiles(self, problem: Problem) -> list[tuple[int, int]]:
        """The rows and words of A and of B in a stage."""
        seen, depth = _repack(problem).seen, self._depth(problem)
        sides = (self.bm, seen.a_mn_major), (self.bn, seen.b_mn_major)
        return [(depth, side) if mn_major else (side, depth) for side, mn_major in sides]

    def _depth(self, problem: Problem) -> int:
        return self.bk * problem.element_bytes // 2

    def reject_tiling(self) -> Reason | None:
        uneven = self.bm % self.warp_m or self.bn % self.warp_n or self.warp_m % 16 or self.warp_n % 16
        return Reason.DIVISIBILITY if uneven else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        if self.bk * problem.element_bytes % 64 or any(
            columns.bit_count() != 1 or 32 * self._warps % (columns // _CHUNK) for _, columns in self._tiles(problem)
        ):
            return Reason.DIVISIBILITY
        if not scales_fit(problem, self.bk, self.warp_n):
            return Reason.DIVISIBILITY
        if _repack(problem).is_too_large(gpu):
            return Reason.WORKSPACE
        return Reason.ESTIMATED_REGISTERS if self._registers(problem) > self.max_registers else None

    def _registers(self, problem: Problem) -> int:
        """Accumulators, two sets of fragments, and addresses.

        Promoted products do not depend on each other, so ptxas starts most of a stage's at once and holds their sums.
        """
        accumulators = self.warp_m * self.warp_n // 32
        short_sums = accumulators * (self.bk // STEP_BYTES) * 3 // 4 if problem.promotes else 0
        scales = 24 * (problem.scaling == "block")
        return accumulators + short_sums + scales + (self.warp_m + self.warp_n) // 2 + 16

    def footprint(self, problem: Problem) -> Footprint:
        padding = 16 if self.swizzle == "pad" else 0
        stage_bytes = sum(rows * (2 * columns + padding) for rows, columns in self._tiles(problem))
        return Footprint(32 * self._warps, self.stages * stage_bytes, self._registers(problem))

    def is_cramped(self, problem: Problem, gpu: Gpu) -> bool:
        """A thread needs many more addresses if its loads are narrow, or if it copies many chunks of a stage."""
        if problem.acc_dtype == FAST and gpu.capability in _WITHOUT_FP8_MMA:
            problem = replace(problem, acc_dtype="fp32")
        footprint = self.footprint(problem)
        chunks = footprint.shared_bytes // (self.stages * footprint.threads * CHUNK_BYTES)
        footprint = footprint._replace(registers=footprint.registers + 3 * max(0, chunks - 16))
        return fills(footprint, 0.9 if min(_vectors(problem)) == _CHUNK else 0.55, self.max_registers)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        (a_vector, b_vector), depth, repack = _vectors(problem), self._depth(problem), _repack(problem)
        copying = (self.bm * _LOAD_COST[a_vector] + self.bn * _LOAD_COST[b_vector]) / 4
        reading = self._warps * (self.warp_m + self.warp_n) / 4 * _BANK_CONFLICTS[self.swizzle]
        multiplying = self.bm * self.bn / 80 * max(1, 4 / self._warps)
        # Loads that pass through registers block the warp, so extra stages hide nothing.
        slices_in_flight = self.stages - 1.5 if min(a_vector, b_vector) > 1 else 0.5
        return Work(
            blocks=problem.batch * ceil_div(problem.m, self.bm) * ceil_div(problem.n, self.bn),
            steps=ceil_div(problem.k, self.bk) * depth // 16,
            step_cycles=max(multiplying, reading + copying) + 0.3 * (reading + copying) + 1000 / depth,
            step_bytes=32 * (self.bm + self.bn),
            step_l2_bytes=32 * (min(self.bm, problem.m) + min(self.bn, problem.n)),
            steps_in_flight=slices_in_flight * depth / 16,
            tile_cycles=1000 + self.bm * self.bn / 8,
            other_launches=bool(repack.operands),
            other_bytes=2 * repack.copied_bytes,
        )

    def behaviour(self, problem: Problem) -> Hashable:
        return self.family, *(vars(self) | {"raster": min(self.raster, ceil_div(problem.m, self.bm))}).values()

    def summation(self, problem: Problem) -> Summation:
        return tensor_core_sum("mma.sync", problem, STEP_BYTES)

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        a_vector, b_vector = _vectors(problem)
        return _repack(problem).constants | {"a_vector": a_vector, "b_vector": b_vector}

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        threads, shared_bytes, _ = self.footprint(problem)
        blocks, repack = tile_count(self.bm, self.bn), _repack(problem)
        return words_plan(repack, gpu, blocks=blocks, threads=threads, shared_bytes=shared_bytes, rules=_rules(repack))


def _repack(problem: Problem) -> Repack:
    """16-bit operands are read in any layout and at any alignment."""
    if problem.is_packed:
        return Dequantising(problem, "b")
    return Repack(problem, "") if problem.element_bytes == 2 else repack_for(problem)


def _vectors(problem: Problem) -> tuple[int, int]:
    return (vector(problem.lda, 2), vector(problem.ldb, 2)) if problem.element_bytes == 2 else (_CHUNK, _CHUNK)


def _rules(repack: Repack) -> list[Precondition]:
    problem = repack.problem
    if problem.element_bytes == 2 and not problem.is_packed:
        return [rule for x, words in zip("ab", _vectors(problem), strict=True) for rule in aligned(problem, x, words)]
    in_place = repack.operands != "ab"
    return repack.preconditions + [Precondition("k", multiple_of=CHUNK_BYTES // problem.element_bytes)] * in_place
