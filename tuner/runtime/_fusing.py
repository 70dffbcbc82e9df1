"""Has Inductor make one kernel of the small operations around a product, even in a program that is not compiled."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_compiled: dict[Callable[..., Any], Callable[..., Any]] = {}


def fused(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Calls the function, whose first argument is a tensor. It must change none of its arguments."""
    if torch.compiler.is_compiling() or not _is_worth_compiling(first):
        return function(first, *others)
    if function not in _compiled:
        _compiled[function] = torch.compile(function, dynamic=True)
    try:
        return _compiled[function](first, *others)
    except torch._dynamo.exc.BackendCompilerFailed as error:  # it needs Triton and a C compiler
        _warn_once(str(error).splitlines()[0])
        _compiled[function] = function
        return function(first, *others)


def _is_worth_compiling(x: Any) -> bool:
    return bool(x.is_cuda and not x.requires_grad)


@functools.cache
def _warn_once(cause: str) -> None:
    text = f"gemm-tuner runs the steps around its products as separate kernels, since Inductor failed: {cause}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)
