"""`Table.replay`: from NumPy arrays or PyTorch tensors to the bits of their product, and back."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tuner._core.errors import InputError
from tuner._core.formats import FP8, parse_dtype
from tuner._core.problem import Problem, make_problem
from tuner._core.support import why_unsupported
from tuner._deploy.lookup import Index
from tuner._deploy.machine import find_here
from tuner._replay.floats import Bits, bits_type
from tuner._replay.product import Replay, why_unmodelled
from tuner.runtime._operands import ALIGNMENT, Matrix
from tuner.runtime._weights import PackedWeight

# As PyTorch names them. NumPy has the same names, once ml_dtypes is imported.
_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "int32": "int32"}


class Options(NamedTuple):
    rows: Iterable[int] | None
    a_scale: Any
    b_scale: Any
    out_dtype: Any
    fast_accum: bool
    tf32: bool | None
    gpu: str | None


def replay(index: Index, a: Any, b: Any, options: Options) -> Any:
    problem, operands = _problem(a, b, options)
    card = index.card_named(options.gpu) if options.gpu else find_here(index, problem)[0]
    lookup = index.find(card, problem, operands)
    if (entry := lookup._entry) is None:
        raise InputError(f"The table has no entry for {problem}, so there is nothing to replay. {lookup.reason}")
    if entry.backend != "kernel":
        raise InputError(f"replay cannot model cuBLASLt, which runs {problem}. Export with --kernels-only.")
    if what := why_unmodelled(problem, entry.kernel, entry.arch):
        raise InputError(f"replay cannot model {what}.")
    if entry.arithmetic is None:
        raise InputError("The bundle has no probes of its kernel's instruction. Run tune numerics, and export again.")
    rows = range(problem.m) if options.rows is None else _rows(options.rows, problem.m)
    scale = np.float32(_scale(options.a_scale, "a_scale")) * np.float32(_scale(options.b_scale, "b_scale"))
    model = Replay(problem, entry.kernel, card.sm_count, entry.arithmetic)
    bits = model.bits(_bits(a)[rows], _bits(b).T, rows, range(problem.n), float(scale))
    if isinstance(a, np.ndarray):
        return bits.view(_numpy_type(problem.out_dtype))
    torch = sys.modules["torch"]
    return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(getattr(torch, _NAMES[problem.out_dtype]))


def _problem(a: Any, b: Any, options: Options) -> tuple[Problem, dict[str, int]]:
    if isinstance(b, PackedWeight):
        raise InputError("replay cannot model a packed weight.")
    kinds = np.ndarray, *([sys.modules["torch"].Tensor] if "torch" in sys.modules else [])
    if not any(isinstance(a, kind) and isinstance(b, kind) for kind in kinds):
        raise TypeError(f"a is a {type(a).__name__} and b a {type(b).__name__}. Give two of NumPy or of PyTorch.")
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(f"replay cannot model a batch: a is {list(a.shape)} and b {list(b.shape)}. Give two matrices.")
    if a.dtype != b.dtype:
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}. Give them one dtype.")
    if a.shape[1] != b.shape[0]:
        raise InputError(f"a is {list(a.shape)} and b is {list(b.shape)}. They must be [M, K] and [K, N].")
    left, right = _matrix(a), _matrix(b)
    if not ((in_a := left.storage("n")) and (in_b := right.storage("t"))):
        raise InputError("No kernel takes these strides. Make the rows or the columns of each operand contiguous.")
    dtype = parse_dtype(str(a.dtype))
    dtype = "tf32" if dtype == "fp32" and _is_tf32(a, options.tf32) else dtype
    is_scaled = options.a_scale is not None or options.b_scale is not None
    problem = make_problem(
        (left.rows, right.columns, left.columns),
        dtype,
        in_a[0] + in_b[0],
        out_dtype=options.out_dtype and str(getattr(options.out_dtype, "__name__", options.out_dtype)),
        scaling="tensor" if is_scaled else None,
        fast_accum=options.fast_accum,
    )
    if problem.out_dtype in FP8:
        raise InputError(f"replay cannot model an output in {problem.out_dtype}.")
    if reason := why_unsupported(replace(problem, m=1)):
        raise InputError(reason)
    return problem, {"lda": in_a[1], "ldb": in_b[1], "a": left.address, "b": right.address}


def _matrix(x: Any) -> Matrix:
    """An operand that is not on the GPU is taken to be aligned when it gets there."""
    if isinstance(x, np.ndarray):
        return Matrix(x.shape[0], x.shape[1], x.strides[0] // x.itemsize, x.strides[1] // x.itemsize, 0)
    return Matrix(x.shape[0], x.shape[1], x.stride(0), x.stride(1), x.data_ptr() % ALIGNMENT * x.is_cuda)


def _is_tf32(a: Any, given: bool | None) -> bool:
    if given is not None or isinstance(a, np.ndarray):
        return bool(given)
    from tuner.runtime._request import operand_dtype

    return operand_dtype(a.dtype) == "tf32"


def _rows(given: Iterable[int], m: int) -> list[int]:
    listed = np.asarray(
        given.tolist() if hasattr(given, "tolist") else list(given) if isinstance(given, Iterable) else 0
    )
    if listed.ndim != 1 or (listed.size and listed.dtype.kind not in "iu"):
        raise TypeError("rows must be a list of row numbers, such as [0, 7]. It takes no mask.")
    rows: list[int] = listed.tolist()
    if outside := [row for row in rows if not -m <= row < m]:
        raise InputError(f"rows has {outside[0]}, and a has {m} rows.")
    return [row % m for row in rows]


def _scale(scale: Any, name: str) -> float:
    if scale is None:
        return 1.0
    if np.prod(getattr(scale, "shape", ()), dtype=int) != 1:
        raise InputError(f"replay cannot model row or block scales: {name} is {list(scale.shape)}.")
    return float(scale.item() if hasattr(scale, "item") else scale)


def _bits(x: Any) -> Bits:
    if not isinstance(x, np.ndarray):
        torch = sys.modules["torch"]
        x = x.detach().cpu().view(getattr(torch, f"int{8 * x.element_size()}")).numpy()
    bits: Bits = x.view(f"u{x.itemsize}")
    return bits


def _numpy_type(dtype: str) -> np.dtype[Any]:
    """NumPy by itself has no bf16, so then the result is the bits."""
    return np.dtype(_NAMES[dtype]) if _NAMES[dtype] in np.sctypeDict else bits_type(dtype)
