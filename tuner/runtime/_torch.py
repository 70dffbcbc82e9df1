"""PyTorch tensors: a short path for eager inference, and an op for autograd and torch.compile."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner._core.problem import make_problem
from tuner.runtime._dispatch import DISPATCHERS, Dispatcher, Route
from tuner.runtime._fused import gemm
from tuner.runtime._operands import ALIGNMENT, Matrix, flatten, product_shape
from tuner.runtime._request import Request, dtype_named, operand_dtype
from tuner.runtime._tensors import autocast_dtype, cast, is_foreign, is_ordinary, is_writable_by_matmul, launch

__all__ = ["Request", "Tensor", "dtype_named", "gemm", "linear", "matmul"]

_EIGHT_BIT = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def matmul(number: int, a: Any, b: Any, out: Any) -> Any:
    if a.dtype in _EIGHT_BIT or (getattr(b, "ndim", 2) == 3 and operand_dtype(a.dtype)):
        return gemm(number, Request(*_autocast(a, b)), out)
    if out is not None:
        return _matmul_into(number, a, b, out)
    if is_ordinary(a, b):
        return _product(DISPATCHERS[number], a, b, False)
    a, b = _autocast(a, b)
    shape = product_shape(a, b, b_is_weight=False)
    if is_foreign(a, b):
        return torch.matmul(a, b)
    return _op(a.reshape(math.prod(shape[:-1]), a.shape[-1]), b, number).view(shape)


def linear(number: int, x: Any, weight: Any, bias: Any) -> Any:
    if x.dtype in _EIGHT_BIT:
        product_shape(x, weight, b_is_weight=True)
        return gemm(number, Request(x, weight.t(), bias=bias), None)
    if is_ordinary(x, weight) and (bias is None or is_ordinary(bias, bias)):
        return _product(DISPATCHERS[number], x, weight, True, bias)
    x, weight, bias = _autocast(x, weight, bias)
    shape = product_shape(x, weight, b_is_weight=True, bias=bias)
    if is_foreign(x, weight) or (bias is not None and is_foreign(bias, bias)):
        return functional.linear(x, weight, bias)
    return _op(x.reshape(math.prod(shape[:-1]), x.shape[-1]), weight.t(), number, bias).view(shape)


def _autocast(first: Any, *others: Any) -> list[Any]:
    dtype = autocast_dtype(first)
    return [cast(x, dtype) for x in (first, *others)]


def _framework_linear(x: Any, weight: Any, bias: Any) -> Any:
    """PyTorch adds the bias before it rounds only where it takes `x` for a matrix."""
    if bias is None or x.ndim == 2 or (x.ndim == 3 and x.is_contiguous()):
        return functional.linear(x, weight, bias)
    rows = x.shape[:-1]
    return functional.linear(x.reshape(math.prod(rows), x.shape[-1]), weight, bias).view(*rows, len(weight))


def _matrix(x: Any) -> Matrix | None:
    return flatten(x.shape, x.stride(), x.data_ptr())


def _route(
    dispatcher: Dispatcher, a: Any, left: Matrix, right: Matrix, result: Matrix | None, bias: Any = None
) -> Route:
    if not a.is_cuda:
        return Route()
    dtype, device = operand_dtype(a.dtype), a.get_device()
    kind = make_problem((1, 1, 1), dtype) if dtype else None
    if bias is None:
        return dispatcher.route(device, kind, left, right, result)
    return dispatcher.route_with_bias(device, kind, left, right, bias.data_ptr() if bias.is_contiguous() else None)


def _product(dispatcher: Dispatcher, a: Any, b: Any, b_is_weight: bool, bias: Any = None) -> Any:
    """Whatever the key holds is checked once, when its route is made."""
    a_address, b_address = a.data_ptr(), b.data_ptr()
    key = (
        (a.shape, a.stride(), a.dtype, a.device, a_address % ALIGNMENT),
        (b.shape, b.stride(), b.dtype, b.device, b_address % ALIGNMENT),
        b_is_weight,
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device, bias.data_ptr() % ALIGNMENT),
        a.dtype is torch.float32 and operand_dtype(a.dtype),
    )
    known = dispatcher.routes.by_key.get(key)
    if known is None:
        shape = product_shape(a, b, b_is_weight=b_is_weight, bias=bias)
        left, right = _matrix(a), _matrix(b.t() if b_is_weight else b)
        if left is None or right is None:
            return _product(dispatcher, a.contiguous(), b, b_is_weight, bias)
        known = _route(dispatcher, a, left, right, None, bias), shape
        dispatcher.remember(key, known)
    route, shape = known
    if route.bound is None or (bias is not None and not route.takes_bias):
        dispatcher.count_fallback(route)
        with route.first_use():
            return _framework_linear(a, b, bias) if b_is_weight else torch.matmul(a, b)
    c = a.new_empty(*shape)  # parsed faster than one tuple
    if route.fuses_bias:
        launch(route, c, a=a_address, b=b_address, bias=bias.data_ptr())
        return c
    launch(route, c, a=a_address, b=b_address)
    return c if bias is None else c.add_(bias)


def _matmul_into(number: int, a: Any, b: Any, out: Any) -> Any:
    if not (is_ordinary(a, b) and is_ordinary(out, out)):
        product_shape(a, b, b_is_weight=False, out=out)
        return out.copy_(matmul(number, a, b, None))
    dispatcher = DISPATCHERS[number]
    layouts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for x in (a, b, out)]
    key = *layouts, a.dtype is torch.float32 and operand_dtype(a.dtype)
    route = dispatcher.routes.by_key.get(key)
    if route is None:
        product_shape(a, b, b_is_weight=False, out=out)
        left, right, result = _matrix(a), _matrix(b), _matrix(out)
        route = Route()
        if left and right and result:
            route = _route(dispatcher, a, left, right, result)
        dispatcher.remember(key, route)
    if _overlaps(out, a) or _overlaps(out, b) or (route.bound is None and not is_writable_by_matmul(out)):
        return out.copy_(_product(dispatcher, a, b, False))
    if route.bound is None:
        dispatcher.count_fallback(route)
        with route.first_use():
            return torch.matmul(a, b, out=out)
    launch(route, out, a=a.data_ptr(), b=b.data_ptr())
    torch.autograd.graph.increment_version(out)
    return out


def _overlaps(out: Any, x: Any) -> bool:
    if out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr():
        return False
    first, second = _matrix(out), _matrix(x)
    return first is None or second is None or first.overlaps(second, x.element_size())


def _op_eager(a: Tensor, b: Tensor, table: int, bias: Tensor | None = None) -> Tensor:
    if table not in DISPATCHERS:  # a graph saved by another process may name a table that this one has not loaded
        return functional.linear(a, b.t(), bias)
    if bias is None:
        return _product(DISPATCHERS[table], a, b, False)
    return _product(DISPATCHERS[table], a, b.t(), True, bias)


def _op_fake(a: Tensor, b: Tensor, table: int, bias: Tensor | None = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def _op_save(ctx: Any, inputs: tuple[Tensor, Tensor, int, Tensor | None], output: Tensor) -> None:
    a, b, ctx.table, bias = inputs
    ctx.bias_needs_gradient = bias is not None and bias.requires_grad
    ctx.save_for_backward(a, b)


def _op_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, Tensor | None]:
    a, b = (x.conj() for x in ctx.saved_tensors)
    for_a = _op(gradient, b.t(), ctx.table) if ctx.needs_input_grad[0] else None
    for_b, for_bias = None, gradient.sum(0) if ctx.bias_needs_gradient else None
    if ctx.needs_input_grad[1]:
        # A weight's gradient is made in the weight's own layout, which spares autograd a transposing copy.
        is_weight = b.stride(0) == 1
        for_b = _op(gradient.t(), a, ctx.table).t() if is_weight else _op(a.t(), gradient, ctx.table)
    return for_a, for_b, None, for_bias


_op = torch.library.custom_op("gemm_tuner::matmul", _op_eager, mutates_args=())
_op.register_fake(_op_fake)
_op.register_autograd(_op_backward, setup_context=_op_save)


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    """What earlier releases made of a patched layer. Their pickles name this class, and open as plain layers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "table_number"})
        self.__class__ = torch.nn.Linear
