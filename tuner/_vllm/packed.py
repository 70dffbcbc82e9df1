"""Takes over a layer of integer weights, from the tensors that vLLM has loaded and cut for this rank."""

import copy
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.utils import is_weights_pre_processed

from tuner._core.errors import InputError
from tuner._core.experts import with_gate
from tuner._core.quantisation.scheme import Scheme
from tuner._vllm import experts
from tuner._vllm.site import LeftAlone, Site
from tuner.runtime._quantised.linear import QuantisedLinear, product
from tuner.runtime._quantised.parts import Parts
from tuner.runtime._quantised.readers import read_codes

# By the class of vLLM's method, or of its scheme. A subclass may do more, so only these very names count.
_WRITERS = {
    **dict.fromkeys(("AutoGPTQLinearMethod", "AutoGPTQMoEMethod"), "gptq"),
    **dict.fromkeys(("AutoAWQMarlinLinearMethod", "AutoAWQLinearMethod", "AutoAWQMoEMethod"), "awq"),
    **dict.fromkeys(("CompressedTensorsWNA16", "CompressedTensorsWNA16MoEMethod"), "compressed-tensors"),
}
_PARTS = "qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_zero_point"


def scheme_of(layer: Any) -> Scheme | None:
    owner = layer.quant_method
    owner = layer.scheme if type(owner).__name__ == "CompressedTensorsLinearMethod" else owner
    if (writer := _WRITERS.get(type(owner).__name__)) is None:
        return None
    if writer == "compressed-tensors":
        bits, size, zero_points = owner.num_bits, owner.group_size, not owner.symmetric
    else:
        config = owner.quant_config
        bits, size, zero_points = config.weight_bits, config.group_size, writer == "awq"
    return Scheme(writer, "int4" if bits <= 4 else "int8", bits, max(size, 0), zero_points=zero_points)


def serve(site: Site, layer: Any) -> None:
    scheme = scheme_of(layer)
    assert scheme
    if is_weights_pre_processed() or direct_reload_enabled():
        raise LeftAlone("its weight is to be shared or reloaded in the layout of vLLM's kernel")
    if getattr(layer.quant_method, "input_quant", None):
        raise LeftAlone("vLLM quantises its activations")
    (_serve_experts if isinstance(layer, RoutedExperts) else _serve_linear)(site, layer, scheme)


def _serve_linear(site: Site, layer: Any, scheme: Scheme) -> None:
    shape = _shape(scheme, _tensors(layer, "", scheme))
    has_bias = getattr(layer, "bias", None) is not None and not getattr(layer, "skip_bias_add", False)
    # Only the first rank of a layer that is cut along K adds the bias.
    has_bias = has_bias and not (hasattr(layer, "reduce_results") and layer.tp_rank > 0)
    site.require_every_m(scheme.problem((1, *shape), site.dtype, "bias" if has_bias else "none"))
    (linear,) = _take_over(site, layer, scheme, [""])

    def apply(layer: Any, x: Any, bias: Any = None) -> Any:
        return product(linear, x, bias)

    layer.quant_method.apply = apply


def _serve_experts(site: Site, layer: Any, scheme: Scheme) -> None:
    gate, count, prefixes = experts.gate_of(site, layer), layer.local_num_experts, ["w13_", "w2_"]
    shapes = (_shape(scheme, _tensors(layer, prefix, scheme)) for prefix in prefixes)
    first, second = (scheme.problem((1, *shape), site.dtype, experts=count) for shape in shapes)
    if not (first := with_gate(first, gate)).is_gated:
        raise LeftAlone("no kernel fuses the gate at its size")
    for problem in (first, second):
        site.require_every_m(problem, layer.top_k)
    two = _take_over(site, layer, scheme, prefixes, count)

    def apply(layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> Any:
        return experts.run(x, topk_ids, topk_weights, count, gate, product, *two)

    layer.quant_method.apply = apply
    layer.quant_method.get_fused_moe_quant_config = lambda layer: None


def _take_over(site: Site, layer: Any, scheme: Scheme, prefixes: list[str], count: int = 0) -> list[QuantisedLinear]:
    """The method keeps its class, by whose name vLLM loads weights, and the layer its parameters, emptied."""
    try:
        modules = [_packed(site, layer, prefix, scheme, count) for prefix in prefixes]
    except InputError as error:
        raise LeftAlone(str(error).rstrip(".")) from None

    def empty(layer: Any) -> None:
        for parameter in _parameters(layer, prefixes):
            parameter.data = parameter.data.new_empty(0)

    def repack(layer: Any) -> None:
        """vLLM calls this after it has loaded new weights too. The addresses stay, since CUDA graphs hold them."""
        if any(parameter.numel() for parameter in _parameters(layer, prefixes)):
            for prefix, module in zip(prefixes, modules, strict=True):
                module.packed.copy_(_packed(site, layer, prefix, scheme, count).packed)
            empty(layer)

    empty(layer)
    layer.quant_method = copy.copy(layer.quant_method)
    layer.quant_method.process_weights_after_loading = repack
    return modules


def _parameters(layer: Any, prefixes: list[str]) -> list[Any]:
    return [getattr(layer, prefix + part) for prefix in prefixes for part in _PARTS if hasattr(layer, prefix + part)]


def _tensors(layer: Any, prefix: str, scheme: Scheme) -> dict[str, Any]:
    """vLLM takes only symmetric GPTQ, and may not have loaded its zero points."""
    parts = (part for part in _PARTS if (scheme.writer, part) != ("gptq", "qzeros"))
    return {part: getattr(layer, prefix + part).data for part in parts if hasattr(layer, prefix + part)}


def _shape(scheme: Scheme, tensors: dict[str, Any]) -> tuple[int, int]:
    """Returns N and K."""
    rows, columns = tensors["qweight" if "qweight" in tensors else "weight_packed"].shape[-2:]
    unpacked = {"gptq": (columns, rows * 32 // scheme.bits), "awq": (columns * 32 // scheme.bits, rows)}
    return unpacked.get(scheme.writer, (rows, columns * 32 // scheme.bits))


def _packed(site: Site, layer: Any, prefix: str, scheme: Scheme, count: int) -> QuantisedLinear:
    tensors = _tensors(layer, prefix, scheme)
    shape, device = _shape(scheme, tensors), next(iter(tensors.values())).device
    module = QuantisedLinear(site.table, scheme, shape, site.dtype, device, count)
    for expert in range(count or 1):
        own = {part: tensor[expert] if count else tensor for part, tensor in tensors.items()}
        if "weight_packed" in own:  # vLLM's is that of one part of a fused layer, before it was cut
            own["weight_shape"] = torch.tensor(shape)
        module.fill(expert * shape[0], read_codes(Parts(f"its {prefix}", own, device), scheme), "its weight")
    return module
