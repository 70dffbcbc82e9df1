"""`Table.gemm`: PyTorch products with scales, an epilogue, another output type, a batch, a packed weight or experts."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner._core.arguments import ARGUMENTS
from tuner._core.plan import STRIDES, float_bits
from tuner._core.problem import Problem
from tuner.runtime._composed import composed, rounded, unrounded
from tuner.runtime._dispatch import DISPATCHERS, Dispatcher, Route, invariance_error
from tuner.runtime._operands import ALIGNMENT, Matrix, flatten
from tuner.runtime._request import TABLE_AT, Request, describe, operand_dtype, other_readings, schema
from tuner.runtime._tensors import (
    are_ordinary_too,
    autocast_dtype,
    cast,
    is_foreign,
    is_ordinary,
    is_writable_by_matmul,
    launch,
)


def gemm(number: int, request: Request, out: Any) -> Any:
    if out is not None:
        _check_out(request, out)
    if is_ordinary(request.a, request.a) and are_ordinary_too(*request.tensors, out):
        return _run(DISPATCHERS[number], request, out)
    request = _autocast(request) if out is None else request  # as in PyTorch, where `out` turns it off
    tensors = [x for x in (*request.tensors, out) if x is not None]
    needs_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    is_composed = any(is_foreign(x, x) for x in tensors)
    if (is_composed or needs_gradient) and request.a.is_cuda and DISPATCHERS[number].is_invariant:
        raise invariance_error("gemm has no kernel for a tensor subclass, or for a call that needs a gradient.")
    if is_composed or (needs_gradient and not torch.compiler.is_compiling()):
        result = composed(request, describe(request))
    elif needs_gradient:
        result = rounded(torch.ops.gemm_tuner.gemm_unrounded(*request.arguments), request)
    else:
        op, arguments = _op if request.amax is None else _op_with_amax, request.arguments
        result = op(*arguments[:TABLE_AT], number, *arguments[TABLE_AT:])
    return result if out is None else out.copy_(result)


def _autocast(request: Request) -> Request:
    """A packed weight cannot be cast, so the activations take the type that it was packed for."""
    if (dtype := autocast_dtype(request.a)) is None:
        return request
    if request.packing and request.packed_dtype.itemsize == 2:
        dtype = request.packed_dtype
    request = replace(
        request, a=cast(request.a, dtype), b=cast(request.b, dtype), norm_weight=cast(request.norm_weight, dtype)
    )
    side = request.result_dtype
    if side.itemsize == 1:
        side = request.a.dtype if request.a.element_size() > 1 else torch.bfloat16
    return replace(request, bias=cast(request.bias, side), addend=cast(request.addend, side))


def _check_out(request: Request, out: Any) -> None:
    if not all(isinstance(x, Tensor) and x.ndim for x in (request.a, request.b)):
        describe(request)
    if not isinstance(out, Tensor) or out.dtype != request.result_dtype:
        raise TypeError(f"out is {getattr(out, 'dtype', type(out).__name__)}. It must be {request.result_dtype}.")
    if tuple(out.shape) != request.result_shape or out.device != request.a.device:
        wanted = f"{list(request.result_shape)} on {request.a.device}"
        raise ValueError(f"out is {list(out.shape)} on {out.device}. It must be {wanted}.")


class _Call(NamedTuple):
    """All that follows from a request's key. `values` has those of `_extras`, of which a call changes the `given`."""

    problem: Problem
    route: Route
    needs_copies: bool
    shape: tuple[int, ...]
    dtype: Any
    values: dict[str, int]
    given: list[str]


def _call(dispatcher: Dispatcher, request: Request) -> _Call:
    problem, route = _problem_and_route(dispatcher, request)
    ready = _as_kernels_take(request, problem)
    pairs = zip(request.tensors, ready.tensors, strict=True)
    needs_copies = any(y is not None and (x is None or x.data_ptr() != y.data_ptr()) for x, y in pairs)
    given = [name for name in ARGUMENTS if getattr(ready, name) is not None]
    return _Call(problem, route, needs_copies, request.result_shape, request.result_dtype, _extras(ready), given)


def _run(dispatcher: Dispatcher, request: Request, out: Any = None) -> Any:
    """Whatever the key holds is checked once, when its route is made.

    It leaves out a packed weight's length, which in bf12 differs between layers that can share a route.
    """
    packed = request.b if request.packing else None
    key = (
        *[
            None if x is None else (x is packed or x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT)
            for x in request.tensors
        ],
        request.alpha is None,
        request.beta is None,
        request.norm_epsilon is None,
        request.activation,
        request.out_dtype,
        request.fast_accum,
        request.packing,
        operand_dtype(request.a.dtype),
    )
    if (call := dispatcher.routes.by_key.get(key)) is None:
        dispatcher.remember(key, call := _call(dispatcher, request))
    problem, route, needs_copies, shape, dtype, values, given = call
    if route.bound is None:
        dispatcher.count_fallback(route)
        with route.first_use():
            if (
                out is not None
                and _is_bare(request, problem)
                and is_writable_by_matmul(out)
                and _is_apart(out, request)
            ):
                return torch.matmul(request.a, request.b, out=out)
            result = composed(request, problem)
        return result if out is None else out.copy_(result)
    ready = _as_kernels_take(request, problem) if needs_copies else request
    direct = out is not None and _can_write(out, ready)
    c = out if direct else ready.a.new_empty(shape, dtype=dtype)
    launch(route, c, a=ready.a.data_ptr(), b=ready.b.data_ptr(), **values | _extras(ready, given))
    for written in (ready.amax, out if direct else None):
        if written is not None:
            torch.autograd.graph.increment_version(written)
    return c if direct or out is None else out.copy_(c)


