"""Runs a plan. It knows no family, so whatever was timed is launched the same way anywhere."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_void_p
from functools import partial
from typing import Any

from tuner._core.arguments import CALL_VALUES
from tuner._core.plan import Plan, Scalar, Step, Symbols, TensorMap, evaluate, mentions
from tuner._gpu.driver import checked, cu, fail, libcuda

_SCALARS: dict[str, Any] = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "pointer": ctypes.c_uint64}
_ALONE = (1, 1, 1)
_MAP_BYTES = 128
_MAP_TYPES = {
    "bf16": cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    "fp16": cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    "tf32": cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,  # TMA rounds as it loads
    **dict.fromkeys(("e4m3", "e5m2", "int8"), cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
}
_SWIZZLES = {
    width: getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{width}B' if width else 'NONE'}")
    for width in (0, 32, 64, 128)
}


class Module:
    def __init__(self, cubin: bytes) -> None:
        self._handle = checked(cu.cuModuleLoadData(cubin))

    def function(self, entry: str, shared_bytes: int = 0) -> Any:
        function = checked(cu.cuModuleGetFunction(self._handle, entry.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def close(self) -> None:
        checked(cu.cuModuleUnload(self._handle))


class Launch:
    """A function with its geometry and ctypes arguments, which one thread may enqueue any number of times."""

    def __init__(
        self,
        function: Any,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Any],
        shared_bytes: int = 0,
        attributes: Sequence[Any] = (),
    ) -> None:
        self._arguments = arguments  # keeps alive what the pointers point at
        self._config = config = _configure(grid, block, shared_bytes, attributes)
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._launch = partial(
            libcuda().cuLaunchKernelEx, c_void_p(config.getPtr()), c_void_p(int(function)), pointers, None
        )
        self._stream: int | None = None

    def enqueue(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream, self._stream = cu.CUstream(stream), stream
        if status := self._launch():
            fail(status)


class BoundPlan:
    """A plan worked out for one set of sizes, so that a call has only addresses to change.

    Those must meet the preconditions that the first ones met: they are not checked again.
    """

    def __init__(self, steps: Sequence[tuple[Step, Any]], symbols: Symbols) -> None:
        self._symbols = symbols
        self._launches = []
        # For each value of a call, the arguments that depend on it: the offset from it, a cell, and any tensor map.
        self._uses: dict[str, list[tuple[int, Any, Any]]] = {name: [] for name in CALL_VALUES}
        self._values = {name: symbols.get(name, 0) for name in CALL_VALUES}
        self._replace_address = libcuda().cuTensorMapReplaceAddress
        for step, function in steps:
            values = [self._bind(argument) for argument in step.arguments]
            grid = [evaluate(side, symbols) for side in step.grid]
            self._launches.append(Launch(function, grid, step.block, values, step.shared_bytes, _attributes(step)))

    def enqueue(self, values: Symbols, stream: int) -> None:
        """`values` has some of `CALL_VALUES`. Any other stays as it was in the last call."""
        for name, value in values.items():
            if value == self._values[name]:
                continue
            self._values[name] = value
            for offset, cell, tensor_map in self._uses[name]:
                cell.value = value + offset
                if tensor_map is not None and (status := self._replace_address(tensor_map, cell)):
                    fail(status)
        for launch in self._launches:
            launch.enqueue(stream)

    def _bind(self, argument: Scalar | TensorMap) -> Any:
        if isinstance(argument, Scalar):
            expr, tensor_map = argument.value, None
            cell = _SCALARS[argument.type](evaluate(expr, self._symbols))
        else:
            expr, tensor_map, cell = argument.address, _encode(argument, self._symbols), c_void_p()
        for name, uses in self._uses.items():
            if mentions(expr, name):
                uses.append((evaluate(expr, self._symbols) - self._symbols[name], cell, tensor_map))
        return cell if tensor_map is None else tensor_map


class LoadedPlan:
    def __init__(self, cubin: bytes, plan: Plan) -> None:
        self._plan = plan
        self._module = Module(cubin)
        self._steps = [(step, self._module.function(step.entry, step.shared_bytes)) for step in plan.steps]
        self._cluster_sms = [_cluster_sms(step, function) for step, function in self._steps if step.cluster != _ALONE]

    def bind(self, symbols: Symbols) -> BoundPlan:
        if unmet := self._plan.unmet(symbols):
            raise ValueError(f"The kernel needs {unmet.describe(symbols)}.")
        return BoundPlan(self._steps, {**symbols, "cluster_sms": min([symbols["sm_count"], *self._cluster_sms])})

    def close(self) -> None:
        self._module.close()


def _configure(grid: Sequence[int], block: Sequence[int], shared_bytes: int, attributes: Sequence[Any]) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared_bytes
    if attributes:
        config.attrs, config.numAttrs = list(attributes), len(attributes)
    return config


def _cluster_sms(step: Step, function: Any) -> int:
    """A cluster cannot span GPCs, and their sizes differ from card to card, so only the driver knows."""
    config = _configure(step.cluster, step.block, step.shared_bytes, _attributes(step)[:1])
    clusters: int = checked(cu.cuOccupancyMaxActiveClusters(function, config))
    return clusters * math.prod(step.cluster)


def _attributes(step: Step) -> list[Any]:
    attributes = []
    if step.cluster != _ALONE:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = step.cluster
        attributes.append(cluster)
    if step.dependent_launch:
        dependent = cu.CUlaunchAttribute()
        dependent.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        attributes.append(dependent)
    return attributes


def _encode(argument: TensorMap, symbols: Symbols) -> Any:
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            _MAP_TYPES[argument.dtype],
            len(argument.shape),
            evaluate(argument.address, symbols),
            [cu.cuuint64_t(evaluate(size, symbols)) for size in argument.shape],
            [cu.cuuint64_t(evaluate(stride, symbols)) for stride in argument.stride_bytes],
            [cu.cuuint32_t(evaluate(side, symbols)) for side in argument.box],
            [cu.cuuint32_t(1)] * len(argument.box),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[argument.swizzle_bytes],
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 bytes is slower on Hopper
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    # The driver wants a map that it edits to be aligned to its size.
    storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
    aligned = (ctypes.c_char * _MAP_BYTES).from_buffer(storage, -ctypes.addressof(storage) % _MAP_BYTES)
    ctypes.memmove(aligned, encoded.getPtr(), _MAP_BYTES)
    return aligned
