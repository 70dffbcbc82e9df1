"""Runs a plan. It knows no family, so whatever was timed is launched the same way anywhere."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tuner._gpu.driver import checked, cu
from tuner._plan import Plan, Scalar, Step, Symbols, TensorMap, evaluate

_SCALARS: dict[str, Any] = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "pointer": ctypes.c_uint64}
_MAP_TYPES = {
    "bf16": cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    "fp16": cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
}
_SWIZZLES = {width: getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{width}B") for width in (32, 64, 128)}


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
    """A function with its geometry and arguments, ready to enqueue any number of times."""

    def __init__(
        self,
        function: Any,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Any],
        shared_bytes: int = 0,
        attributes: Sequence[Any] = (),
    ) -> None:
        self._function = function
        self._arguments = arguments  # keeps alive what the pointers point at
        addresses = [x.getPtr() if isinstance(x, cu.CUtensorMap) else ctypes.addressof(x) for x in arguments]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared_bytes
        if attributes:
            config.attrs, config.numAttrs = list(attributes), len(attributes)

    def enqueue(self, stream: int) -> None:
        self._config.hStream = cu.CUstream(stream)
        checked(cu.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._pointers), 0))


class LoadedPlan:
    def __init__(self, cubin: bytes, plan: Plan) -> None:
        self._plan = plan
        self._module = Module(cubin)
        self._steps = [
            (step, self._module.function(step.entry, step.shared_bytes), _attributes(step)) for step in plan.steps
        ]

    def bind(self, symbols: Symbols) -> list[Launch]:
        if unmet := self._plan.unmet(symbols):
            raise ValueError(f"the operands do not meet the plan's {unmet}")
        return [
            Launch(
                function,
                [evaluate(side, symbols) for side in step.grid],
                step.block,
                [_argument(argument, symbols) for argument in step.arguments],
                step.shared_bytes,
                attributes,
            )
            for step, function, attributes in self._steps
        ]

    def close(self) -> None:
        self._module.close()


def _attributes(step: Step) -> list[Any]:
    attributes = []
    if step.cluster != (1, 1, 1):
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


def _argument(argument: Scalar | TensorMap, symbols: Symbols) -> Any:
    if isinstance(argument, Scalar):
        return _SCALARS[argument.type](evaluate(argument.value, symbols))
    return checked(
        cu.cuTensorMapEncodeTiled(
            _MAP_TYPES[argument.dtype],
            len(argument.shape),
            evaluate(argument.address, symbols),
            [cu.cuuint64_t(evaluate(size, symbols)) for size in argument.shape],
            [cu.cuuint64_t(evaluate(stride, symbols)) for stride in argument.stride_bytes],
            [cu.cuuint32_t(side) for side in argument.box],
            [cu.cuuint32_t(1)] * len(argument.box),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[argument.swizzle_bytes],
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
