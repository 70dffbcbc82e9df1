"""The arguments of `Table.gemm`, as PyTorch tensors: what they ask for, and whether they agree."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from tuner._core.activations import ACTIVATIONS
from tuner._core.arguments import ARGUMENTS
from tuner._core.errors import InputError
from tuner._core.formats import FP8, RMS_NORM, SCALE_BLOCK, parse_dtype
from tuner._core.packing import Packing
from tuner._core.problem import Problem, make_problem
from tuner._core.support import why_unsupported

DTYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
    torch.int32: "int32",
}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}


def operand_dtype(dtype: Any) -> str | None:
    """float32 is tf32 where PyTorch's own products would be."""
    if dtype is not torch.float32:
        return None if dtype is torch.int32 else DTYPES.get(dtype)
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return "tf32" if (settings.allow_tf32 if precision is None else precision == "tf32") else "fp32"


def dtype_named(dtype: Any, argument: str = "out_dtype") -> Any:
    """A torch.dtype, from one or from a name such as `e4m3`."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    try:
        return TORCH_DTYPES[parse_dtype(str(dtype))]
    except (InputError, KeyError):
        raise TypeError(f"{argument} is {dtype!r:.40}. Use one of {', '.join(TORCH_DTYPES)}.") from None


@dataclass
class Request:
    """The arguments of one call. For a packed weight, `b` is its bytes and `packing` describes it.

    It is no named tuple, since `torch.compile` cannot trace the properties of one in PyTorch 2.8 or earlier.
    """

    a: Any
    b: Any
    bias: Any = None
    addend: Any = None
    a_scale: Any = None
    b_scale: Any = None
    out_scale: Any = None
    amax: Any = None
    expert_rows: Any = None
    alpha: float | None = None
    beta: float | None = None
    activation: str | None = None
    out_dtype: Any = None
    fast_accum: bool = False
    packing: str | None = None
    norm_weight: Any = None
    norm_epsilon: float | None = None

    @property
    def arguments(self) -> list[Any]:
        return [getattr(self, name) for name in _ARGUMENTS]

    @property
    def tensors(self) -> list[Any]:
        return [getattr(self, name) for name in _TENSORS]

    @property
    def terms(self) -> list[str]:
        given = {"alpha": self.alpha, "beta": self.addend, "bias": self.bias, self.activation or "": self.activation}
        return [term for term, value in given.items() if value is not None]

    @property
    def is_scaled(self) -> bool:
        return self.a_scale is not None or self.b_scale is not None

    @property
    def packed_dtype(self) -> Any:
        """The type of the activations for which `b` was packed."""
        return self.packing and TORCH_DTYPES[self.packing.split()[2]]

    @property
    def b_shape(self) -> tuple[int, ...]:
        if self.packing is None:
            return tuple(self.b.shape)
        n, k = self.packing.split()[:2]
        if self.expert_rows is None:
            return int(k), int(n)
        experts = self.expert_rows.numel()
        return experts, int(k), int(n) // max(experts, 1)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.a.shape[:-1], self.b_shape[-1] // (2 if self.activation in _GATED else 1)

    @property
    def result_dtype(self) -> Any:
        if self.out_dtype is not None or self.a.element_size() > 1:
            return self.out_dtype or self.a.dtype
        exact = self.a.dtype == torch.int8 and not (self.is_scaled or self.terms or self.packing)
        return torch.int32 if exact else torch.bfloat16


_ARGUMENTS = [field.name for field in fields(Request)]
# The type of each in an op. A `Scalar` may come from a dynamic size, where a `float` would need a graph for each value.
_SCHEMA_TYPES = {
    **dict.fromkeys(("a", "b"), "Tensor"),
    **{name: "Tensor?" if argument.is_address else "Scalar?" for name, argument in ARGUMENTS.items()},
    **{"activation": "str?", "out_dtype": "ScalarType?", "fast_accum": "bool", "packing": "str?"},
}
_TENSORS = [name for name in _ARGUMENTS if _SCHEMA_TYPES[name].startswith("Tensor")]
# Where an op takes its table's number. What follows has defaults, so that graphs which were saved without it load.
TABLE_AT = _ARGUMENTS.index("norm_weight")
_GATED = tuple(name for name, row in ACTIVATIONS.items() if row.is_gated)


def schema(*, has_table: bool, **changes: str) -> str:
    """Returns a request's arguments as PyTorch declares an op's. `changes` gives some of them another type."""
    declared = [f"{(_SCHEMA_TYPES | changes)[name]} {name}" for name in _ARGUMENTS]
    return ", ".join([*declared[:TABLE_AT], *["int table"] * has_table, *(f"{x}=None" for x in declared[TABLE_AT:])])


def other_readings(request: Request, problem: Problem) -> list[Problem]:
    """The problems beside `describe`'s that the request is too. At M=1, for one, a row's scale is also a tensor's."""
    others = [replace(problem, scaling=name) for name in _scalings(request, problem)[1:]] if request.is_scaled else []
    return [other for other in others if not why_unsupported(other)]


