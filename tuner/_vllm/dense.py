"""Serves a 16-bit linear layer at the Ms where a kernel won. At the others it runs the product that vLLM would."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cuda_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import tuner.runtime._patching.inductor  # noqa: F401  # defines the op
from tuner._core.problem import make_problem
from tuner._vllm.site import LeftAlone, Site
from tuner.runtime._request import DTYPES


def serve(site: Site, layer: Any) -> None:
    """vLLM compiles one graph for every M, so the op looks its M up when it runs, or is captured."""
    method, number = layer.quant_method, site.dispatcher.number
    if type(method) not in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        raise LeftAlone(f"the plugin does not take the place of {type(getattr(layer, 'scheme', method)).__name__}")
    is_usual = getattr(method, "_gemm_impl", cuda_unquantized_gemm) is cuda_unquantized_gemm
    if not is_usual or getattr(layer, "use_skinny_gemm", False) or _has_own_forward(layer):
        raise LeftAlone("vLLM has a kernel of its own for it, which ours was not raced against")
    if layer.weight.ndim != 2 or DTYPES.get(layer.weight.dtype) != site.dtype:
        raise LeftAlone("its weight is not a matrix of the model's type")
    n, k = layer.weight.shape
    bare = make_problem((1, n, k), site.dtype)
    site.require_winner(*[replace(bare, epilogue="bias")] * (getattr(layer, "bias", None) is not None), bare)

    def apply(layer: Any, x: Any, bias: Any = None) -> Any:
        y = torch.ops.gemm_tuner.product(x.reshape(-1, x.shape[-1]), layer.weight.t(), bias, number)
        return y.view(*x.shape[:-1], y.shape[-1])

    method.apply = apply


def _has_own_forward(layer: Any) -> bool:
    """A router's gate, for one, chooses among several kernels."""
    return isinstance(layer, LinearBase) and type(layer).forward.__module__ != LinearBase.__module__
