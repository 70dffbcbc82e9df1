"""A request worked out by PyTorch's own operations, for a miss and for gradients."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tuner._formats import FP8, SCALE_BLOCK
from tuner._problem import Problem
from tuner.runtime._codes import unpack
from tuner.runtime._experts import by_expert
from tuner.runtime._request import Request

_ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "gated_silu": lambda x: functional.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}
_FP8_CAPABILITY = 8, 9


def composed(request: Request, problem: Problem) -> Any:
    if not problem.experts:
        return _rounded(_value(request, problem), request, problem)
    value = by_expert(request, problem, lambda one: _value(one, replace(problem, m=len(one.a), experts=0)))
    return _rounded(value, request, problem)


def _value(request: Request, problem: Problem) -> Any:
    value = _product(request, problem)
    if not problem.is_fused:
        return value
    value = value.float()
    if problem.scaling != "block" and request.a_scale is not None:
        value = value * request.a_scale.reshape((*request.a.shape[:-1], 1) if request.a_scale.numel() != 1 else ())
    if problem.scaling != "block" and request.b_scale is not None:
        value = value * request.b_scale.flatten()
    if request.alpha is not None:
        value = value * request.alpha
    if request.addend is not None and request.beta != 0:
        value = value.add(request.addend, alpha=1 if request.beta is None else request.beta)
    if request.bias is not None:
        value = value + request.bias
    return _ACTIVATIONS[request.activation](value)


def _rounded(value: Any, request: Request, problem: Problem) -> Any:
    dtype = request.result_dtype
    if problem.out_dtype not in FP8:
        return value.to(dtype)
    if request.amax is not None and value.numel():
        request.amax.copy_(torch.fmax(request.amax, value.detach().abs().nan_to_num(0, torch.inf).max()))
    if request.out_scale is not None:
        value = value * request.out_scale.reshape(())
    return value.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _product(request: Request, problem: Problem) -> Any:
    """With block scales applied, and no others."""
    a, b = request.a, unpack(request.b, problem.packing).t() if problem.is_packed else request.b
    if problem.scaling == "block":
        a_scale = request.a_scale.reshape(*a.shape[:-1], len(request.b_scale)).repeat_interleave(SCALE_BLOCK, -1)
        b_scale = request.b_scale.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
        return (a.float() * a_scale[..., : problem.k]) @ (b.float() * b_scale[: problem.k, : problem.n])
    if problem.element_bytes > 1 or problem.is_packed:
        return a @ b if a.dtype == b.dtype == request.result_dtype else a.float() @ b.float()
    # What PyTorch's 8-bit products ask of their operands.
    quick = a.is_cuda and a.ndim == b.ndim == 2 and a.is_contiguous() and b.t().is_contiguous() and problem.m > 0
    quick = quick and not (problem.n % 16 or problem.k % 16 or a.data_ptr() % 16 or b.data_ptr() % 16)
    quick = quick and problem.n * problem.k > 0 and not (a.requires_grad or b.requires_grad)
    if problem.dtype == "int8":
        return torch._int_mm(a, b) if quick and problem.m > 16 else (a.double() @ b.double()).long()
    if quick and problem.dtype == "e4m3" and torch.cuda.get_device_capability(a.device) >= _FP8_CAPABILITY:
        one = torch.ones((), dtype=torch.float32, device=a.device)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=request.fast_accum)
    return a.float() @ b.float()
