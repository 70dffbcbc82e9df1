"""A grouped request worked out by PyTorch's own operations."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from tuner._core.formats import DENSE
from tuner._core.problem import Problem
from tuner.runtime._codes import factors_of, unpack
from tuner.runtime._request import Request
from tuner.runtime._tensors import has_memory

_GROUPED_CAPABILITY = 9, 0  # elsewhere PyTorch's grouped product may wait for the device


def by_expert(request: Request, problem: Problem, value_of: Callable[[Request, Problem], Any]) -> Any:
    """`value_of` gives one expert's value. Sizes are cut to fit as a kernel cuts them, and spare rows are zeros."""
    a, b = request.a, request.b
    layer = replace(problem, experts=0, weights=DENSE, group_size=0, zero_points=False)
    layer = replace(layer, scaling="row") if problem.has_row_factors else layer

    def dense(expert: int, rows: slice) -> Any:
        one = _of_expert(request, problem, expert, rows)
        return value_of(one, replace(layer, m=one.a.shape[0]))

    ends = request.expert_rows.clamp(min=0).cumsum(0).clamp(max=problem.m)
    rows = torch.arange(problem.m, device=a.device).unsqueeze(1)
    if has_memory(a) and _has_grouped_product(request, problem):
        return torch._grouped_mm(a, b, ends.int()).masked_fill_(rows >= ends[-1], 0)
    if has_memory(a) and not (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        stops = ends.tolist()
        parts = [dense(e, slice(*span)) for e, span in enumerate(pairwise([0, *stops])) if e == 0 or span[0] < span[1]]
        return torch.cat([*parts, parts[0].new_zeros(problem.m - stops[-1], problem.out_n)])
    # A graph cannot read the sizes, so every expert is given every row.
    value = 0
    for expert in reversed(range(problem.experts)):
        value = torch.where(rows < ends[expert], dense(expert, slice(None)), value)
    return value


def _has_grouped_product(request: Request, problem: Problem) -> bool:
    a, b = request.a, request.b
    plain = (problem.dtype, problem.out_dtype) == ("bf16", "bf16") and not (problem.is_fused or problem.is_packed)
    dense = a.is_contiguous() and (b.is_contiguous() or b.mT.is_contiguous()) and a.numel() * b.numel() > 0
    aligned = not (problem.n % 8 or problem.k % 8 or a.data_ptr() % 16 or b.data_ptr() % 16)
    takes = plain and dense and aligned and problem.experts < 1024 and not (a.requires_grad or b.requires_grad)
    usable = a.is_cuda and hasattr(torch, "_grouped_mm")
    return bool(takes and usable and torch.cuda.get_device_capability(a.device) == _GROUPED_CAPABILITY)


def _of_expert(request: Request, problem: Problem, expert: int, rows: slice) -> Request:
    def part(tensor: Any, index: int | slice) -> Any:
        return None if tensor is None else tensor[index]

    a_scale = request.a_scale
    if problem.is_packed:
        own, packing = slice(expert * problem.n, (expert + 1) * problem.n), problem.packing
        b = unpack(request.b, packing, own, with_factors=False).t()
        b_scale = factors_of(request.b, packing)[own] if problem.has_row_factors else None
    else:
        b, b_scale = request.b[expert], part(request.b_scale, expert)
    return replace(
        request,
        a=request.a[rows],
        b=b,
        bias=part(request.bias, expert),
        addend=part(request.addend, rows),
        a_scale=part(a_scale, rows) if a_scale is not None and a_scale.shape[:1] == request.a.shape[:1] else a_scale,
        b_scale=b_scale,
        expert_rows=None,
        packing=None,
    )
