"""Launches the kernels of harness.cu."""

import ctypes
import struct
from collections.abc import Iterable, Mapping
from ctypes import c_float, c_int, c_uint64
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tuner._compiler.cache import compile_cached
from tuner._compiler.nvrtc import options_for
from tuner._formats import ACTIVATIONS, ELEMENT_BYTES, SCALINGS
from tuner._gpu import context
from tuner._gpu.executor import Launch, Module
from tuner._hardware import Gpu, ceil_div
from tuner._measure.tolerance import LARGEST, make_data, tolerance
from tuner._plan import bits_float
from tuner._problem import Problem

# What one call brings, by its names in a plan.
Operands: TypeAlias = Mapping[str, int]

# In every byte, a NaN of each floating type that no arithmetic produces.
POISON = 0xFF
_THREADS = 256
_TALLY = struct.Struct("QQQddff")
_TYPES = ("bf16", "fp16", "e4m3", "e5m2", "int8", "tf32", "fp32", "int32")
_ADDRESSES = ("a", "b", "c", "bias", "addend", "a_scale", "b_scale", "out_scale")


class _Case(ctypes.Structure):
    _fields_ = (("addresses", c_uint64 * 8), ("sizes", c_uint64 * 8), ("kinds", c_int * 5), ("numbers", c_float * 6))


class Tally(NamedTuple):
    """An fp8 output's absolute maximum must lie between the last two."""

    wrong: int
    unwritten: int
    last_wrong: int
    error_squares: float
    reference_squares: float
    least_amax: float
    most_amax: float

    @property
    def error(self) -> float:
        return float((self.error_squares / self.reference_squares) ** 0.5) if self.reference_squares else 0.0


def compile_harness(gpu: Gpu) -> bytes:
    return compile_cached(Path(__file__).with_suffix(".cu").read_text(), options_for(gpu.arch)).cubin


class Harness:
    def __init__(self, cubin: bytes, gpu: Gpu, stream: context.Stream) -> None:
        module = Module(cubin)
        names = "fill_normal", "fill_scales", "checksum", "reference", "compare"
        self._functions = {name: module.function(name) for name in names}
        self._stream = stream
        self._max_blocks = 8 * gpu.sm_count
        self._totals = context.allocate(_TALLY.size)

    def fill(self, problem: Problem, name: str, address: int, size_bytes: int, seed: int) -> None:
        """Gives the input of this name random values."""
        data = make_data(problem)
        if name.endswith("_scale"):
            largest = c_float(data.out_scale if name == "out_scale" else data.scale)
            self._sweep("fill_scales", size_bytes // 4, *map(c_uint64, (address, size_bytes // 4, seed)), largest)
            return
        dtype, deviation = (problem.dtype, data.deviation) if name in ("a", "b") else (problem.side_dtype, 1)
        count = size_bytes // ELEMENT_BYTES[dtype]
        style = c_float(deviation), c_int(_TYPES.index(dtype))
        self._sweep("fill_normal", count, *map(c_uint64, (address, count, seed)), *style)

    def reference(self, problem: Problem, operands: Operands, product: int) -> None:
        grid = ceil_div(problem.m, 64) * ceil_div(problem.n, 64), problem.batch
        self._launch("reference", grid, _case(problem, operands), c_uint64(product))

    def checksum(self, regions: Iterable[tuple[int, int]]) -> bytes:
        """Of (address, size in bytes) pairs."""
        self._stream.fill(self._totals, 8, 0)
        for address, size_bytes in regions:
            self._sweep("checksum", size_bytes, *map(c_uint64, (address, size_bytes, self._totals)))
        return self._stream.read(self._totals, 8)

    def compare(self, problem: Problem, operands: Operands, product: int) -> Tally:
        """Applies the epilogue to the reference's `product`, and judges C by that."""
        self._stream.fill(self._totals, _TALLY.size, 0)
        count = problem.batch * problem.m * problem.out_n
        self._sweep("compare", count, _case(problem, operands), c_uint64(product), c_uint64(self._totals))
        return Tally(*_TALLY.unpack(self._stream.read(self._totals, _TALLY.size)))

    def _sweep(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(name, (min(self._max_blocks, ceil_div(count, _THREADS)), 1), *arguments)

    def _launch(self, name: str, grid: tuple[int, int], *arguments: Any) -> None:
        Launch(self._functions[name], (*grid, 1), (_THREADS, 1, 1), arguments).enqueue(self._stream.handle)


def _case(problem: Problem, operands: Operands) -> _Case:
    a_strides = (1, problem.lda) if problem.a_mn_major else (problem.lda, 1)
    b_strides = (1, problem.ldb) if problem.b_mn_major else (problem.ldb, 1)
    types = map(_TYPES.index, (problem.dtype, problem.out_dtype, problem.side_dtype))
    activation = (None, *ACTIVATIONS).index(problem.activation)
    alpha, beta = (bits_float(operands[name]) if name in problem.terms else 1 for name in ("alpha", "beta"))
    return _Case(
        tuple(operands.get(name, 0) for name in _ADDRESSES),
        (problem.m, problem.n, problem.k, problem.batch, *a_strides, *b_strides),
        (*types, SCALINGS.index(problem.scaling), activation),
        (alpha, beta, *tolerance(problem), LARGEST.get(problem.out_dtype, 0)),
    )
