"""Arrays that are not PyTorch's: CuPy's directly, and any other by way of DLPack."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tuner._core.problem import make_problem
from tuner.runtime._dispatch import Dispatcher, Route
from tuner.runtime._operands import ALIGNMENT, Matrix, flatten, product_shape

_KINDS = {name: make_problem((1, 1, 1), name) for name in ("bfloat16", "float16", "float32")}
_DLPACK_CUDA = 2
_HOSTS = "torch", "cupy"


class _Table(Protocol):
    def matmul(self, a: Any, b: Any, out: Any = None) -> Any: ...

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Any: ...


def matmul(table: _Table, dispatcher: Dispatcher, a: Any, b: Any, out: Any) -> Any:
    if _is_cupy(a):
        return _cupy_product(dispatcher, a, b, out, None)
    result = through_dlpack(table.matmul, a, b, out)
    return result if out is None else out


def linear(table: _Table, dispatcher: Dispatcher, x: Any, weight: Any, bias: Any) -> Any:
    if not _is_cupy(x):
        return through_dlpack(table.linear, x, weight, bias)
    product_shape(x, weight, b_is_weight=True, bias=bias)
    return _cupy_product(dispatcher, x, weight.T, None, bias)


def _is_cupy(array: Any) -> bool:
    return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)


def _matrix(x: Any) -> Matrix | None:
    if any(stride % x.itemsize for stride in x.strides):
        return None
    return flatten(x.shape, [stride // x.itemsize for stride in x.strides], x.data.ptr)


def _cupy_product(dispatcher: Dispatcher, a: Any, b: Any, out: Any, bias: Any) -> Any:
    """There is no `out` where there is a bias."""
    cupy = sys.modules["cupy"]
    shape = product_shape(a, b, b_is_weight=False, out=out)
    with a.device:
        c = cupy.empty(shape, a.dtype) if out is None else out
        left, right, result = _matrix(a), _matrix(b), _matrix(c)
        if left and right and result and not (result.overlaps(left, c.itemsize) or result.overlaps(right, c.itemsize)):
            bias = None if bias is None else cupy.ascontiguousarray(bias)
            route = _cupy_route(dispatcher, a, (left, right, result), bias)
            if route.bound:
                workspace = cupy.cuda.alloc(route.workspace_bytes)  # the pool keeps it to this stream
                values = {"a": left.address, "b": right.address, "c": result.address, "workspace": workspace.ptr}
                values |= {"bias": bias.data.ptr} if route.fuses_bias else {}
                route.enqueue(values, cupy.cuda.get_current_stream().ptr)
                return c if bias is None or route.fuses_bias else cupy.add(c, bias, out=c)
            dispatcher.count_fallback(route)
        if c.size and bias is None and out is None:
            return cupy.matmul(a, b)
        if c.size and bias is None:
            if c.ndim == 2 and c.flags.c_contiguous and not any(cupy.may_share_memory(c, x) for x in (a, b)):
                return cupy.matmul(a, b, out=c)
            c[...] = cupy.matmul(a, b)
        elif c.size:  # CuPy has no product that adds a bias before it rounds
            wide = cupy.float32 if a.dtype == cupy.float16 else a.dtype
            c[...] = cupy.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)) + bias
        return c


def _cupy_route(dispatcher: Dispatcher, a: Any, matrices: tuple[Matrix, Matrix, Matrix], bias: Any) -> Route:
    bias_alignment = None if bias is None else bias.data.ptr % ALIGNMENT
    key = a.device.id, a.dtype, bias_alignment, *(x._replace(address=x.address % ALIGNMENT) for x in matrices)
    route: Route | None = dispatcher.routes.by_key.get(key)
    if route is None:
        kind, (left, right, result) = _KINDS.get(a.dtype.name), matrices
        if bias is None:
            route = dispatcher.route(a.device.id, kind, left, right, result)
        else:
            route = dispatcher.route_with_bias(a.device.id, kind, left, right, bias.data.ptr)
        dispatcher.remember(key, route)
    return route


def through_dlpack(function: Callable[..., Any], first: Any, *others: Any, hosts: Sequence[str] = _HOSTS) -> Any:
    """Borrows the arrays into one of the `hosts`, which allocate, order the streams and serve a miss."""
    for array in (first, *others):
        if array is not None and (not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] != _DLPACK_CUDA):
            raise TypeError(
                f"A {type(array).__name__} was given. Use PyTorch tensors, or DLPack arrays on a CUDA device."
            )
    name = next(filter(importlib.util.find_spec, sorted(hosts, key=lambda name: name not in sys.modules)), None)
    if name is None:
        raise ImportError(f"These arrays are run through {' or '.join(hosts)}, which is not installed. Install it.")
    host = importlib.import_module(name)
    result = function(*(None if array is None else host.from_dlpack(array) for array in (first, *others)))
    if _is_cupy(first):
        return sys.modules["cupy"].from_dlpack(result)
    return first.__array_namespace__().from_dlpack(result) if hasattr(first, "__array_namespace__") else result
