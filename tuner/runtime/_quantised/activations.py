"""Quantises a layer's input. On a GPU that is one kernel."""

from typing import Any

import torch
from torch.nn import functional

from tuner._core.formats import SCALE_BLOCK
from tuner.runtime._fusing import fused

_LEAST_SCALE = 1e-30  # for a row of zeros


def quantise(x: Any, dtype: Any, scaling: str, static_scale: Any) -> tuple[Any, Any]:
    """`x` is [M, K]. Returns its codes and their scales, as `Table.gemm` takes them."""
    if scaling == "block":
        function: Any = _by_block
    else:
        function = _by_row if static_scale is None else _by_tensor if scaling == "tensor" else _by_tensor_as_rows
    return fused(function, x, dtype, static_scale)  # type: ignore[no-any-return]


def _codes(x: Any, scales: Any, dtype: Any) -> Any:
    scaled = x.float() / scales
    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    return (scaled.round() if dtype == torch.int8 else scaled).clamp(limits.min, limits.max).to(dtype)


def _by_row(x: Any, dtype: Any, _: None) -> tuple[Any, Any]:
    largest = (torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)).max
    scales = (x.abs().amax(-1, keepdim=True).float() / largest).clamp(min=_LEAST_SCALE)
    return _codes(x, scales, dtype), scales


def _by_block(x: Any, dtype: Any, _: None) -> tuple[Any, Any]:
    """Kernels read the scales of one block of K together."""
    k = x.shape[1]
    codes, scales = _by_row(functional.pad(x, (0, -k % SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK)), dtype, None)
    return codes.flatten(1)[:, :k].contiguous(), scales.squeeze(2).t().contiguous().t()


def _by_tensor(x: Any, dtype: Any, scale: Any) -> tuple[Any, Any]:
    return _codes(x, scale, dtype), scale


def _by_tensor_as_rows(x: Any, dtype: Any, scale: Any) -> tuple[Any, Any]:
    return _codes(x, scale, dtype), scale.expand(x.shape[0], 1).contiguous()
