"""Runs a layer of experts on the rows that vLLM's router chose, and serves 16-bit experts at large Ms."""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from tuner._vllm.site import LeftAlone, Site
from tuner.runtime._dense_experts import Span, grouped_product, spans_of
from tuner.runtime._routing import through_experts

# By the name of vLLM's activation.
_GATES = {"SILU": "gated_silu", "GELU_TANH": "gated_gelu"}
# With fewer rows for each expert, vLLM's Triton kernel reads the weights as fast as ours, and gathers as it goes.
_LEAST_ROWS = 256


def gate_of(site: Site, layer: Any) -> str:
    """Returns the activation between the two products, if the layer is one that `run` computes."""
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if parallel.use_ep or parallel.dp_size > 1 or parallel.pcp_size > 1 or layer.expert_map is not None:
        raise LeftAlone("its experts or its tokens are spread over ranks")
    if site.config.lora_config:
        raise LeftAlone("LoRA runs inside vLLM's own experts")
    if layer.quant_method.is_monolithic or layer.quant_method.mk_can_overlap_shared_experts:
        raise LeftAlone("vLLM's kernel for it also routes, or runs the shared experts")
    is_plain = not (config.has_bias or layer.apply_router_weight_on_input or layer.swiglu_limit is not None)
    if not is_plain or layer.activation.name not in _GATES:
        raise LeftAlone("its experts are not two bare products around a SiLU or tanh GELU gate")
    return _GATES[layer.activation.name]


def run(x: Any, choices: Any, weights: Any, experts: int, gate: str, product: Callable[..., Any], *two: Any) -> Any:
    """`product` takes one of the two weights, the rows, the bias, the activation and the experts' counts."""

    def both(rows: Any, counts: Any) -> Any:
        return product(two[1], product(two[0], rows, None, gate, counts), None, None, counts)

    return through_experts(x, choices, weights, experts, both)


def serve_dense(site: Site, layer: Any) -> None:
    method = layer.quant_method
    if type(method) is not UnquantizedFusedMoEMethod:
        raise LeftAlone(f"the plugin does not take the place of {type(method).__name__}")
    if method.unquantized_backend.name != "TRITON":  # the others rearrange the weights
        raise LeftAlone(f"vLLM runs it on its {method.unquantized_backend.name} backend")
    gate, (experts, n, k) = gate_of(site, layer), layer.w13_weight.shape
    spans = spans_of(site.dispatcher.number, site.gpu, experts, n, k, n // 2, site.dtype, "nt", False, gate)
    if not any(_serves(span, span.last_m, experts) for span in spans):
        raise LeftAlone(f"the table has no winners for its {experts} experts at {_LEAST_ROWS} rows each or more")
    vllm_apply, product = method.apply, grouped_product(site.dispatcher.number, is_transposed=False)

    def apply(layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **shared: Any) -> Any:
        m = topk_ids.numel()
        if _serves(next((span for span in spans if m <= span.last_m), Span(m)), m, experts):
            return run(x, topk_ids, topk_weights, experts, gate, product, layer.w13_weight, layer.w2_weight)
        return vllm_apply(layer, x, topk_weights, topk_ids, **shared)

    method.apply = apply


def _serves(span: Span, m: int, experts: int) -> bool:
    return span.gate is not None and (span.is_forced or m >= _LEAST_ROWS * experts)
