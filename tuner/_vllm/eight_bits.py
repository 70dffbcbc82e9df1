"""Serves the fp8 and int8 products that vLLM gives to CUTLASS. vLLM still quantises the activations."""

import functools
from dataclasses import replace
from typing import Any

import torch
from vllm import _custom_ops

from tuner._core.formats import SCALE_BLOCK
from tuner._core.problem import Problem, make_problem
from tuner._vllm.site import LeftAlone, Site
from tuner.runtime._dense_experts import measured_entry
from tuner.runtime._dispatch import DISPATCHERS
from tuner.runtime._fused import gemm
from tuner.runtime._patching import serving
from tuner.runtime._request import DTYPES, Request

_CUTLASS = _custom_ops.cutlass_scaled_mm
# The [K, N] and the type of each weight that is served.
_served: set[tuple[int, int, Any]] = set()


def install(number: int) -> None:
    def cutlass_scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: Any, bias: Any = None) -> Any:
        if (*b.shape, b.dtype) not in _served:
            return _CUTLASS(a, b, scale_a, scale_b, out_dtype, bias)
        y = torch.ops.gemm_tuner.vllm_scaled(a.view(-1, a.shape[-1]), b, scale_a, scale_b, out_dtype, bias, number)
        return y.view(*a.shape[:-1], y.shape[-1])

    _served.clear()
    _custom_ops.cutlass_scaled_mm = cutlass_scaled_mm


def runs_on_cutlass(layer: Any) -> bool:
    return _kernel_name(layer) is not None


def _kernel_name(layer: Any) -> str | None:
    """Each of vLLM's methods and schemes has its own name for the attribute that holds its kernel."""
    names = (type(x).__name__ for x in vars(getattr(layer, "scheme", None) or layer.quant_method).values())
    return next((name for name in names if name.startswith("Cutlass") and name.endswith("Kernel")), None)


def serve(site: Site, layer: Any) -> None:
    weight = getattr(layer, "weight", None)
    if weight is None or DTYPES.get(weight.dtype) not in ("e4m3", "int8") or not _is_symmetric(layer):
        raise LeftAlone(f"the plugin does not take the place of this {_kernel_name(layer)}")
    is_blocked = "Block" in (_kernel_name(layer) or "")
    k, n = weight.shape[::-1] if is_blocked else weight.shape
    kinds = [(x, has_bias) for x in (["block"] if is_blocked else ["row", "tensor"]) for has_bias in (False, True)]
    site.require_winner(*(_problem(n, k, DTYPES[weight.dtype], site.dtype, *kind) for kind in kinds))
    _served.add((k, n, weight.dtype))


def _is_symmetric(layer: Any) -> bool:
    """Activations with a zero point go to another of vLLM's products."""
    return getattr(layer, "azp_adj", None) is None


@functools.cache
def _problem(n: int, k: int, dtype: str, out_dtype: str, scaling: str, has_bias: bool) -> Problem:
    return make_problem((1, n, k), dtype, out_dtype=out_dtype, scaling=scaling, epilogue="bias" if has_bias else "none")


def _scaling(a: Any, b: Any, scale_a: Any, scale_b: Any) -> str | None:
    """Returns None for one scale beside a scale for each row, which would take a kernel to spread."""
    (m, k), n = a.shape, b.shape[1]
    if (scale_a.numel(), scale_b.numel()) == (1, 1):
        return "tensor"
    if (scale_a.numel(), scale_b.numel()) == (m, n):
        return "row"
    return "block" if scale_a.shape == (m, -(-k // SCALE_BLOCK)) and scale_b.numel() > 1 else None


@functools.lru_cache(maxsize=4096)
def _wins(number: int, gpu: int, m: int, *layer: Any) -> bool:
    return measured_entry(DISPATCHERS[number], gpu, replace(_problem(*layer), m=m)) is not None


def _scaled(a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: Any, bias: Any, table: int) -> Any:
    gpu, scaling = serving.gpu_of(a.device), _scaling(a, b, scale_a, scale_b)
    layer = b.shape[1], b.shape[0], DTYPES[b.dtype], DTYPES[out_dtype], scaling, bias is not None
    if gpu is None or scaling is None or not _wins(table, gpu, len(a), *layer):
        return _CUTLASS(a, b, scale_a, scale_b, out_dtype, bias)
    scale_b = scale_b.view(1, -1) if scaling == "row" else scale_b
    return gemm(table, Request(a, b, bias, a_scale=scale_a, b_scale=scale_b, out_dtype=out_dtype), None)


def _output(a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: Any, *_: object) -> Any:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


_library = torch.library.Library("gemm_tuner", "FRAGMENT")
_library.define(
    "vllm_scaled(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype, Tensor? bias, int table)"
    " -> Tensor",
    tags=torch.Tag.needs_fixed_stride_order,
)
_library.impl("vllm_scaled", _scaled, "CompositeExplicitAutograd")
torch.library.register_fake("gemm_tuner::vllm_scaled", _output, lib=_library)
