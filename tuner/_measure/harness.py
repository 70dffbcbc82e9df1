"""Launches the kernels of harness.cu."""

import ctypes
import struct
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_float, c_int, c_uint64
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tuner._core.activations import ACTIVATIONS
from tuner._core.formats import DTYPES, ELEMENT_BYTES, PROLOGUES, SCALINGS, SPARSE, WEIGHTS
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
_SPACER_BYTES = 4096
_TALLY = struct.Struct("QQQddff")
_ADDRESSES = ("a", "b", "c", "bias", "addend", "norm_weight", "a_scale", "b_scale", "out_scale")
_FUNCTIONS = ("identity", *dict.fromkeys(row.function for row in ACTIVATIONS.values()))


class _Case(ctypes.Structure):
    """Mirrors `Case` in harness.cu."""

    _fields_ = (
        *((name, c_uint64) for name in (*_ADDRESSES, "ends", "M", "N", "K", "batch", "a_m", "a_k", "b_n", "b_k")),
        *((name, c_int) for name in ("type", "out_type", "side_type", "scaling", "function", "is_gated")),
        *((name, c_int) for name in ("weights", "group_size", "zero_points", "experts")),
        *((name, c_float) for name in ("alpha", "beta", "norm_epsilon", "relative", "absolute", "floor", "largest")),
    )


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
    source = _declarations() + Path(__file__).with_suffix(".cu").read_text()
    return compile_cached(source, options_for(gpu.arch)).cubin


def _declarations() -> str:
    enums = {
        "Type": {name: row.number for name, row in DTYPES.items()},
        "Scaling": {f"scaling_{name}": number for name, number in SCALINGS.items()},
        "Weights": {f"weights_{row.c_name}": row.number for row in WEIGHTS.values()},
        "Prologue": {f"prologue_{name}": number for name, number in PROLOGUES.items()},
        "Function": {f"function_{name}": number for number, name in enumerate(_FUNCTIONS)},
    }
    lines = [
        f"enum {enum} {{ {''.join(f'{name.upper()} = {x}, ' for name, x in numbers.items())}{enum.upper()}_COUNT }};"
        for enum, numbers in enums.items()
    ]
    cases = " ".join(f"X({number}, {name})" for number, name in enumerate(_FUNCTIONS))
    return "\n".join([*lines, f"#define FOR_EACH_FUNCTION(X) {cases}", "#line 1", ""])


