"""Has each format's own library quantise a model, save it, and dequantise what it saved.

A writer takes the folder of a plain model and the folder to fill. It returns the library's weight for each quantised
layer, by its name in the checkpoint.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

Weights: TypeAlias = dict[str, torch.Tensor]


def _samples(model: Any) -> list[dict[str, torch.Tensor]]:
    ids = torch.randint(3, model.config.vocab_size, (4, 1, 128), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]


def _linears(model: Any) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}


def _describe(folder: Path, quantisation: dict[str, Any]) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}, indent=1))


def gptqmodel(source: Path, folder: Path, **settings: Any) -> Weights:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    model.quantize([{key: x[0] for key, x in row.items()} for row in _samples(model)], backend=BACKEND.TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: x.dequantize_weight().t() for name, x in loaded.named_modules() if hasattr(x, "qweight")}


def autoawq(source: Path, folder: Path) -> Weights:
    """AutoAWQ's search for scales needs an older Transformers, so this uses its rounding and packing alone."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16), {}
    quantiser = AwqQuantizer.__new__(AwqQuantizer)
    quantiser.w_bit, quantiser.group_size, quantiser.zero_point = 4, 64, True
    for name, linear in _linears(model).items():
        linear.weight.data, scales, zeros = quantiser.pseudo_quantize_tensor(linear.weight.data)
        layer = WQLinear_GEMM.from_linear(linear, 4, 64, False, scales.t().contiguous(), zeros.t().contiguous())
        model.set_submodule(name, layer)
        weights[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).t()
    model.save_pretrained(folder)
    _describe(folder, {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"})
    return weights


def llm_compressor(source: Path, folder: Path, preset: str, **changes: Any) -> Weights:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoTokenizer

    model, scheme = AutoModelForCausalLM.from_pretrained(source), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*\\.gate$"])
    samples = Dataset.from_list([{key: x[0].tolist() for key, x in row.items()} for row in _samples(model)])
    oneshot(model, recipe=recipe, dataset=samples, processor=AutoTokenizer.from_pretrained(source))
    model.save_pretrained(folder, save_compressed=True)
    saved = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    (scheme,) = saved.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(scheme.format or saved.format)
    return {name: compressor.decompress(parts, scheme)["weight"] for name, parts in _quantised_layers(folder).items()}


def _quantised_layers(folder: Path, marker: str = "weight_scale") -> dict[str, Weights]:
    layers: dict[str, Weights] = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        name, _, part = key.rpartition(".")
        layers.setdefault(name, {}).update({} if part == "bias" else {part: tensor})
    return {name: parts for name, parts in layers.items() if marker in parts}


def compressed_sparse(source: Path, folder: Path) -> Weights:
    """It needs compressed-tensors 0.13, since later versions no longer write 2:4."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.config import Sparse24BitMaskConfig

    model = AutoModelForCausalLM.from_pretrained(source)
    for linear in _linears(model).values():
        fours = linear.weight.data.view(-1, 4)
        fours.scatter_(1, fours.abs().argsort()[:, :2], 0)
    compressor = ModelCompressor(sparsity_config=Sparse24BitMaskConfig(targets=["Linear"], ignore=["lm_head"]))
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    layers, read = _quantised_layers(folder, "bitmask"), compressor.sparsity_compressor.decompress_weight
    return {name: read(parts) for name, parts in layers.items()}


def compressed_reordered(source: Path, folder: Path) -> Weights:
    """It needs compressed-tensors 0.13, since later versions no longer write the group of each column."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(source)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for linear in _linears(model).values():
        order, arguments = torch.randperm(linear.in_features), linear.quantization_scheme.weights
        linear.weight_g_idx.data = (order.argsort() // 32).int()
        extremes = linear.weight.data[:, order].unflatten(1, (-1, 32)).aminmax(dim=2)
        linear.weight_scale.data = calculate_qparams(*extremes, arguments)[0].to(linear.weight.dtype)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    (reader,) = compressor.quantization_compressor.values()
    return {name: reader.decompress_weight(parts, arguments) for name, parts in _quantised_layers(folder).items()}


def modelopt(source: Path, folder: Path, recipe: str) -> Weights:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, getattr(mtq, recipe), lambda _: [model(**sample) for sample in _samples(model)])
    export_hf_checkpoint(model, export_dir=folder)

    def dequantise(parts: Weights) -> torch.Tensor:
        codes, scale = parts["weight"], parts["weight_scale"]
        if codes.dtype != torch.uint8:
            return from_quantized_weight(codes, scale.view(-1, 1), "fp8", torch.float32)
        tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.bfloat16, codes)
        return tensor.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})

    return {name: dequantise(parts) for name, parts in _quantised_layers(folder).items()}


