"""Reads the operands of PyTorch's `mm`, `addmm` and `bmm` as a problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tuner._core.plan import STRIDES
from tuner._core.problem import Problem, make_problem
from tuner._core.support import why_unsupported
from tuner.runtime._operands import ALIGNMENT, Matrix
from tuner.runtime._request import operand_dtype

FLOAT_DTYPES = torch.bfloat16, torch.float16, torch.float32


class Operand(NamedTuple):
    """What matters of a tensor, whether it is real or a compiler's stand-in. `offset` is the address modulo 256."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: Any
    device: Any
    offset: int = 0


class Product(NamedTuple):
    """`operands` has the leading dimensions, strides and offsets, by their names in a plan."""

    problem: Problem
    operands: dict[str, int]


def key_of(a: Any, b: Any, bias: Any) -> tuple[Any, ...]:
    """Returns the fields of three operands, and then all else that decides their problem. Every call works this out."""
    dtype = a.dtype
    return (
        (a.shape, a.stride(), dtype, a.get_device(), a.data_ptr() % ALIGNMENT),
        (b.shape, b.stride(), b.dtype, b.get_device(), b.data_ptr() % ALIGNMENT),
        None
        if bias is None
        else (bias.shape, bias.stride(), bias.dtype, bias.get_device(), bias.data_ptr() % ALIGNMENT),
        dtype is torch.float32 and operand_dtype(dtype),
    )


def operands_of(key: tuple[Any, ...]) -> tuple[Operand, Operand, Operand | None]:
    a, b, bias, _ = key
    return Operand(*a), Operand(*b), bias and Operand(*bias)


def read_product(a: Operand, b: Operand, bias: Operand | None) -> Product | str:
    """Returns the reason if no kernel could take them. That includes mistakes, which are PyTorch's to report."""
    others = [b] if bias is None else [b, bias]
    if any((other.dtype, other.device) != (a.dtype, a.device) for other in others):
        return "the operands differ in type or device"
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        return "the operands' shapes do not match"
    if a.dtype not in FLOAT_DTYPES:
        return f"no kernel takes {a.dtype}"
    (*batch, m, k), n = a.shape, b.shape[-1]
    if 0 in (*batch, m, n, k):
        return "it is empty"
    if bias is not None and (tuple(bias.shape), tuple(bias.strides)) != ((n,), (1,)):
        return "it adds something other than a bias"
    in_a, in_b = Matrix(m, k, *a.strides[-2:], 0).storage("n"), Matrix(k, n, *b.strides[-2:], 0).storage("t")  # type: ignore[call-arg]
    if not (in_a and in_b):
        return "no kernel reads these strides"
    if batch and batch[0] > 1 and 0 in (a.strides[0], b.strides[0]):
        return "its batch shares one operand, which no entry is timed for"
    kind: dict[str, Any] = {"epilogue": "none" if bias is None else "bias", "batch": batch[0] if batch else 1}
    problem = make_problem((m, n, k), operand_dtype(a.dtype) or "", in_a[0] + in_b[0], **kind)
    if why_unsupported(problem):
        return "no kernel takes this size"
    operands = {"lda": in_a[1], "ldb": in_b[1], "ldc": n, "a": a.offset, "b": b.offset, "c": 0}
    operands |= dict(zip(STRIDES, (a.strides[0], b.strides[0]), strict=False)) if problem.batch > 1 else {}
    return Product(problem, operands | ({} if bias is None else {"bias": bias.offset}))