class Harness:
    def __init__(self, cubin: bytes, gpu: Gpu, stream: context.Stream) -> None:
        module = Module(cubin)
        fills = "fill_normal", "fill_scales", "fill_bytes", "fill_side", "fill_fp4_scales"
        names = *fills, "fill_uneven_rows", "fill_bf12_codes", "fill_bf12_table", "checksum", "reference", "compare"
        self._functions = {name: module.function(name) for name in names}
        self._stream = stream
        self._max_blocks = 8 * gpu.sm_count
        self._totals = context.allocate(_TALLY.size)
        self._ends = context.allocate(4 * MAX_EXPERTS)
        self._scratch = context.allocate(_SPACER_BYTES)

    def spacer(self) -> None:
        """Launches a small, ordinary kernel, like the norm or activation that a model runs between two products."""
        self._fill("fill_bytes", self._scratch, _SPACER_BYTES, 0)

    def fill(self, problem: Problem, name: str, address: int, size_bytes: int, seed: int) -> None:
        """Gives the input of this name random values."""
        data = make_data(problem)
        if name.endswith("_scale"):
            largest = c_float(data.out_scale if name == "out_scale" else data.scale)
            self._fill("fill_scales", address, size_bytes // 4, seed, largest)
        elif name == "expert_rows":
            self._stream.write(address, _int32s(problem.expert_rows))
        elif name == "a" and problem.has_prologue:
            style = c_float(data.deviation), c_int(DTYPES[problem.dtype].number), c_uint64(problem.k)
            self._fill("fill_uneven_rows", address, problem.m * problem.k, seed, *style)
        elif name == "b" and problem.is_bf12:
            self._fill_bf12(problem, address, seed)
        elif name == "b" and problem.is_packed:
            self._fill_packed(problem, address, seed)
        else:
            is_operand = name in ("a", "b", "norm_weight")
            dtype, deviation = (problem.dtype, data.deviation) if is_operand else (problem.side_dtype, 1)
            self._fill_normal(address, size_bytes, seed, dtype, deviation)

    def reference(self, problem: Problem, operands: Operands, product: int) -> None:
        case = _case(problem, operands, self._ends)
        for expert, (first, end) in enumerate(pairwise([0, *_ends(problem)])):
            if first < end:
                grid = ceil_div(end - first, 64) * ceil_div(problem.n, 64), problem.batch
                self._launch("reference", grid, case, *map(c_uint64, (product, expert, first, end)))

    def checksum(self, regions: Iterable[tuple[int, int]]) -> bytes:
        """Sums the device memory in `regions`, which are pairs of an address and a size in bytes."""
        self._stream.fill(self._totals, 8, 0)
        for address, size_bytes in regions:
            self._sweep("checksum", size_bytes, *map(c_uint64, (address, size_bytes, self._totals)))
        return self._stream.read(self._totals, 8)

    def compare(self, problem: Problem, operands: Operands, product: int, marks: int = 0) -> Tally:
        """Applies the epilogue to the reference's `product`, and judges C by that. `marks` is as in harness.cu."""
        self._stream.fill(self._totals, _TALLY.size, 0)
        count = problem.batch * problem.m * problem.out_n
        if problem.experts:
            self._stream.write(self._ends, _int32s(_ends(problem)))
        addresses = map(c_uint64, (product, self._totals, marks))
        self._sweep("compare", count, _case(problem, operands, self._ends), *addresses)
        return Tally(*_TALLY.unpack(self._stream.read(self._totals, _TALLY.size)))

    def _fill_packed(self, problem: Problem, address: int, seed: int) -> None:
        """Kernels do not read the header, so it is left as it is."""
        packing, codes = problem.packing, (address + HEADER_BYTES, problem.packing.side_at - HEADER_BYTES, seed)
        if problem.weights == SPARSE:
            self._fill_normal(*codes, problem.dtype, make_data(problem).deviation)
        elif problem.weights == "e4m3":
            self._fill_normal(*codes, "e4m3", CODE_DEVIATIONS["e4m3"])
        else:
            self._fill("fill_bytes", *codes)
        if problem.is_fp4:
            self._fill_fp4_scales(problem, address, seed + 2**32)
            return
        lines, pitch = packing.side_shape
        largest = c_float(weight_scale(problem) if problem.is_quantised else 0)
        style = c_int(DTYPES[packing.scale_dtype].number), c_int(problem.zero_points << packing.code_bits)
        self._fill(
            "fill_side", address + packing.side_at, lines * pitch, seed + 2**32, c_uint64(pitch), largest, *style
        )

    def _fill_bf12(self, problem: Problem, address: int, seed: int) -> None:
        packing = problem.packing
        self._fill("fill_bf12_codes", address + HEADER_BYTES, packing.n * packing.k // packing.span, seed)
        style = c_uint64(packing.k), c_uint64(packing.corrections), c_float(make_data(problem).deviation)
        self._fill("fill_bf12_table", address + packing.side_at, packing.n, seed + 2**32, *style)

    def _fill_fp4_scales(self, problem: Problem, address: int, seed: int) -> None:
        packing, largest = problem.packing, weight_scale(problem)
        if problem.has_row_factors:
            factor, largest = c_float(largest / LARGEST["e4m3"]), LARGEST["e4m3"]
            self._fill("fill_scales", address + packing.factors_at, packing.n, seed + 2**32, factor)
        style = c_float(largest), c_int(WEIGHTS[problem.weights].scale_fraction_bits)
        self._fill("fill_fp4_scales", address + packing.side_at, packing.factors_at - packing.side_at, seed, *style)

    def _fill_normal(self, address: int, size_bytes: int, seed: int, dtype: str, deviation: float) -> None:
        style = c_float(deviation), c_int(DTYPES[dtype].number)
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
    a_m, a_k = (1, problem.lda) if problem.a_mn_major else (problem.lda, 1)
    b_n, b_k = (1, problem.ldb) if problem.b_mn_major else (problem.ldb, 1)
    return _Case(
        **{name: operands.get(name, 0) for name in _ADDRESSES},
        **{"M": problem.m, "N": problem.n, "K": problem.k, "a_m": a_m, "a_k": a_k, "b_n": b_n, "b_k": b_k},
        **{name: getattr(problem, name) for name in ("batch", "is_gated", "group_size", "zero_points", "experts")},
        **{name: bits_float(operands[name]) if name in problem.terms else 1 for name in ("alpha", "beta")},
        **tolerance(problem)._asdict(),
        norm_epsilon=bits_float(operands.get("norm_epsilon", 0)),
        ends=ends,
        type=DTYPES[problem.dtype].number,
        out_type=DTYPES[problem.out_dtype].number,
        side_type=DTYPES[problem.side_dtype].number,
        scaling=SCALINGS[problem.scaling],
        function=_FUNCTIONS.index(ACTIVATIONS[problem.activation].function if problem.activation else "identity"),
        weights=WEIGHTS[problem.weights].number,
        largest=LARGEST.get(problem.out_dtype, 0),
    )
