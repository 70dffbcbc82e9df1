"""The `simt` family: true fp32 on the CUDA cores. It also takes 16-bit operands where `mma` cannot run."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from tuner._core.hardware import MAX_REGISTERS, TENSOR_CORE_CAPABILITY, Gpu, ceil_div, register_allowance
from tuner._core.kernel import Knob
from tuner._core.plan import Plan, Scalar
from tuner._core.problem import Problem
from tuner._core.summation import Summation, instruction_name
from tuner._kernels.families.config import Config, Domains, Footprint, Reason, fills
from tuner._kernels.families.cost import Work
from tuner._kernels.families.launch import SIZES, make_plan, step, tile_count, whole_vectors

_LANES_M, _LANES_N = 8, 4
_RUN = 4  # elements that a thread moves, or reads from shared memory, at once
_PRODUCTS_PER_CYCLE = 128
_ARGUMENTS = (*(Scalar("pointer", x) for x in "abc"), *SIZES, *(Scalar("i64", f"ld{x}") for x in "abc"))


@dataclass(frozen=True)
class Simt(Config):
    bm: int
    bn: int
    bk: int = 8
    thread_m: int = 8
    thread_n: int = 8
    raster: int = 8
    max_registers: int = MAX_REGISTERS

    family = "simt"
    tiling = frozenset({"bm", "bn", "thread_m", "thread_n"})
    domains: ClassVar[Domains] = {
        **dict.fromkeys(("bm", "bn"), range(1, 513)),
        "bk": range(1, 129),
        **dict.fromkeys(("thread_m", "thread_n"), range(1, 17)),
        "raster": range(1, 257),
        "max_registers": range(24, MAX_REGISTERS + 1),
    }

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        nothing_better = problem.element_bytes == 2 and gpu.capability < TENSOR_CORE_CAPABILITY
        return None if problem.dtype == "fp32" or nothing_better else Reason.DTYPE

    @property
    def _threads(self) -> int:
        return self.bm * self.bn // (self.thread_m * self.thread_n)

    def _tiles(self, problem: Problem) -> list[tuple[int, bool]]:
        return [(self.bm, problem.a_mn_major), (self.bn, problem.b_mn_major)]

    def _vectors(self, problem: Problem) -> tuple[int, int]:
        return math.gcd(problem.lda, _RUN), math.gcd(problem.ldb, _RUN)

    @property
    def _registers(self) -> int:
        """Accumulators, two sets of values, the slice on its way, and addresses."""
        held = ceil_div((self.bm + self.bn) * self.bk, self._threads)
        return self.thread_m * self.thread_n + 2 * (self.thread_m + self.thread_n) + held * 3 // 2 + 12

    @property
    def _register_cap(self) -> int:
        """With more than its share, a block could not launch."""
        return min(self.max_registers, register_allowance(self._threads))

    def reject_tiling(self) -> Reason | None:
        ragged_warps = self.bm % (_LANES_M * self.thread_m) or self.bn % (_LANES_N * self.thread_n)
        return Reason.DIVISIBILITY if ragged_warps or self.thread_m % _RUN or self.thread_n % _RUN else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        if self.bk % _RUN or (problem.is_gated and self.thread_n % (2 * _RUN)):
            return Reason.DIVISIBILITY
        if any(self._threads % ((side if mn_major else self.bk) // _RUN) for side, mn_major in self._tiles(problem)):
            return Reason.DIVISIBILITY
        return Reason.ESTIMATED_REGISTERS if self._registers > self.max_registers else None

    def footprint(self, problem: Problem) -> Footprint:
        pitches = sum(side + (0 if mn_major else _RUN) for side, mn_major in self._tiles(problem))
        return Footprint(self._threads, 2 * 4 * self.bk * pitches, self._registers)

    def is_cramped(self, problem: Problem, gpu: Gpu) -> bool:
        """Narrow loads need an address for each element that a thread holds."""
        footprint, held = self.footprint(problem), ceil_div((self.bm + self.bn) * self.bk, self._threads)
        addresses = 7 * held if min(self._vectors(problem)) < _RUN else held // 2
        return fills(footprint._replace(registers=footprint.registers + addresses), 0.9, self.max_registers)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        """A step here is one of K. Loads and barriers take turns with the products, and small tiles have more."""
        products = self.thread_m * self.thread_n
        loads = (self.thread_m + self.thread_n) / _RUN + 1.5 * (self.bm + self.bn) / self._threads + 12 / self.bk
        idle_partitions = max(1, 128 / self._threads)
        width = problem.element_bytes
        return Work(
            blocks=problem.batch * ceil_div(problem.m, self.bm) * ceil_div(problem.n, self.bn),
            steps=ceil_div(problem.k, self.bk) * self.bk,
            step_cycles=self._threads * (products + loads) / _PRODUCTS_PER_CYCLE * idle_partitions**0.25,
            step_bytes=width * (self.bm + self.bn),
            step_l2_bytes=width * (min(self.bm, problem.m) + min(self.bn, problem.n)),
            steps_in_flight=self.bk,
            tile_cycles=500 + self.bm * self.bn / 8,
        )

    def behaviour(self, problem: Problem) -> Hashable:
        effective = {"raster": min(self.raster, ceil_div(problem.m, self.bm)), "max_registers": self._register_cap}
        return self.family, *(vars(self) | effective).values()

    def summation(self, problem: Problem) -> Summation:
        return Summation(instruction_name("fma", "fp32"), "chained")

    def derived_constants(self, problem: Problem) -> dict[str, Knob]:
        a_vector, b_vector = self._vectors(problem)
        return {"a_vector": a_vector, "b_vector": b_vector, "max_registers": self._register_cap}

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        threads, shared_bytes, _ = self.footprint(problem)
        blocks, (a_vector, b_vector) = tile_count(self.bm, self.bn), self._vectors(problem)
        gemm = step(
            "gemm", problem, gpu, blocks=blocks, threads=threads, shared_bytes=shared_bytes, arguments=_ARGUMENTS
        )
        rules = *whole_vectors(problem, "a", a_vector), *whole_vectors(problem, "b", b_vector)
        return make_plan(problem, [gemm], rules)
