"""Offers each layer of a model to our kernels as vLLM loads it, and logs what became of them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import base_loader

from tuner import __version__
from tuner._vllm import BUNDLE_VARIABLE, dense, eight_bits, experts, logger, packed
from tuner._vllm.site import LeftAlone, Site
from tuner.runtime import Table, load
from tuner.runtime._patching import serving
from tuner.runtime._request import DTYPES

_VLLM_PROCESS = base_loader.process_weights_after_loading


@functools.cache
def install(folder: str) -> Table:
    table = load(folder)
    # vLLM keys its cache of compiled graphs by these values, and a graph names the table.
    envs.environment_variables[BUNDLE_VARIABLE] = lambda: f"{table._dispatcher.identity} {table._number} {__version__}"
    base_loader.process_weights_after_loading = functools.partial(_process, table)
    eight_bits.install(table._number)
    return table


def _process(table: Table, model: Any, model_config: Any, device: Any) -> None:
    """A packed layer is taken before vLLM rearranges its weight, and any other after vLLM has picked its kernel."""
    config = get_current_vllm_config()
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    gpu, dtype = serving.gpu_of(device), DTYPES.get(model_config.dtype, "")
    if (reason := _why_not(config, dtype)) or gpu is None:
        logger.info("gemm-tuner serves no layer, since %s.", reason or "the model is not on a GPU")
        _VLLM_PROCESS(model, model_config, device)
        return
    site = Site(table, gpu, dtype, config)
    layers = {
        name: x for name, x in model.named_modules() if isinstance(x, LinearBase | ParallelLMHead | RoutedExperts)
    }
    reasons = {name: _offer(packed.serve, site, x) for name, x in layers.items() if packed.scheme_of(x)}
    _VLLM_PROCESS(model, model_config, device)
    reasons |= {name: _offer(_serve_unpacked, site, x) for name, x in layers.items() if name not in reasons}
    _log(reasons)


def _why_not(config: Any, dtype: str) -> str | None:
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and its kernels sum in an order that depends on M"
    if config.model_config.enforce_eager or not config.compilation_config.cudagraph_mode:
        return "without CUDA graphs a launch from Python could cost more than its kernel gains"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "weights are offloaded to the CPU"
    return None if dtype in ("bf16", "fp16") else "the model is neither bfloat16 nor float16"


def _serve_unpacked(site: Site, layer: Any) -> None:
    if isinstance(layer, RoutedExperts):
        experts.serve_dense(site, layer)
    elif eight_bits.runs_on_cutlass(layer):
        eight_bits.serve(site, layer)
    else:
        dense.serve(site, layer)


def _offer(serve: Callable[[Site, Any], None], site: Site, layer: Any) -> str | None:
    try:
        serve(site, layer)
    except LeftAlone as reason:
        return str(reason)
    return None


def _log(reasons: Mapping[str, str | None]) -> None:
    names: dict[str | None, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    logger.info("gemm-tuner serves %d of %d layers.", len(names.pop(None, [])), len(reasons))
    for reason, (first, *others) in names.items():
        logger.info("Left to vLLM, %s%s: %s.", first, f" and {len(others)} more" * bool(others), reason)
