"""Linear layers with one input, run as one product. Their weights stay their own, and lie end to end in memory."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from tuner.runtime._fused import gemm
from tuner.runtime._request import Request


def merge(parameters: Sequence[Any]) -> None:
    """Moves the parameters into one allocation. Each stays the same object, with the same values."""
    if _are_adjacent(parameters):
        return
    with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
        parts = torch.cat(list(parameters)).split([len(parameter) for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data = part


def _are_adjacent(parts: Sequence[Any]) -> bool:
    storage = parts[0].untyped_storage()
    is_inside = parts[-1].data_ptr() + parts[-1].nbytes <= storage.data_ptr() + storage.nbytes()
    are_end_to_end = all(x.data_ptr() + x.nbytes == y.data_ptr() for x, y in pairwise(parts))
    return is_inside and are_end_to_end and all(part.is_contiguous() for part in parts)


def _joined(parts: Sequence[Any]) -> Any:
    """The addresses are checked on each call, since a program may replace a parameter at any time."""
    if len(parts) < 2:
        return parts[0] if parts else None
    if _are_adjacent(parts):
        return parts[0].as_strided((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].stride())
    text = "Fused weights have moved since the model was patched, so each call copies them. Patch it again."
    warnings.warn(text, RuntimeWarning, stacklevel=1)
    return torch.cat(list(parts))


def _run(
    x: Any,
    weights: list[Any],
    biases: list[Any],
    norm_weight: Any,
    norm_epsilon: float,
    activation: str | None,
    packing: str | None,
    table: int,
) -> Any:
    with torch.no_grad():
        request = Request(x, _joined(weights), _joined(biases), activation=activation, packing=packing)
        request.b = request.b if packing else request.b.t()
        request.norm_weight, request.norm_epsilon = norm_weight, norm_epsilon
        return gemm(table, request, None).contiguous()


def _fake(x: Any, weights: list[Any], *others: Any) -> Any:
    *_, activation, packing, _ = others
    b = weights[0] if packing else torch.cat(weights).t()
    return x.new_empty(Request(x, b, activation=activation, packing=packing).result_shape)


_op = torch.library.custom_op(
    "gemm_tuner::merged",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor[] weights, Tensor[] biases, Tensor norm_weight, float norm_epsilon, str? activation, "
    "str? packing, int table) -> Tensor",
)
_op.register_fake(_fake)


def normed_product(*arguments: Any) -> Any:
    """Takes the op's arguments. With `packing`, there is one weight, which is packed. It has no gradient."""
    return (_op if torch.compiler.is_compiling() else _run)(*arguments)
