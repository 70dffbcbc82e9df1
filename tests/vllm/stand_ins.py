"""Lets vLLM's Python run as it would on a Hopper GPU, without its compiled kernels. Import this before its layers.

Its models, loaders, methods, routers and choices of kernel are the real ones. Each kernel is PyTorch's equivalent.
"""

import sys
from unittest.mock import MagicMock

import torch
import vllm.platforms
from torch.nn import functional
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The name of each of vLLM's products that has run.
products = []


class Hopper(Platform):
    _enum, dist_backend = PlatformEnum.CUDA, "gloo"
    device_name, device_type, dispatch_key = DEVICE, DEVICE, DEVICE.upper()
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_, **__: "NVIDIA H200")
    get_device_total_memory = classmethod(lambda *_, **__: 1 << 37)
    num_compute_units = classmethod(lambda *_, **__: 132)
    support_static_graph_mode = classmethod(lambda _: True)
    get_attn_backend_cls = classmethod(lambda *_, **__: "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend")


def _spread(scale, shape):
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    for dimension, size in enumerate(shape):
        if scale.shape[dimension] not in (1, size):
            scale = scale.repeat_interleave(128, dimension).narrow(dimension, 0, size)
    return scale


class Ops:
    """vLLM may name any kernel, but call only those of `Kernels`."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        call = getattr(Kernels(), name, None if "support" in name else NotImplementedError(name))
        setattr(self, name, MagicMock(name=name, side_effect=call))
        return getattr(self, name)

    def __iter__(self):
        return iter(())


class Kernels:
    def machete_prepack_B(self, weight, *_):
        return weight

    def gptq_marlin_repack(self, weight, *_):
        return weight.new_zeros(())

    awq_marlin_repack = gptq_marlin_repack

    def cutlass_scaled_mm(self, out, a, b, scale_a, scale_b, bias):
        products.append("cutlass")
        scale_b = scale_b.view(1, -1) if scale_b.numel() == b.shape[1] else scale_b
        product = (a.float() * _spread(scale_a, a.shape)) @ (b.float() * _spread(scale_b, b.shape))
        out.copy_(product if bias is None else product + bias)

    def static_scaled_fp8_quant(self, out, x, scale, _):
        out.copy_((x.float() / scale).clamp(-448, 448))

    def per_token_group_fp8_quant(self, x, out, scales, size, *_):
        groups = x.float().unflatten(1, (-1, size))
        scales.copy_(groups.abs().amax(-1) / 448)
        out.copy_((groups / scales.unsqueeze(2)).flatten(1).clamp(-448, 448))

    def silu_and_mul_quant(self, out, x, scale):
        gate, up = x.chunk(2, -1)
        self.static_scaled_fp8_quant(out, functional.silu(gate) * up, scale, None)

    def silu_and_mul_per_block_quant(self, out, input, scales, group_size, **_):
        gate, up = input.chunk(2, -1)
        self.per_token_group_fp8_quant(functional.silu(gate) * up, out, scales, group_size)

    def vocab_parallel_embedding(self, out, tokens, weight, first, end, *_):
        is_here = (tokens >= first) & (tokens < end)
        out.copy_(weight[(tokens - first) * is_here] * is_here.unsqueeze(1))

    def dynamic_scaled_int8_quant(self, out, x, scales, _):
        scales.copy_(x.float().abs().amax(-1, keepdim=True) / 127)
        out.copy_((x / scales).round())

    def topk_softmax(self, weights, choices, _, logits, renormalises, *__):
        found = logits.float().softmax(-1).topk(choices.shape[1])
        weights.copy_(found.values / found.values.sum(-1, keepdim=True) if renormalises else found.values)
        choices.copy_(found.indices)


def _attention(self, query, key, value, *_, **__):
    q, k, v = (x.reshape(len(x), -1, self.head_size).transpose(0, 1) for x in (query, key, value))
    y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.impl.scale, enable_gqa=True)
    return y.transpose(0, 1).flatten(1)


def _triton_experts(self, layer, x, topk_weights, topk_ids, **_):
    products.append("triton")
    gate, up = torch.einsum("tk,tenk->ten", x, layer.w13_weight[topk_ids]).chunk(2, -1)
    y = torch.einsum("ten,tekn->tek", functional.silu(gate) * up, layer.w2_weight[topk_ids])
    return (y * topk_weights.unsqueeze(2)).sum(1).to(x.dtype)


def _install():
    vllm.platforms._current_platform = Hopper()
    for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules[name] = MagicMock()
    from vllm import _cpu_ops, _custom_ops  # noqa: F401  # they describe only the kernels that they find

    torch.ops._C = torch.ops._moe_C = Ops()
    if DEVICE == "cpu":
        torch.accelerator.empty_cache, torch.accelerator.max_memory_allocated = lambda: None, lambda: 0
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would look for the compiled kernels
    Attention.forward, UnquantizedFusedMoEMethod.forward = _attention, _triton_experts


_install()
