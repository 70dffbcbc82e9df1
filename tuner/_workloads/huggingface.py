"""A Hugging Face config.json: the products of one forward pass at each number of tokens."""

import importlib.util
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner._core import blocks
from tuner._core.errors import OLDEST_TRANSFORMERS, InputError, UnsupportedError, install_command
from tuner._core.experts import with_gate
from tuner._core.formats import parse_dtype
from tuner._core.hardware import ceil_div
from tuner._core.problem import Problem, make_problem, parse_dimension
from tuner._core.quantisation.reading import read_quantisation
from tuner._core.quantisation.scheme import Quantisation, Scheme
from tuner._core.results import describe_span
from tuner._core.settings import MissingSetting, Settings
from tuner._core.support import why_unsupported
from tuner._workloads.architectures import ARCHITECTURES, Layer, Model
from tuner._workloads.workload import Found, Note, Skip, Use

_EXPERT_NOTE = "Tokens are spread evenly over the experts, and each expert's product is a call of its own."
_GROUPED_NOTE = "Each expert layer is one grouped call, tuned on tokens routed at random."
_LATENT_NOTE = "kv_b is counted for every token. Servers that fold it into attention when decoding do not run it."
_DEFAULT_NOTE = Note("This suits servers that fuse layers, as vLLM does. For table.patch, use --for transformers.")
_DEFAULTS_NOTE = Note("The config leaves out sizes, so Transformers' defaults were used.")
# vLLM pads the head's rows to a multiple of this before it shares them out.
_VLLM_VOCABULARY_STEP = 64
_NEVER_QUANTISED = ("router", "shared_weight", "shared_expert_gate")
_SKIPPED_SETTINGS = {
    "vision_config": Skip("its sizes depend on the images; record a cuBLASLt log to tune it", "the vision tower"),
    "audio_config": Skip("its sizes depend on the audio; record a cuBLASLt log to tune it", "the audio tower"),
    "num_nextn_predict_layers": Skip("it runs only in speculative decoding", "multi-token prediction"),
}


class Deployment(NamedTuple):
    """How the model is served. `spans` are ranges of tokens, each a first and a last, and replace `tokens`.

    `framework` is transformers or vllm, if the user said. `fuses_blocks` asks for what a patch with `fuse` runs.
    """

    tokens: Sequence[int] = (1, 16, 64)
    ranks: int = 1
    fused: bool = True
    spans: Sequence[tuple[int, int]] = ()
    framework: str | None = None
    fuses_blocks: bool = False


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and any(key in document for key in ("model_type", "architectures", "text_config"))


def read(
    document: Mapping[str, Any], folder: Path | None, deployment: Deployment, dtype: str | None
) -> Iterator[Found]:
    """`folder` is the model's own, if the document is the config.json in it."""
    outer = Settings(document)
    text = outer.section("text_config") or outer
    found = _layers(document, text, deployment)
    found = [_padded(item, text, deployment) for item in found] if deployment.framework == "vllm" else found
    types = _Types(dtype, None, []) if dtype else _types(text, outer, folder)
    if deployment.fuses_blocks:
        gate = _gate_of_blocks(text, types)
        found = [item._replace(gate=gate) if isinstance(item, Layer) else item for item in found]
    kinds = [kind for layer in found if isinstance(layer, Layer) for kind in _kinds(layer, types.quantisation)]
    if schemes := dict.fromkeys(str(kind.scheme) for kind in kinds if kind.scheme):
        note = f"The checkpoint is {' and '.join(schemes)}. Its routers and exempt layers stay {types.dtype}."
        types = types._replace(notes=[*types.notes, note])
    for tokens in () if deployment.spans else deployment.tokens:
        for kind in kinds:
            yield _use(kind, tokens, types, deployment)
    for first, last in deployment.spans:
        for kind in kinds:
            fewest, most = (_use(kind, tokens, types, deployment) for tokens in (first, last))
            yield most._replace(group=f"{describe_span(first, last)} tokens", first_m=fewest.problem.m)
    yield from (item for item in found if not isinstance(item, Layer))
    if deployment.fused and not deployment.framework:
        yield _DEFAULT_NOTE
    yield Skip("it depends on the context's length, and runs in attention kernels", "attention itself")
    yield from (skip for key, skip in _SKIPPED_SETTINGS.items() if outer.get(key) or text.get(key))


