"""When a PyTorch tensor may go straight to a kernel, and the launch that takes it there."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tuner.runtime._dispatch import Route

_PLAIN = (Tensor, torch.nn.Parameter)
# What `torch.export` traces with.
_STAND_INS = (FakeTensor, FunctionalTensor)
_is_exporting = torch.compiler.is_exporting
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
# torch.cuda.current_stream builds a Python object, which costs more than the launch.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)


def is_ordinary(a: Any, b: Any) -> bool:
    """Whether the product can go straight to a kernel, with nothing in PyTorch needing to see it."""
    return not (
        _is_compiling()
        or not (_is_plain(a) and _is_plain(b))
        or (_is_grad_enabled() and (a.requires_grad or b.requires_grad))
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or _is_transformed()
    )


def are_ordinary_too(*others: Any) -> bool:
    """For a call's other tensors, once `is_ordinary` holds for its first. Any may be None."""
    for x in others:  # noqa: SIM110  # a generator would cost each call a microsecond
        if x is not None and (not _is_plain(x) or (x.requires_grad and _is_grad_enabled())):
            return False
    return True


def has_memory(x: Any) -> bool:
    """Returns False for the stand-ins with which a compiler traces, and for other subclasses."""
    return type(x) in _PLAIN


def _is_plain(x: Any) -> bool:
    return type(x) in _PLAIN and x.layout == torch.strided


def _is_transformed() -> bool:
    """Whether vmap or forward-mode differentiation is active. The op has no rules for those."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def is_foreign(a: Any, b: Any) -> bool:
    """Sparse tensors, and subclasses such as sharded or quantised ones, bring their own product."""
    if _is_exporting() and all(isinstance(x, _STAND_INS) and x.layout == torch.strided for x in (a, b)):
        return False
    return not (_is_plain(a) and _is_plain(b)) or (not _is_compiling() and _is_transformed())


def is_writable_by_matmul(out: Any) -> bool:
    """Whether `torch.matmul` writes straight into it. It warns of a vector, and refuses some strides."""
    return bool(out.ndim > 1 and out.is_contiguous())


def autocast_dtype(x: Any) -> Any:
    """The type in which autocast runs products on this tensor's device, or None if it is off there."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def cast(x: Any, dtype: Any) -> Any:
    """Converts what autocast would, which is a tensor of 16-bit or 32-bit floats. Either argument may be None."""
    eligible = dtype is not None and isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return x.to(dtype) if eligible else x


def launch(route: Route, c: Any, **values: int) -> None:
    """`values` has the addresses of `a` and `b`, and any other argument that the problem uses."""
    # The caching allocator keeps a workspace to its stream, and to its graph under capture.
    workspace = c.new_empty(route.workspace_bytes, dtype=torch.uint8) if route.workspace_bytes else None
    values["c"], values["workspace"] = c.data_ptr(), 0 if workspace is None else workspace.data_ptr()
    route.enqueue(values, _current_stream(c.get_device()))