def _problem_and_route(dispatcher: Dispatcher, request: Request) -> tuple[Problem, Route]:
    """The first reading of the request that has an entry. If none has, the first is what is missed."""
    first, tried = describe(request), []
    for problem in (first, *other_readings(request, first)):
        tried.append((problem, route := _route(dispatcher, _as_kernels_take(request, problem), problem)))
        if route.missed is None:
            return problem, route
    return tried[0]


def _as_kernels_take(request: Request, problem: Problem) -> Request:
    """Copies only what is not laid out so already."""
    a_scale, b_scale = request.a_scale, request.b_scale
    if problem.scaling == "row":
        a_scale = _spread(a_scale, 1, problem.m, request.a)
        b_scale = None if problem.is_packed else _spread(b_scale, problem.experts or 1, problem.n, request.a)
    elif problem.scaling == "block":
        a_scale, b_scale = a_scale.reshape(problem.scale_shapes[0]).t().contiguous(), b_scale.mT
    uneven = request.b.ndim < 3 and flatten(request.a.shape, request.a.stride(), 0) is None
    sides = {"b_scale": b_scale, "bias": request.bias, "addend": request.addend, "expert_rows": request.expert_rows}
    sides["norm_weight"] = request.norm_weight
    a = request.a.contiguous() if uneven else request.a
    return replace(
        request, a=a, a_scale=a_scale, **{name: x.contiguous() for name, x in sides.items() if x is not None}
    )


def _spread(scale: Any, rows: int, count: int, beside: Any) -> Any:
    if scale is None:
        return beside.new_ones((rows, count), dtype=torch.float32)
    return scale.reshape(rows, scale.numel() // rows).expand(rows, count).contiguous()


def _extras(request: Request, names: Iterable[str] = ARGUMENTS) -> dict[str, int]:
    """Returns the call's values as a plan takes them. A tensor that is left out is null, and a number is 1."""
    values = {}
    for name in names:
        given = getattr(request, name)
        if ARGUMENTS[name].is_address:
            values[name] = 0 if given is None else given.data_ptr()
        else:
            values[name] = float_bits(1 if given is None else given)
    return values


def _route(dispatcher: Dispatcher, request: Request, problem: Problem) -> Route:
    a, b = request.a, request.b
    left, right = (
        flatten(x.shape[skip:], x.stride()[skip:], x.data_ptr())
        for x, skip in ((a, a.ndim == b.ndim == 3), (b, b.ndim == 3))
    )
    right = Matrix(problem.k, problem.n, 1, problem.k, b.data_ptr()) if problem.is_packed else right
    if not (a.is_cuda and left and right and problem.batch):
        return Route()
    strides = dict(zip(STRIDES, (a.stride(0), b.stride(0)), strict=False)) if problem.batch > 1 else {}
    strides |= {"stride_b": b.stride(0)} if problem.experts > 1 and not problem.is_packed else {}
    return dispatcher.route(a.get_device(), problem, left, right, None, _extras(request) | strides)


def _can_write(out: Any, request: Request) -> bool:
    """Routes are made for a fresh output. This one may be the addend itself, but share memory with no other input."""
    addend = request.addend
    in_place = addend is not None and (addend.data_ptr(), addend.dtype) == (out.data_ptr(), out.dtype)
    inputs = replace(request, addend=None) if in_place else request
    return bool(_is_apart(out, inputs) and out.is_contiguous() and out.data_ptr() % ALIGNMENT == 0)


def _is_apart(out: Any, request: Request) -> bool:
    storage = out.untyped_storage().data_ptr()
    return all(x is None or x.untyped_storage().data_ptr() != storage for x in request.tensors)


def _is_bare(request: Request, problem: Problem) -> bool:
    """Whether PyTorch's plain product is all of the request."""
    is_plain = not (problem.is_fused or problem.has_stand_in)
    return is_plain and problem.element_bytes > 1 and request.a.dtype == request.result_dtype


def _op_eager(*arguments: Any) -> Any:
    request, table = Request(*arguments[:TABLE_AT], *arguments[TABLE_AT + 1 :]), arguments[TABLE_AT]
    # A graph saved by another process may name a table that this one has not loaded.
    result = _run(DISPATCHERS[table], request) if table in DISPATCHERS else composed(request, describe(request))
    return result.contiguous()


def _op_fake(*arguments: Any) -> Any:
    request = Request(*arguments[:TABLE_AT])
    return request.a.new_empty(request.result_shape, dtype=request.result_dtype)


def _op_unrounded(*arguments: Any) -> Any:
    request = Request(*arguments)
    return unrounded(request, describe(request))


# Inductor fails on an op that may write to an optional argument if that is None, so `amax` has an op of its own.
_op = torch.library.custom_op(
    "gemm_tuner::gemm", _op_eager, mutates_args=(), schema=f"({schema(has_table=True)}) -> Tensor"
)
_op_with_amax = torch.library.custom_op(
    "gemm_tuner::gemm_amax",
    _op_eager,
    mutates_args=("amax",),
    schema=f"({schema(has_table=True, amax='Tensor(a!)')}) -> Tensor",
)
_op.register_fake(_op_fake)
_op_with_amax.register_fake(_op_fake)
# The compiler expands this one into PyTorch's own operations, and differentiates those.
torch.library.define("gemm_tuner::gemm_unrounded", f"({schema(has_table=False)}) -> Tensor")
torch.library.impl("gemm_tuner::gemm_unrounded", "CompositeImplicitAutograd", _op_unrounded)
