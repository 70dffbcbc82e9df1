"""Launches the kernels of harness.cu."""

import struct
from collections.abc import Iterable
from ctypes import c_float, c_int, c_uint64
from pathlib import Path
from typing import Any, NamedTuple

from tuner._compiler.cache import compile_cached
from tuner._compiler.nvrtc import options_for
from tuner._gpu import context
from tuner._gpu.executor import Launch, Module
from tuner._hardware import Gpu, ceil_div
from tuner._measure.tolerance import input_deviation, tolerance
from tuner._problem import Problem

# A NaN in bf16 and fp16, and, doubled, in fp32; no arithmetic produces this one.
POISON = 0xFFA5
_THREADS = 256
_TALLY = struct.Struct("QQQdd")


class Tally(NamedTuple):
    wrong: int
    unwritten: int
    last_wrong: int
    error_squares: float
    reference_squares: float

    @property
    def error(self) -> float:
        return float((self.error_squares / self.reference_squares) ** 0.5) if self.reference_squares else 0.0


def compile_harness(gpu: Gpu) -> bytes:
    return compile_cached(Path(__file__).with_suffix(".cu").read_text(), options_for(gpu.arch)).cubin


class Harness:
    def __init__(self, cubin: bytes, gpu: Gpu, stream: context.Stream) -> None:
        module = Module(cubin)
        self._functions = {name: module.function(name) for name in ("fill_normal", "checksum", "reference", "compare")}
        self._stream = stream
        self._max_blocks = 8 * gpu.sm_count
        self._totals = context.allocate(_TALLY.size)

    def fill_normal(self, problem: Problem, address: int, size_bytes: int, seed: int) -> None:
        count = size_bytes // 2
        style = c_float(input_deviation(problem)), c_int(problem.dtype == "fp16")
        self._sweep("fill_normal", count, *map(c_uint64, (address, count, seed)), *style)

    def reference(self, problem: Problem, a: int, b: int, expected: int) -> None:
        a_strides = (1, problem.lda) if problem.a_mn_major else (problem.lda, 1)
        b_strides = (1, problem.ldb) if problem.b_mn_major else (problem.ldb, 1)
        numbers = map(c_uint64, (a, b, expected, problem.m, problem.n, problem.k, *a_strides, *b_strides))
        blocks = ceil_div(problem.m, 64) * ceil_div(problem.n, 64)
        self._launch("reference", blocks, *numbers, c_int(problem.dtype == "fp16"))

    def checksum(self, regions: Iterable[tuple[int, int]]) -> bytes:
        """Of (address, size in bytes) pairs."""
        self._stream.fill(self._totals, 8, 0)
        for address, size_bytes in regions:
            self._sweep("checksum", size_bytes // 2, *map(c_uint64, (address, size_bytes // 2, self._totals)))
        return self._stream.read(self._totals, 8)

    def compare(self, problem: Problem, output: int, expected: int) -> Tally:
        count = problem.m * problem.n
        self._stream.fill(self._totals, _TALLY.size, 0)
        rule = *map(c_float, tolerance(problem)), c_int(POISON), c_int(problem.out_dtype == "fp16")
        self._sweep("compare", count, *map(c_uint64, (output, expected, count)), *rule, c_uint64(self._totals))
        return Tally(*_TALLY.unpack(self._stream.read(self._totals, _TALLY.size)))

    def _sweep(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(name, min(self._max_blocks, ceil_div(count, _THREADS)), *arguments)

    def _launch(self, name: str, blocks: int, *arguments: Any) -> None:
        Launch(self._functions[name], (blocks, 1, 1), (_THREADS, 1, 1), arguments).enqueue(self._stream.handle)
