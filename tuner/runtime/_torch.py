"""PyTorch tensors: a short path for eager inference, and an op for autograd and torch.compile."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.runtime._dispatch import DISPATCHERS, Dispatcher, Route
from tuner.runtime._operands import ALIGNMENT, Matrix, flatten, product_shape

__all__ = ["Tensor", "linear", "matmul", "patch"]

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_PLAIN = (Tensor, torch.nn.Parameter)
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
# torch.cuda.current_stream builds a Python object, which costs more than the launch.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)


def matmul(number: int, a: Any, b: Any, out: Any) -> Any:
    if out is not None:
        return _matmul_into(number, a, b, out)
    if _is_ordinary(a, b):
        return _product(DISPATCHERS[number], a, b, False)
    a, b = _autocast(a), _autocast(b)
    shape = product_shape(a, b, b_is_weight=False)
    if _is_foreign(a, b):
        return torch.matmul(a, b)
    return _op(a.reshape(math.prod(shape[:-1]), a.shape[-1]), b, number).view(shape)


def linear(number: int, x: Any, weight: Any, bias: Any) -> Any:
    if _is_ordinary(x, weight) and (bias is None or _is_ordinary(bias, bias)):
        return _product(DISPATCHERS[number], x, weight, True, bias)
    x, weight, bias = _autocast(x), _autocast(weight), _autocast(bias)
    product_shape(x, weight, b_is_weight=True, bias=bias)
    product = matmul(number, x, weight.t(), None)
    return product if bias is None else product + bias


def _is_ordinary(a: Any, b: Any) -> bool:
    """Whether the product can go straight to a kernel, with nothing in PyTorch needing to see it."""
    return not (
        _is_compiling()
        or not (_is_plain(a) and _is_plain(b))
        or (_is_grad_enabled() and (a.requires_grad or b.requires_grad))
        or torch.is_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or _is_transformed()
    )


def _is_plain(x: Any) -> bool:
    return type(x) in _PLAIN and x.layout == torch.strided


def _is_transformed() -> bool:
    """Under vmap or forward-mode differentiation, for which the op has no rules."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def _is_foreign(a: Any, b: Any) -> bool:
    """Sparse tensors, and subclasses such as sharded or quantised ones, bring their own product."""
    return not (_is_plain(a) and _is_plain(b)) or (not _is_compiling() and _is_transformed())


def _autocast(x: Any) -> Any:
    if not isinstance(x, Tensor) or not x.is_cuda or not torch.is_autocast_enabled():
        return x
    return x.to(torch.get_autocast_dtype("cuda")) if x.is_floating_point() and x.dtype != torch.float64 else x


def _matrix(x: Any) -> Matrix | None:
    return flatten(x.shape, x.stride(), x.data_ptr())


def _route(dispatcher: Dispatcher, a: Any, left: Matrix, right: Matrix, result: Matrix | None) -> Route:
    return dispatcher.route(a.get_device(), _DTYPES.get(a.dtype), left, right, result) if a.is_cuda else Route()


def _product(dispatcher: Dispatcher, a: Any, b: Any, b_is_weight: bool, bias: Any = None) -> Any:
    """Whatever the key holds is checked once, when its route is made."""
    a_address, b_address = a.data_ptr(), b.data_ptr()
    key = (
        (a.shape, a.stride(), a.dtype, a.device, a_address % ALIGNMENT),
        (b.shape, b.stride(), b.dtype, b.device, b_address % ALIGNMENT),
        b_is_weight,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    known = dispatcher.routes.by_key.get(key)
    if known is None:
        shape = product_shape(a, b, b_is_weight=b_is_weight, bias=bias)
        left, right = _matrix(a), _matrix(b.t() if b_is_weight else b)
        if left is None or right is None:
            return _product(dispatcher, a.contiguous(), b, b_is_weight, bias)
        known = _route(dispatcher, a, left, right, None), shape
        dispatcher.remember(key, known)
    route, shape = known
    if route.bound is None or (bias is not None and not route.takes_bias):
        dispatcher.count_miss(route)
        with route.first_use():
            return functional.linear(a, b, bias) if b_is_weight else torch.matmul(a, b)
    c = a.new_empty(*shape)  # parsed faster than one tuple
    _launch(route, a_address, b_address, c)
    return c if bias is None else c.add_(bias)


def _launch(route: Route, a_address: int, b_address: int, c: Any) -> None:
    # The caching allocator keeps a workspace to its stream, and to its graph under capture.
    workspace = c.new_empty(route.workspace_bytes, dtype=torch.uint8) if route.workspace_bytes else None
    addresses = a_address, b_address, c.data_ptr(), 0 if workspace is None else workspace.data_ptr()
    route.enqueue(addresses, _current_stream(c.get_device()))


def _matmul_into(number: int, a: Any, b: Any, out: Any) -> Any:
    if not (_is_ordinary(a, b) and _is_ordinary(out, out)):
        product_shape(a, b, b_is_weight=False, out=out)
        return out.copy_(matmul(number, a, b, None))
    dispatcher = DISPATCHERS[number]
    key = tuple((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT) for x in (a, b, out))
    route = dispatcher.routes.by_key.get(key)
    if route is None:
        product_shape(a, b, b_is_weight=False, out=out)
        left, right, result = _matrix(a), _matrix(b), _matrix(out)
        route = Route()
        if left and right and result:
            route = _route(dispatcher, a, left, right, result)
        dispatcher.remember(key, route)
    if route.bound is None or _overlaps(out, a) or _overlaps(out, b):
        return out.copy_(_product(dispatcher, a, b, False))
    _launch(route, a.data_ptr(), b.data_ptr(), out)
    torch.autograd.graph.increment_version(out)
    return out


def _overlaps(out: Any, x: Any) -> bool:
    if out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr():
        return False
    first, second = _matrix(out), _matrix(x)
    return first is None or second is None or first.overlaps(second, x.element_size())


def _op_eager(a: Tensor, b: Tensor, table: int) -> Tensor:
    # A graph saved by another process may name a table that this one has not loaded.
    return _product(DISPATCHERS[table], a, b, False) if table in DISPATCHERS else torch.mm(a, b)


def _op_fake(a: Tensor, b: Tensor, table: int) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def _op_save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.table = inputs[2]


def _op_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b = (x.conj() for x in ctx.saved_tensors)
    for_a = _op(gradient, b.t(), ctx.table) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return for_a, None, None
    # A weight's gradient is made in the weight's own layout, which spares autograd a transposing copy.
    is_weight = b.stride(0) == 1
    return for_a, _op(gradient.t(), a, ctx.table).t() if is_weight else _op(a.t(), gradient, ctx.table), None


_op = torch.library.custom_op("gemm_tuner::matmul", _op_eager, mutates_args=())
_op.register_fake(_op_fake)
_op.register_autograd(_op_backward, setup_context=_op_save)


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    """What a patched layer becomes. Its parameters, hooks and state dict are as they were."""

    table_number: int

    def forward(self, input: Tensor) -> Tensor:
        if self.table_number not in DISPATCHERS:  # unpickled in another process
            return functional.linear(input, self.weight, self.bias)
        return linear(self.table_number, input, self.weight, self.bias)


def patch(number: int, model: Any) -> int:
    """Subclasses are left alone, since they may compute something else."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not a {type(model).__name__}.")
    layers = [layer for layer in model.modules() if type(layer) in (torch.nn.Linear, TunedLinear)]
    for layer in layers:
        layer.__class__, layer.table_number = TunedLinear, number
    return len(layers)
