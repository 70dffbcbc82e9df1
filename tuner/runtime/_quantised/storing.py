"""Turns a matrix's codes into the tensors that kernels read."""

from typing import Any

import torch
from torch.nn import functional

from tuner._core.formats import SCALE_BLOCK, SPARSE, WEIGHTS
from tuner._core.hardware import ceil_div
from tuner._core.packing import HEADER_BYTES, Packing
from tuner._core.problem import Problem
from tuner._core.quantisation.scheme import Scheme
from tuner.runtime._codes import blank, copy_rows
from tuner.runtime._fp4 import pack_floats
from tuner.runtime._packer import pack_codes, pack_sparse
from tuner.runtime._quantised.parts import Codes
from tuner.runtime._request import TORCH_DTYPES


class Unjoinable(Exception):
    """Matrices that are each sound cannot run as one product. Its text is the reason."""


def blank_buffers(problem: Problem, scheme: Scheme, device: Any) -> dict[str, Any]:
    """Floats are held as integers of their size, which `Module.to` does not convert. docs/checkpoints.md has these."""
    rows = (problem.experts or 1) * problem.n
    buffers = dict.fromkeys(("packed", "codes", "scales", "input_scale", "order"))
    if problem.is_packed:
        buffers["packed"] = blank(problem.packing, device)
    else:
        blocks = (problem.experts or 1) * ceil_div(problem.n, SCALE_BLOCK), ceil_div(problem.k, SCALE_BLOCK)
        shape = {"tensor": (1, 1), "row": (rows, 1), "block": blocks}[problem.scaling]
        buffers["codes"] = torch.zeros(rows, problem.k, dtype=torch.uint8, device=device)
        buffers["scales"] = torch.zeros(shape, dtype=torch.int32, device=device)
    if scheme.is_static:
        buffers["input_scale"] = torch.zeros(1, dtype=torch.int32, device=device)
    return buffers


def store(buffers: dict[str, Any], problem: Problem, scheme: Scheme, first_row: int, codes: Codes) -> None:
    """Fills some of the rows, which count through all the experts. Call it for each matrix in turn."""
    n = codes.shape[0]
    rows = slice(first_row, first_row + n)
    if problem.is_packed:
        data = _packed(codes, problem, scheme)
        copy_rows(buffers["packed"], problem.packing, rows, data, packing_of(data))
    else:
        buffers["codes"][rows] = codes.values.view(torch.uint8)
        scales = buffers["scales"].view(torch.float32)
        if problem.scaling != "block":
            scales[rows] = codes.scales
        elif n % SCALE_BLOCK and n != problem.n:
            raise Unjoinable(f"its parts are not whole blocks of {SCALE_BLOCK} rows")
        else:
            first = first_row // n * len(codes.scales)
            scales[first : first + len(codes.scales)] = codes.scales
    if scheme.is_static:
        buffers["input_scale"].view(torch.float32).copy_(codes.input_scale)
    _store_order(buffers, problem, first_row, codes)


def packing_of(data: Any) -> Packing:
    return Packing.from_header(bytes(data[:HEADER_BYTES].tolist()))


def _store_order(buffers: dict[str, Any], problem: Problem, first_row: int, codes: Codes) -> None:
    if codes.order is None and buffers["order"] is None:
        return
    columns = torch.arange(codes.shape[1], dtype=torch.int32, device=codes.values.device)
    order = columns if codes.order is None else codes.order.int()
    if buffers["order"] is None:
        buffers["order"] = columns.repeat(problem.experts or 1, 1)
    expert, row = divmod(first_row, problem.n)
    if row and not torch.equal(buffers["order"][expert], order):
        raise Unjoinable("its parts reorder their input differently")
    buffers["order"][expert] = order


def _padded(values: Any, width: int, fill: int = 0) -> Any:
    if values.element_size() == 1 and values.is_floating_point():
        return _padded(values.view(torch.uint8), width, fill).view(values.dtype)
    return functional.pad(values, (0, width - values.shape[1]), value=fill) if width > values.shape[1] else values


def _packed(codes: Codes, problem: Problem, scheme: Scheme) -> Any:
    dtype, k, size = TORCH_DTYPES[problem.dtype], problem.k, problem.group_size
    if problem.weights == SPARSE:
        return pack_sparse(_padded(codes.values.to(dtype), k))
    if problem.is_fp4:
        return pack_floats(_padded(codes.values, k // 2), _padded(codes.scales, k // size), codes.factor, dtype)
    n, device = codes.shape[0], codes.values.device
    rows = torch.arange(n, device=device) // (scheme.group_rows if len(codes.scales) > 1 else n)
    groups = torch.arange(0, k, size, device=device) // (scheme.group_size or k)
    scales, zeros = (None if x is None else x[rows][:, groups] for x in (codes.scales, codes.zeros))
    return pack_codes(_padded(codes.values, k), scales, zeros, WEIGHTS[problem.weights].code_bits, size, dtype)
