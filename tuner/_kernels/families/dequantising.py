"""A weight that is dequantised into workspace for a dense kernel, by common/weights/dequantise_pass.cuh."""

from tuner._core.hardware import Gpu
from tuner._core.kernel import Knob
from tuner._core.plan import Expr, Scalar, Step
from tuner._core.problem import Problem
from tuner._kernels.families.launch import step
from tuner._kernels.families.repack import Repack

_THREADS = 256
_CHUNKS = 4  # for each thread


class Dequantising(Repack):
    """A copy of B, which is made by another kernel."""

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Under 8-bit activations the scales have no place in a dense weight. Most experts' would go unused."""
        return problem.is_quantised and problem.element_bytes == 2 and not problem.experts

    @property
    def seen(self) -> Problem:
        return self.problem.stand_in

    @property
    def constants(self) -> dict[str, Knob]:
        sizes = {"widen_threads": _THREADS, "widen_chunks": _CHUNKS}
        return super().constants | {"repacks": 0, "packed": 0, "widens": 1, **sizes}

    def steps(self, gpu: Gpu) -> list[Step]:
        arguments = Scalar("pointer", "b"), Scalar("i32", "n"), Scalar("i32", "k")
        copy = Scalar("pointer", self.source("b").address), Scalar("i32", self._pitch("b"))
        blocks: Expr = "ceil_div", self._chunks("b"), _THREADS * _CHUNKS
        return [step("widen_weight", self.problem, gpu, blocks=blocks, threads=_THREADS, arguments=(*arguments, *copy))]
