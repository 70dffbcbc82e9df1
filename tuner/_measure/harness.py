"""Launches the kernels of harness.cu."""

import ctypes
import struct
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_float, c_int, c_uint64
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tuner._core.formats import ACTIVATIONS, ELEMENT_BYTES, SCALINGS, SPARSE, WEIGHTS
from tuner._core.hardware import Gpu, ceil_div
from tuner._core.packing import HEADER_BYTES
from tuner._core.plan import bits_float
from tuner._core.problem import MAX_EXPERTS, Problem
from tuner._gpu import context
from tuner._gpu.executor import Launch, Module
from tuner._kernels.compiler.cache import compile_cached
from tuner._kernels.compiler.nvrtc import options_for
from tuner._measure.tolerance import CODE_DEVIATIONS, LARGEST, make_data, tolerance, weight_scale

# What one call brings, by its names in a plan.
Operands: TypeAlias = Mapping[str, int]

# In every byte, a NaN of each floating type that no arithmetic produces.
POISON = 0xFF
_THREADS = 256
_TALLY = struct.Struct("QQQddff")
_TYPES = ("bf16", "fp16", "e4m3", "e5m2", "int8", "tf32", "fp32", "int32")
_ADDRESSES = ("a", "b", "c", "bias", "addend", "a_scale", "b_scale", "out_scale")


class _Case(ctypes.Structure):
    _fields_ = (("addresses", c_uint64 * 9), ("sizes", c_uint64 * 8), ("kinds", c_int * 9), ("numbers", c_float * 6))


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
        names = "fill_normal", "fill_scales", "fill_bytes", "fill_side", "checksum", "reference", "compare"
        self._functions = {name: module.function(name) for name in names}
        self._stream = stream
        self._max_blocks = 8 * gpu.sm_count
        self._totals = context.allocate(_TALLY.size)
        self._ends = context.allocate(4 * MAX_EXPERTS)

    def fill(self, problem: Problem, name: str, address: int, size_bytes: int, seed: int) -> None:
        """Gives the input of this name random values."""
        data = make_data(problem)
        if name.endswith("_scale"):
            largest = c_float(data.out_scale if name == "out_scale" else data.scale)
            self._fill("fill_scales", address, size_bytes // 4, seed, largest)
        elif name == "expert_rows":
            self._stream.write(address, _int32s(problem.expert_rows))
        elif name == "b" and problem.is_packed:
            self._fill_packed(problem, address, seed)
        else:
            dtype, deviation = (problem.dtype, data.deviation) if name in ("a", "b") else (problem.side_dtype, 1)
            self._fill_normal(address, size_bytes, seed, dtype, deviation)

    def reference(self, problem: Problem, operands: Operands, product: int) -> None:
        case = _case(problem, operands, self._ends)
        for expert, (first, end) in enumerate(pairwise([0, *_ends(problem)])):
            if first < end:
                grid = ceil_div(end - first, 64) * ceil_div(problem.n, 64), problem.batch
                self._launch("reference", grid, case, *map(c_uint64, (product, expert, first, end)))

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
        if problem.experts:
            self._stream.write(self._ends, _int32s(_ends(problem)))
        self._sweep("compare", count, _case(problem, operands, self._ends), c_uint64(product), c_uint64(self._totals))
        return Tally(*_TALLY.unpack(self._stream.read(self._totals, _TALLY.size)))

    def _fill_packed(self, problem: Problem, address: int, seed: int) -> None:
        """Kernels do not read the header, so it is left as it is."""
        packing, codes = problem.packing, (address + HEADER_BYTES, problem.n * problem.packing.row_bytes, seed)
        if problem.weights == SPARSE:
            self._fill_normal(*codes, problem.dtype, make_data(problem).deviation)
        elif problem.weights == "e4m3":
            self._fill_normal(*codes, "e4m3", CODE_DEVIATIONS["e4m3"])
        else:
            self._fill("fill_bytes", *codes)
        lines, pitch = packing.side_shape
        largest = c_float(weight_scale(problem) if problem.is_quantised else 0)
        style = c_int(_TYPES.index(packing.scale_dtype)), c_int(problem.zero_points << packing.code_bits)
        self._fill(
            "fill_side", address + packing.side_at, lines * pitch, seed + 2**32, c_uint64(pitch), largest, *style
        )

    def _fill_normal(self, address: int, size_bytes: int, seed: int, dtype: str, deviation: float) -> None:
        style = c_float(deviation), c_int(_TYPES.index(dtype))
        self._fill("fill_normal", address, size_bytes // ELEMENT_BYTES[dtype], seed, *style)

    def _fill(self, name: str, address: int, count: int, seed: int, *style: Any) -> None:
        self._sweep(name, count, *map(c_uint64, (address, count, seed)), *style)

    def _sweep(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(name, (min(self._max_blocks, ceil_div(count, _THREADS)), 1), *arguments)

    def _launch(self, name: str, grid: tuple[int, int], *arguments: Any) -> None:
        Launch(self._functions[name], (*grid, 1), (_THREADS, 1, 1), arguments).enqueue(self._stream.handle)


def _ends(problem: Problem) -> list[int]:
    return list(accumulate(problem.expert_rows)) if problem.experts else [problem.m]


def _int32s(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}i", *numbers)


def _case(problem: Problem, operands: Operands, ends: int) -> _Case:
    a_strides = (1, problem.lda) if problem.a_mn_major else (problem.lda, 1)
    b_strides = (1, problem.ldb) if problem.b_mn_major else (problem.ldb, 1)
    types = map(_TYPES.index, (problem.dtype, problem.out_dtype, problem.side_dtype))
    activation = (None, *ACTIVATIONS).index(problem.activation)
    alpha, beta = (bits_float(operands[name]) if name in problem.terms else 1 for name in ("alpha", "beta"))
    weights = WEIGHTS.index(problem.weights), problem.group_size, problem.zero_points
    return _Case(
        (*(operands.get(name, 0) for name in _ADDRESSES), ends),
        (problem.m, problem.n, problem.k, problem.batch, *a_strides, *b_strides),
        (*types, SCALINGS.index(problem.scaling), activation, *weights, problem.experts),
        (alpha, beta, *tolerance(problem), LARGEST.get(problem.out_dtype, 0)),
    )
