"""cuBLASLt through ctypes. It is column-major, so it computes C transposed: our B is its A, and our A its B."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from cuda import pathfinder

from tuner._core.activations import ACTIVATIONS
from tuner._core.formats import FAST, FP8
from tuner._core.plan import Symbols, float_bits
from tuner._core.problem import Problem
from tuner._core.toolkit import prefer_matching_library
from tuner._gpu.driver import DriverError

# The numbers are those of cublasLt.h.
_TYPES = {"fp32": 0, "tf32": 0, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14, "e4m3": 28, "e5m2": 29}
_COMPUTE = {"fp32": 68, "int8": 72, "tf32": 77}
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _FAST_ACCUMULATION, _BIAS_TYPE = 3, 4, 7, 25, 26
_POINTERS = {"bias": 8, "b_scale": 17, "a_scale": 18, "out_scale": 20, "amax": 21}
_EPILOGUES = {"bias": 4} | {name: row.cublaslt_epilogue for name, row in ACTIVATIONS.items() if row.cublaslt_epilogue}
# Each pair is for our B, then our A.
_SCALE_MODE = 31, 32
_SCALE_MODES = {"row": (3, 3), "block": (5, 4)}
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_ANY_ADDRESS = 1 << 40
_MAX_WORKSPACE_BYTES = 1
_MAX_PICKS = 32


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    prefer_matching_library("cublas", "cublasLt")
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)


def version() -> str | None:
    """Returns the loaded library's version, or None if the library is not installed."""
    try:
        function = _library().cublasLtGetVersion
    except (OSError, RuntimeError):
        return None
    function.restype = c_size_t
    number = function()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DriverError(f"{name} returned status {status}")


