"""A request worked out by PyTorch's own operations, for a miss and for gradients.

It follows the kernels: sums, scales and the epilogue are in fp32, and the result is rounded once.
"""

import contextlib
import operator
from functools import partial, reduce
from typing import Any

import torch
from torch.nn import functional

from tuner._core.activations import ACTIVATIONS, Activation
from tuner._core.formats import FAST, SCALE_BLOCK
from tuner._core.problem import Problem
from tuner.runtime._codes import factors_of, unpack
from tuner.runtime._experts import by_expert
from tuner.runtime._request import Request, operand_dtype
from tuner.runtime._tensors import has_memory

# By the `function` of each row of ACTIVATIONS.
_FUNCTIONS = {
    "relu": functional.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "silu": functional.silu,
}
_FP8_CAPABILITY = 8, 9
# From PyTorch 2.8, a product of 16-bit operands on the GPU can keep its fp32 sums.
_HAS_WIDE_OUTPUT = "dtype" in torch.ops.aten.mm.overloads()


def composed(request: Request, problem: Problem) -> Any:
    return rounded(unrounded(request, problem), request)


def unrounded(request: Request, problem: Problem) -> Any:
    """The result in fp32, or for a bare product perhaps in its final type already."""
    kind = request.a.device.type
    with torch.autocast(kind, enabled=False) if kind in ("cuda", "cpu") else contextlib.nullcontext():
        if not problem.experts:
            return _value(request, problem)
        return by_expert(request, problem, _value)


def rounded(value: Any, request: Request) -> Any:
    dtype = request.result_dtype
    if dtype.itemsize > 1:
        return value.to(dtype)
    if request.amax is not None and value.numel():
        request.amax.copy_(torch.fmax(request.amax, value.detach().abs().nan_to_num(0, torch.inf).max()))
    if request.out_scale is not None:
        value = value * request.out_scale.reshape(())
    return value.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _value(request: Request, problem: Problem) -> Any:
    value = _product(request, problem)
    if not problem.is_fused:
        return value
    value = value.float()
    # The factors meet each other before they meet the sum, so a huge one and a tiny one cancel.
    factors = [] if problem.scaling == "block" else _scales(request)
    factors += [factors_of(request.b, problem.packing)] if problem.has_row_factors else []
    factors += [] if request.alpha is None else [request.alpha]
    if factors:
        value = value * reduce(operator.mul, factors)
    if request.addend is not None and request.beta != 0:
        value = value + (request.addend if request.beta is None else request.beta * request.addend.float())
    if request.bias is not None:
        value = value + request.bias
    return _activated(value, ACTIVATIONS[request.activation]) if request.activation else value


def _activated(value: Any, activation: Activation) -> Any:
    function, half = _FUNCTIONS[activation.function], value.shape[-1] // 2
    return function(value[..., :half]) * value[..., half:] if activation.is_gated else function(value)


def _scales(request: Request) -> list[Any]:
    """Shaped to broadcast over the result."""
    a_scale, b_scale, rows = request.a_scale, request.b_scale, request.a.shape[:-1]
    scales = [] if a_scale is None else [a_scale.reshape((*rows, 1) if a_scale.numel() != 1 else ())]
    return scales if b_scale is None else [*scales, b_scale.flatten()]


def _product(request: Request, problem: Problem) -> Any:
    """Multiplies the operands, and applies block scales but no others."""
    a, b = request.a, unpack(request.b, problem.packing, with_factors=False).t() if problem.is_packed else request.b
    if problem.has_prologue:
        a = functional.rms_norm(a.float(), (problem.k,), request.norm_weight.float(), request.norm_epsilon).to(a.dtype)
    if problem.scaling == "block":
        a_scale = request.a_scale.reshape(*a.shape[:-1], len(request.b_scale)).repeat_interleave(SCALE_BLOCK, -1)
        b_scale = request.b_scale.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
        return _in_full_precision(a.float() * a_scale[..., : problem.k], b.float() * b_scale[: problem.k, : problem.n])
    if problem.element_bytes == 1:
        return _in_full_precision(a, b) if problem.is_packed else _eight_bit_product(a, b, problem)
    if problem.element_bytes == 4 or (a.dtype == request.result_dtype and not (problem.is_fused or problem.is_packed)):
        return a @ b
    if _HAS_WIDE_OUTPUT and a.is_cuda and not (a.requires_grad or b.requires_grad) and has_memory(a):
        if b.ndim == 3:
            return torch.bmm(a, b, out_dtype=torch.float32)
        return torch.mm(a.reshape(problem.m, problem.k), b, out_dtype=torch.float32).view(*a.shape[:-1], problem.n)
    return _in_full_precision(a, b)


def _in_full_precision(a: Any, b: Any) -> Any:
    """Where the program lets PyTorch round fp32 operands, only fp64 is safe. tf32 holds narrower types exactly."""
    is_exact = operand_dtype(torch.float32) == "fp32" or (a.is_cuda and b.element_size() < 4)
    return a.float() @ b.float() if is_exact else (a.double() @ b.double()).float()


def _eight_bit_product(a: Any, b: Any, problem: Problem) -> Any:
    # What PyTorch's 8-bit products ask of their operands.
    quick = a.is_cuda and has_memory(a) and a.ndim == b.ndim == 2 and a.is_contiguous() and b.t().is_contiguous()
    quick = quick and not (problem.n % 16 or problem.k % 16 or a.data_ptr() % 16 or b.data_ptr() % 16)
    quick = quick and problem.m * problem.n * problem.k > 0 and not (a.requires_grad or b.requires_grad)
    if problem.dtype == "int8":
        return torch._int_mm(a, b) if quick and problem.m > 16 else (a.double() @ b.double()).long()
    if quick and problem.dtype == "e4m3" and torch.cuda.get_device_capability(a.device) >= _FP8_CAPABILITY:
        one = torch.ones((), dtype=torch.float32, device=a.device)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=problem.acc_dtype == FAST)
    return _in_full_precision(a, b)
