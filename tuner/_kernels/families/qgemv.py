"""The `qgemv` family: `gemv` for a quantised weight, which it dequantises in registers. It runs on sm_80 and later."""

from dataclasses import dataclass
from typing import ClassVar

from tuner._core.hardware import HOPPER, Gpu
from tuner._core.plan import Plan, Scalar
from tuner._core.problem import Problem
from tuner._kernels.families.config import Domains, Footprint, Reason, without_tensor_cores
from tuner._kernels.families.cost import Work
from tuner._kernels.families.gemv import MAX_M, Gemv
from tuner._kernels.families.launch import SIZES, make_plan, step, tile_count
from tuner._kernels.families.repack import Repack

_RUN_BITS = 512  # of codes in a row, for the four lanes of a quad
_ARGUMENTS = (*(Scalar("pointer", x) for x in "abc"), *SIZES, Scalar("i64", "lda"), Scalar("i64", "ldc"))


def _run_k(problem: Problem) -> int:
    return _RUN_BITS // problem.packing.code_bits


@dataclass(frozen=True)
class Qgemv(Gemv):
    bk: int = 256
    parts: int = 1

    family = "qgemv"
    tiling = Gemv.tiling | {"parts"}
    domains: ClassVar[Domains] = {**Gemv.domains, "parts": (1, 2)}

    @staticmethod
    def reject_family(problem: Problem, gpu: Gpu) -> Reason | None:
        if reason := without_tensor_cores(problem, gpu):
            return reason
        if not problem.is_quantised or (problem.promotes and problem.group_size != _run_k(problem)):
            return Reason.DTYPE
        nothing_else = problem.promotes and gpu.arch != HOPPER
        return Reason.PROBLEM_SHAPE if problem.experts or (problem.m > MAX_M and not nothing_else) else None

    def reject_tiling(self) -> Reason | None:
        return Reason.DIVISIBILITY if self.bm % 8 or self.bn % 16 else None

    def reject_tiling_for(self, problem: Problem) -> Reason | None:
        """A code less its zero point does not fit in four bits."""
        return Reason.DTYPE if self.parts == 2 and (problem.dtype != "int8" or problem.zero_points) else None

    def reject_knobs_for(self, problem: Problem, gpu: Gpu) -> Reason | None:
        return self.reject_tiling_for(problem) or (Reason.DIVISIBILITY if self.bk % _run_k(problem) else None)

    def footprint(self, problem: Problem) -> Footprint:
        codes = self.bn // 8 * (4 + problem.packing.lines_per_span) * (self.bk // _run_k(problem))
        in_flight = codes + self.bm * self.bk * problem.element_bytes // 128
        return super().footprint(problem)._replace(registers=in_flight + 4 * self._patches + self.bn // 4 + 24)

    def work(self, problem: Problem, gpu: Gpu) -> Work:
        dense, rows = super().work(problem, gpu), min(self.bm, problem.m)
        code_bytes = self.bn * problem.packing.code_bits * 4 // problem.element_bytes
        return dense._replace(
            step_cycles=(0.5 * self.bn + 0.7 * rows) * self.parts**2,
            step_bytes=code_bytes + 32 * rows,
            step_l2_bytes=code_bytes + 60 * rows,  # lanes read A in pieces far apart
            steps_in_flight=dense.steps_in_flight * 1.36,
        )

    def mapping(self, problem: Problem) -> str:
        return f"{self.family} in parts" if self.parts > 1 else self.family

    def bare_plan(self, problem: Problem, gpu: Gpu) -> Plan:
        threads, shared_bytes, _ = self.footprint(problem)
        blocks = tile_count(self.bm, self.bn)
        gemm = step(
            "gemm", problem, gpu, blocks=blocks, threads=threads, shared_bytes=shared_bytes, arguments=_ARGUMENTS
        )
        return make_plan(problem, [gemm], Repack(problem, "").preconditions)