def transformers_fp8(source: Path, folder: Path) -> Weights:
    """Transformers quantises while loading only on a GPU, so this calls its two conversions itself."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, weights = FineGrainedFP8Config(modules_to_not_convert=["lm_head", "gate"]), {}
    quantiser, tensors = SimpleNamespace(quantization_config=config), load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        made = Fp8Quantize(quantiser).convert({key: [tensors[key]]})
        if len(made) == 2:  # it leaves a weight that whole blocks do not cover
            tensors |= made
            dequantised = Fp8Dequantize(quantiser)._dequantize_one(*made.values(), output_dtype=torch.float32)
            weights[key.removesuffix(".weight")] = dequantised
    _save(source, folder, tensors, config.to_dict())
    return weights


def gpt_oss(source: Path, folder: Path) -> Weights:
    """ModelOpt quantises the experts, as in its recipe for gpt-oss, and Transformers dequantises them."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, weights = load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = tensors.pop(key).mT.contiguous()
        quantised, scales = MXFP4QTensor.quantize(weight, 32)
        blocks, scales = quantised._quantized_data.view(*weight.shape[:2], -1, 16), scales.view(*weight.shape[:2], -1)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        weights[key] = convert_moe_packed_tensors(blocks, scales)
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _save(source, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": exempt})
    return weights


def _save(source: Path, folder: Path, tensors: Weights, quantisation: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((source / "config.json").read_text())
    _describe(folder, quantisation)


# By the checkpoint's name: the kind of model, and its writer.
WRITERS: dict[str, tuple[str, Callable[[Path, Path], Weights]]] = {
    "gptq": ("llama", partial(gptqmodel, bits=4, group_size=128, desc_act=False)),
    "gptq-reordered": ("llama", partial(gptqmodel, group_size=32, sym=False, desc_act=True, act_group_aware=False)),
    "gptq-2-bits": ("llama", partial(gptqmodel, bits=2, group_size=64, sym=False)),
    "gptq-3-bits": ("llama", partial(gptqmodel, bits=3, group_size=64, sym=False)),
    "gptq-mixed": ("llama", partial(gptqmodel, dynamic={"-:.*k_proj": {}, "+:.*mlp.*": {"bits": 8}})),
    "gptq-experts": ("qwen3_moe", partial(gptqmodel, group_size=64, desc_act=False)),
    "awq": ("llama", autoawq),
    "compressed-int4": ("llama", partial(llm_compressor, preset="W4A16_ASYM", group_size=64)),
    "compressed-int8": ("llama", partial(llm_compressor, preset="W8A16", group_size=64)),
    "compressed-w4a8": ("llama", partial(llm_compressor, preset="W4A8", group_size=64)),
    "compressed-w8a8": ("llama", partial(llm_compressor, preset="W8A8")),
    "compressed-fp8": ("llama", partial(llm_compressor, preset="FP8")),
    "compressed-fp8-rows": ("llama", partial(llm_compressor, preset="FP8_DYNAMIC")),
    "compressed-fp8-blocks": ("llama", partial(llm_compressor, preset="FP8_BLOCK")),
    "compressed-mxfp4": ("llama", partial(llm_compressor, preset="MXFP4A16")),
    "compressed-nvfp4": ("llama", partial(llm_compressor, preset="NVFP4A16")),
    "compressed-experts": ("mixtral", partial(llm_compressor, preset="NVFP4A16")),
    "compressed-sparse": ("llama", compressed_sparse),
    "compressed-reordered": ("llama", compressed_reordered),
    "modelopt-fp8": ("llama", partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4": ("llama", partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "fp8-experts": ("qwen3_moe", transformers_fp8),
    "mxfp4-experts": ("gpt_oss", gpt_oss),
}