def _layers(document: Mapping[str, Any], text: Settings, deployment: Deployment) -> Sequence[Layer | Skip | Note]:
    """Our own list of architectures comes first, since it is quick and needs no Transformers."""
    kind, model = text.text("model_type"), Model(text, deployment.ranks, deployment.fused)
    has_transformers, notes = all(map(importlib.util.find_spec, ("torch", "transformers"))), []
    if kind in ARCHITECTURES and deployment.framework != "transformers":
        try:
            return list(ARCHITECTURES[kind](model))
        except MissingSetting:
            if not has_transformers:
                raise
            notes = [_DEFAULTS_NOTE]
    if not has_transformers:
        named = kind or document.get("model_type") or document.get("architectures")
        what = "--for transformers" if kind in ARCHITECTURES else f"The architecture {named!r:.60}"
        command = install_command(f"transformers[torch]>={OLDEST_TRANSFORMERS}")
        raise InputError(
            f"{what} needs Transformers. Run: {command}\nThese do not: {', '.join(sorted(ARCHITECTURES))}."
        )
    from tuner._workloads.built.layers import read_layers

    return [*read_layers(document, model), *notes]


def _padded(item: Layer | Skip | Note, text: Settings, deployment: Deployment) -> Layer | Skip | Note:
    if not (isinstance(item, Layer) and item.name == "lm_head" and "vocab_size" in text):
        return item
    vocabulary = text.size("vocab_size")
    return item._replace(n=ceil_div(vocabulary + -vocabulary % _VLLM_VOCABULARY_STEP, deployment.ranks))


class _Types(NamedTuple):
    dtype: str
    quantisation: Quantisation | None
    notes: Sequence[str]


def _types(text: Settings, outer: Settings, folder: Path | None) -> _Types:
    stated = text.text("dtype", "torch_dtype") or outer.text("dtype", "torch_dtype")
    dtype = parse_dtype(stated or "bf16")
    notes = [] if stated else ["The config names no type, so its layers are bf16. --dtype sets another."]
    try:
        quantisation = read_quantisation(outer.values, folder)
    except UnsupportedError as error:
        return _Types(dtype, None, [*notes, f"{error} These are its layers in {dtype}."])
    return _Types(quantisation.model_dtype(dtype) if quantisation else dtype, quantisation, notes)


def _gate_of_blocks(text: Settings, types: _Types) -> str:
    gate = blocks.GATES.get(text.text("hidden_act") or "silu")
    if text.text("model_type") not in blocks.MODEL_TYPES or not gate:
        raise InputError(
            f"--fuse knows the gated blocks of {', '.join(blocks.MODEL_TYPES)}, and no other. Leave it out."
        )
    if types.quantisation and any(rule.scheme and rule.scheme.activations for rule in types.quantisation.rules):
        raise InputError("Blocks whose activations are quantised are not fused. Leave out --fuse.")
    return gate


class _Kind(NamedTuple):
    """Those of a layer's modules that are quantised alike."""

    layer: Layer
    scheme: Scheme | None
    repeats: int


def _kinds(layer: Layer, quantisation: Quantisation | None) -> list[_Kind]:
    if layer.dtype or layer.name in _NEVER_QUANTISED:
        quantisation = None
    schemes = Counter(quantisation.scheme_of(path) if quantisation else None for path in layer.paths)
    is_routed = layer.routing.experts > 1
    return [_Kind(layer, x.for_experts() if x and is_routed else x, count) for x, count in schemes.items()]


def _use(kind: _Kind, tokens: int, types: _Types, deployment: Deployment) -> Use:
    """Experts that no grouped kernel takes are calls of their own."""
    layer, in_transformers = kind.layer, deployment.framework == "transformers"
    experts, routed = layer.routing.experts, layer.rows.at(tokens) * layer.routing.per_token
    calls = min(experts, routed)
    problem = _problem(kind, (2 * routed + calls) // (2 * calls), types.dtype)
    if (deployment.fused or in_transformers) and experts > 1:
        grouped = replace(problem, m=parse_dimension(f"{layer.name}'s M", str(routed)), experts=experts)
        grouped = with_gate(grouped, layer.gate if deployment.framework else None)
        problem, calls = (problem, calls) if why_unsupported(grouped) else (grouped, 1)
    if deployment.fuses_blocks and layer.gate and layer.name in blocks.PRODUCTS:
        problem = blocks.in_block(problem, layer.name, layer.gate)
    remarks = {_GROUPED_NOTE if problem.experts else _EXPERT_NOTE: experts > 1, _LATENT_NOTE: layer.name == "kv_b"}
    notes = (*types.notes, *(note for note, applies in remarks.items() if applies))
    return Use(problem, kind.repeats * calls, f"{tokens} token{'s' * (tokens > 1)}", layer.name, notes)


def _problem(kind: _Kind, m: int, dtype: str) -> Problem:
    layer = kind.layer
    n, k = (parse_dimension(f"{layer.name}'s {name}", str(size)) for name, size in (("N", layer.n), ("K", layer.k)))
    epilogue = "bias" if layer.bias else "none"
    if kind.scheme:
        return kind.scheme.problem((m, n, k), dtype, epilogue)
    return make_problem((m, n, k), layer.dtype or dtype, layer.layout, epilogue=epilogue)
