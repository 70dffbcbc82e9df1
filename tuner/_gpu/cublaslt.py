"""cuBLASLt through ctypes. It is column-major, so it computes C transposed: our B is its A, and our A its B."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from cuda import pathfinder

from tuner._gpu.driver import DriverError
from tuner._problem import Problem

_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
_COMPUTE_32F = 68
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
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
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)


def version() -> str | None:
    """None if the library is not installed."""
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


def _matrix(dtype: str, contiguous: int, other: int) -> c_void_p:
    return _create(
        "cublasLtMatrixLayoutCreate", _TYPES[dtype], c_uint64(contiguous), c_uint64(other), c_int64(contiguous)
    )


@functools.cache
def _handle(device_index: int) -> c_void_p:
    """It belongs to the device that is current when it is made."""
    return _create("cublasLtCreate")


class Matmul:
    """One problem with dense operands, each aligned to 256 bytes."""

    def __init__(self, problem: Problem, device_index: int) -> None:
        self._handle = _handle(device_index)
        self._operation = _create("cublasLtMatmulDescCreate", _COMPUTE_32F, _TYPES["fp32"])
        _set("cublasLtMatmulDescSetAttribute", self._operation, _TRANSPOSE_A, c_int(not problem.b_mn_major))
        _set("cublasLtMatmulDescSetAttribute", self._operation, _TRANSPOSE_B, c_int(problem.a_mn_major))
        self._a = _matrix(problem.dtype, problem.lda, problem.k if problem.a_mn_major else problem.m)
        self._b = _matrix(problem.dtype, problem.ldb, problem.k if problem.b_mn_major else problem.n)
        self._c = _matrix(problem.out_dtype, problem.n, problem.m)

    def heuristic(self, max_workspace_bytes: int) -> list[tuple[bytes, int]]:
        """Each algorithm offered, best guess first, with the workspace that it needs."""
        preference = _create("cublasLtMatmulPreferenceCreate")
        results, count = (_HeuristicResult * _MAX_PICKS)(), c_int()
        try:
            _set(
                "cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE_BYTES, c_uint64(max_workspace_bytes)
            )
            problem = self._operation, self._b, self._a, self._c, self._c
            _call(
                "cublasLtMatmulAlgoGetHeuristic", self._handle, *problem, preference, _MAX_PICKS, results, byref(count)
            )
        finally:
            _call("cublasLtMatmulPreferenceDestroy", preference)
        return [(bytes(pick.algorithm), pick.workspace_bytes) for pick in results[: count.value] if pick.state == 0]

    def bind(self, algorithm: bytes, workspace_bytes: int) -> "BoundMatmul":
        a, b, c, workspace, stream = cells = [c_void_p() for _ in range(5)]
        inputs = byref(c_float(1)), b, self._b, a, self._a
        output = byref(c_float(0)), c, self._c, c, self._c
        means = (c_uint64 * 8).from_buffer_copy(algorithm), workspace, c_size_t(workspace_bytes), stream
        return BoundMatmul(cells, (self._handle, self._operation, *inputs, *output, *means))

    def close(self) -> None:
        for matrix in (self._a, self._b, self._c):
            _call("cublasLtMatrixLayoutDestroy", matrix)
        _call("cublasLtMatmulDescDestroy", self._operation)


class BoundMatmul:
    """One algorithm's call, with cells in which one thread puts the addresses and the stream."""

    def __init__(self, cells: Sequence[c_void_p], arguments: Sequence[Any]) -> None:
        self._cells, self._arguments = cells, arguments

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        a, b, c, workspace, on = self._cells
        a.value, b.value, c.value, workspace.value = addresses
        on.value = stream
        _call("cublasLtMatmul", *self._arguments)
