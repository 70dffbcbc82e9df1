"""Keeps the table's op in a graph that `torch.export` traces."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tuner.runtime import _torch
from tuner.runtime._dispatch import DISPATCHERS
from tuner.runtime._request import operand_dtype


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_any_export() -> bool:
    """Dynamo runs this. If it traced PyTorch's function, some versions would answer yes under `torch.compile` too."""
    return bool(torch.compiler.is_exporting())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """ONNX has no such op as ours, so its exporter does not count."""
    return bool(is_any_export() and not torch.onnx.is_in_onnx_export())


class KeepingTunedOps(TorchFunctionMode):  # type: ignore[misc]
    """An exported graph may run on any card and at any M, so a linear layer gets the op if it has a kernel for one."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.linear and not kwargs and args[1].ndim == 2:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if _has_kernel(self.number, int(weight.shape[0]), int(weight.shape[1]), weight.dtype):
                return _torch.linear(self.number, x, weight, bias)
        return function(*args, **(kwargs or {}))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernel(number: int, n: int, k: int, dtype: Any) -> bool:
    listings = DISPATCHERS[number].index.listings_of(n, k)
    return any(x.problem.dtype == operand_dtype(dtype) and x.open().backend == "kernel" for x in listings)