def describe(request: Request) -> Problem:
    """Returns the request's problem, with the layout `nt` whatever the strides.

    Raises TypeError or ValueError unless the arguments agree.
    """
    a, b = request.a, request.b
    for name, value in zip(_TENSORS, request.tensors, strict=True):
        if value is None and name not in ("a", "b"):
            continue
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}. Give a tensor.")
        if value.device != a.device:
            raise ValueError(f"a is on {a.device} and {name} is on {value.device}. Put them on one device.")
    dtype, out_dtype = operand_dtype(a.dtype), DTYPES.get(request.result_dtype)
    packing = Packing.from_spelling(request.packing) if request.packing else None
    if packing and dtype != packing.dtype:
        raise TypeError(f"a is {a.dtype}, and the weight was packed for {packing.dtype}. Pack it with a's dtype.")
    if not packing and a.dtype != b.dtype:
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}. Give them one dtype.")
    if dtype is None or out_dtype is None:
        known = ", ".join(map(str, DTYPES))
        raise TypeError(f"gemm does not turn {a.dtype} into {request.result_dtype}. Its types are {known}.")
    _check_shapes(request)
    batched = a.ndim == b.ndim == 3
    if request.activation not in (None, *ACTIVATIONS):
        raise ValueError(f"The activation {request.activation!r} is not known. Use one of {', '.join(ACTIVATIONS)}.")
    sizes = math.prod(a.shape[batched:-1]), request.b_shape[-1], request.b_shape[-2]
    problem = make_problem(
        sizes,
        dtype,
        out_dtype=out_dtype,
        epilogue="+".join(request.terms),
        batch=len(a) if batched else 1,
        scaling="tensor" if request.is_scaled else None,
        fast_accum=request.fast_accum,
        weights=packing.weights if packing else "dense",
        experts=0 if request.expert_rows is None else request.b_shape[0],
        prologue="none" if request.norm_weight is None else RMS_NORM,
    )
    problem = replace(problem, group_size=packing.group_size, zero_points=packing.zero_points) if packing else problem
    problem = replace(problem, scaling=_scalings(request, problem)[0]) if request.is_scaled else problem
    if problem.is_gated and problem.n % 2:
        raise ValueError(f"{problem.activation} needs as many gate columns as up columns, and b has {problem.n}.")
    # PyTorch serves the sizes that no kernel takes.
    usual: dict[str, Any] = {
        "n": SCALE_BLOCK,
        "k": SCALE_BLOCK,
        "batch": min(problem.batch, 2),
        "experts": min(problem.experts, 2),
    }
    if reason := why_unsupported(replace(problem, **usual)):
        raise ValueError(reason)
    _check_sides(request, problem)
    return problem


def _check_shapes(request: Request) -> None:
    a, b, counts = list(request.a.shape), list(request.b_shape), request.expert_rows
    if counts is not None:
        if counts.dtype != torch.int32:
            raise TypeError(f"expert_rows is {counts.dtype}. It must be torch.int32.")
        if request.packing and (rows := Packing.from_spelling(request.packing).n) != b[0] * b[2]:
            raise ValueError(f"The packed weight has {rows} rows, which {b[0]} experts cannot share equally.")
        if (len(a), len(b)) != (2, 3) or a[1] != b[1] or list(counts.shape) != b[:1] or not b[0]:
            shapes = f"a is {a}, b is {b} and expert_rows is {list(counts.shape)}"
            raise ValueError(f"{shapes}. They must be [M, K], [E, K, N] and [E], with at least one expert.")
    elif request.packing and a[-1:] != b[:1]:
        raise ValueError(f"a is {a} and the packed weight is {b[::-1]}. They must be [..., K] and [N, K].")
    elif not ((len(a) == len(b) == 3 and a[0] == b[0]) or (a and len(b) == 2)) or a[-1] != b[-2]:
        raise ValueError(f"a is {a} and b is {b}. They must be [..., K] and [K, N], or [B, M, K] and [B, K, N].")