def _create(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


def _set(name: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(name, handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _matrix(dtype: str, contiguous: int, other: int, batch: int) -> c_void_p:
    sizes = c_uint64(contiguous), c_uint64(other), c_int64(contiguous)
    matrix = _create("cublasLtMatrixLayoutCreate", _TYPES[dtype], *sizes)
    if batch > 1:
        _set("cublasLtMatrixLayoutSetAttribute", matrix, _BATCH_COUNT, c_int(batch))
        _set("cublasLtMatrixLayoutSetAttribute", matrix, _BATCH_STRIDE, c_int64(contiguous * other))
    return matrix


@functools.cache
def _handle(device_index: int) -> c_void_p:
    """It belongs to the device that is current when it is made."""
    return _create("cublasLtCreate")


def can_describe(problem: Problem) -> bool:
    """Whether the problem can be put to the library, which may still have no kernel for it."""
    if problem.dtype == "int8":
        return not problem.is_fused
    # It pads each row of B's block scales, and each column of A's, to four.
    padded = problem.scaling == "block" and (problem.m % 4 or problem.scale_shapes[0][1] % 4)
    converts = problem.out_dtype in FP8 and problem.dtype not in FP8
    return not (padded or converts or problem.has_prologue or problem.terms - {"alpha", "beta", *_EPILOGUES})


class _Operation:
    """A descriptor. It holds the addresses of the scales and the bias, so no two threads may share one."""

    def __init__(self, problem: Problem) -> None:
        scalars = _TYPES["int32" if problem.dtype == "int8" else "fp32"]
        self.handle = _create("cublasLtMatmulDescCreate", _COMPUTE.get(problem.dtype, _COMPUTE["fp32"]), scalars)
        weakref.finalize(self, _library().cublasLtMatmulDescDestroy, self.handle).atexit = False
        self.set(_TRANSPOSE_A, c_int(not problem.b_mn_major))
        self.set(_TRANSPOSE_B, c_int(problem.a_mn_major))
        if epilogue := sum(bit for term, bit in _EPILOGUES.items() if term in problem.terms):
            self.set(_EPILOGUE, c_int(epilogue))
        if "bias" in problem.terms:
            self.set(_BIAS_TYPE, c_int(_TYPES[problem.side_dtype]))
        if problem.acc_dtype == FAST:
            self.set(_FAST_ACCUMULATION, c_int8(1))
        for attribute, mode in zip(_SCALE_MODE, _SCALE_MODES.get(problem.scaling, ()), strict=False):
            self.set(attribute, c_int(mode))
        self.pointers = {name: at for name, at in _POINTERS.items() if name in problem.extra_bytes}

    def set(self, attribute: int, value: Any) -> None:
        _set("cublasLtMatmulDescSetAttribute", self.handle, attribute, value)


class Matmul:
    """One problem with dense operands, each aligned to 256 bytes."""

    def __init__(self, problem: Problem, device_index: int) -> None:
        self._problem, self._handle, batch = problem, _handle(device_index), problem.batch
        # In the library's order: its A, its B, the addend and the output.
        self._matrices = (
            _matrix(problem.dtype, problem.ldb, problem.k if problem.b_mn_major else problem.n, batch),
            _matrix(problem.dtype, problem.lda, problem.k if problem.a_mn_major else problem.m, batch),
            _matrix(problem.side_dtype, problem.n, problem.m, batch),
            _matrix(problem.out_dtype, problem.n, problem.m, batch),
        )

    def heuristic(self, max_workspace_bytes: int) -> list[tuple[bytes, int]]:
        """Returns each algorithm that the library offers, best guess first, with the workspace that it needs."""
        operation = _Operation(self._problem)
        for attribute in operation.pointers.values():  # it looks only at whether they are set, and how aligned
            operation.set(attribute, c_void_p(_ANY_ADDRESS))
        preference = _create("cublasLtMatmulPreferenceCreate")
        results, count = (_HeuristicResult * _MAX_PICKS)(), c_int()
        try:
            _set(
                "cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE_BYTES, c_uint64(max_workspace_bytes)
            )
            problem = operation.handle, *self._matrices
            _call(
                "cublasLtMatmulAlgoGetHeuristic", self._handle, *problem, preference, _MAX_PICKS, results, byref(count)
            )
        finally:
            _call("cublasLtMatmulPreferenceDestroy", preference)
        return [(bytes(pick.algorithm), pick.workspace_bytes) for pick in results[: count.value] if pick.state == 0]

    def bind(self, algorithm: bytes, workspace_bytes: int) -> "BoundMatmul":
        return BoundMatmul(self._problem, self._handle, self._matrices, algorithm, workspace_bytes)

    def close(self) -> None:
        for matrix in self._matrices:
            _call("cublasLtMatrixLayoutDestroy", matrix)


class BoundMatmul:
    """One algorithm's call, with cells in which one thread puts the addresses and the stream."""

    def __init__(
        self, problem: Problem, handle: c_void_p, matrices: Sequence[c_void_p], algorithm: bytes, workspace_bytes: int
    ) -> None:
        self._operation = _Operation(problem)
        a, b, c, workspace, addend, self._stream = (c_void_p() for _ in range(6))
        alpha, beta = c_int(1 if problem.dtype == "int8" else float_bits(1)), c_int(0)
        given = (("alpha", "alpha", alpha), ("beta", "beta", beta), ("beta", "addend", addend))
        self._cells: dict[str, Any] = {"a": a, "b": b, "c": c, "workspace": workspace}
        self._cells |= {name: cell for term, name, cell in given if term in problem.terms}
        inputs = byref(alpha), b, matrices[0], a, matrices[1]
        # With no addend the output stands in for one, if it has that type.
        apart = "beta" in problem.terms or problem.out_dtype in FP8
        output = byref(beta), addend if apart else c, matrices[2], c, matrices[3]
        means = (c_uint64 * 8).from_buffer_copy(algorithm), workspace, c_size_t(workspace_bytes), self._stream
        self._arguments = handle, self._operation.handle, *inputs, *output, *means

    def enqueue(self, values: Symbols, stream: int) -> None:
        """`values` has each of a call's values that the problem uses, by its name in a plan."""
        self._stream.value = stream
        for name, cell in self._cells.items():
            cell.value = values[name]
        for name, attribute in self._operation.pointers.items():
            self._operation.set(attribute, c_void_p(values[name]))
        _call("cublasLtMatmul", *self._arguments)