def _scalings(request: Request, problem: Problem) -> list[str]:
    """Returns each scaling that the scales' shapes fit, simplest first.

    A single scale, or none, can stand beside one for each row.
    """
    scales = request.a_scale, request.b_scale
    for name, scale in zip(("a_scale", "b_scale"), scales, strict=True):
        if scale is not None and scale.dtype != torch.float32:
            raise TypeError(f"{name} is {scale.dtype}. Scales are torch.float32.")
    a_shape, b_shape = (() if scale is None else tuple(scale.shape) for scale in scales)
    if request.b_scale is not None and problem.is_packed:
        raise ValueError("A packed weight holds its own scales. Leave out b_scale.")
    if request.b_scale is not None and problem.experts:
        if b_shape[:1] != (problem.experts,):
            raise ValueError(f"b_scale is {list(b_shape)}. Each of the {problem.experts} experts needs its own.")
        b_shape = b_shape[1:]
    rows, (m, n) = tuple(request.a.shape[:-1]), (problem.m, problem.n)
    a_single, b_single = (math.prod(shape) == 1 for shape in (a_shape, b_shape))
    a_rows = a_shape in ((m,), (m, 1), (*rows, 1)) or (a_single and m == 1)
    b_rows = b_shape in ((n,), (1, n))
    a_blocks, b_blocks = replace(problem, scaling="block").scale_shapes
    fits = {
        "tensor": a_single and b_single,
        "row": (a_rows or b_rows) and (a_rows or a_single) and (b_rows or b_single),
        "block": a_shape in (a_blocks, (*rows, a_blocks[1])) and b_shape == b_blocks,
    }
    if found := [name for name, fit in fits.items() if fit]:
        return found
    if problem.is_packed:
        raise ValueError(f"a_scale is {list(a_shape)}. With a packed weight, give one value or {[m, 1]}.")
    raise ValueError(
        f"a_scale is {list(a_shape)} and {'each ' * bool(problem.experts)}b_scale is {list(b_shape)}. "
        f"Give one value each; or {[m, 1]} and {[1, n]} "
        f"for rows; or {list(a_blocks)} and {list(b_blocks)} for blocks, transposing a weight's scales as you do it."
    )


def _check_sides(request: Request, problem: Problem) -> None:
    side = TORCH_DTYPES[problem.side_dtype]
    bias_shape = (problem.experts, problem.n) if problem.experts else (problem.n,)
    for name, tensor, shape in (("bias", request.bias, bias_shape), ("addend", request.addend, request.result_shape)):
        if tensor is not None and tensor.dtype != side:
            raise TypeError(f"{name} is {tensor.dtype}. With a {request.result_dtype} output it must be {side}.")
        if tensor is not None and tuple(tensor.shape) != shape:
            raise ValueError(f"{name} is {list(tensor.shape)}. It must be {list(shape)}.")
    if (request.norm_weight is None) != (request.norm_epsilon is None):
        raise ValueError("An RMS norm has a norm_weight and a norm_epsilon. Give both, or neither.")
    if problem.has_prologue and request.norm_weight.dtype != request.a.dtype:
        raise TypeError(f"norm_weight is {request.norm_weight.dtype}. It must be {request.a.dtype}, as a is.")
    if problem.has_prologue and tuple(request.norm_weight.shape) != (problem.k,):
        raise ValueError(f"norm_weight is {list(request.norm_weight.shape)}. It must be [{problem.k}].")
    if request.beta is not None and request.addend is None:
        raise ValueError("beta multiplies the addend, and none was given. Pass addend, or leave out beta.")
    for name, tensor in (("out_scale", request.out_scale), ("amax", request.amax)):
        if tensor is not None and problem.out_dtype not in FP8:
            raise ValueError(f"{name} goes with an fp8 output, and this is {request.result_dtype}. Set out_dtype.")
        if tensor is not None and (tensor.dtype != torch.float32 or tensor.numel() != 1):
            raise ValueError(f"{name} is {tensor.dtype} of shape {list(tensor.shape)}. It must be one torch.float32.")
