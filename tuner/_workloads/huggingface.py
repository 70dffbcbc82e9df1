"""A Hugging Face config.json: the products of one forward pass at each number of tokens."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuner._core.errors import InputError, install_command
from tuner._core.formats import DENSE, parse_dtype
from tuner._core.problem import Problem, make_problem, parse_dimension
from tuner._core.results import describe_span
from tuner._core.support import why_unsupported
from tuner._workloads.architectures import ARCHITECTURES, Layer, Model
from tuner._workloads.quantisation import Scheme, read_scheme
from tuner._workloads.settings import MissingSetting, Settings
from tuner._workloads.workload import Found, Note, Skip, Use

_EXPERT_NOTE = "Tokens are spread evenly over the experts, and each expert's product is a call of its own."
_GROUPED_NOTE = "Each expert layer is one grouped call, tuned on tokens routed at random. --unfused takes it apart."
_LATENT_NOTE = "kv_b is counted for every token. Servers that fold it into attention when decoding do not run it."
_DEFAULT_NOTE = Note("This suits servers that fuse layers, as vLLM does. For table.patch, use --for transformers.")
_DEFAULTS_NOTE = Note("The config leaves out sizes, so Transformers' defaults were used.")
_NEVER_QUANTISED = ("lm_head", "router", "shared_weight")
_SKIPPED_SETTINGS = {
    "vision_config": Skip("its sizes depend on the images; record a cuBLASLt log to tune it", "the vision tower"),
    "audio_config": Skip("its sizes depend on the audio; record a cuBLASLt log to tune it", "the audio tower"),
    "num_nextn_predict_layers": Skip("it runs only in speculative decoding", "multi-token prediction"),
}


class Deployment(NamedTuple):
    """How the model is served. `spans` are ranges of tokens, each a first and a last, and replace `tokens`.

    `framework` is transformers or vllm, if the user said.
    """

    tokens: Sequence[int] = (1, 16, 64)
    ranks: int = 1
    fused: bool = True
    spans: Sequence[tuple[int, int]] = ()
    framework: str | None = None


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and any(key in document for key in ("model_type", "architectures", "text_config"))


def read(document: Mapping[str, Any], deployment: Deployment, dtype: str | None) -> Iterator[Found]:
    outer = Settings(document)
    text = outer.section("text_config") or outer
    found = _layers(document, text, deployment)
    layers = [layer for layer in found if isinstance(layer, Layer) and layer.repeats]
    types = _Types(dtype, None, []) if dtype else _types(text, outer)
    for tokens in () if deployment.spans else deployment.tokens:
        for layer in layers:
            yield _use(layer, tokens, types, deployment.fused)
    for first, last in deployment.spans:
        for layer in layers:
            fewest, most = (_use(layer, tokens, types, deployment.fused) for tokens in (first, last))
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
        command = install_command("transformers[torch]>=5")
        raise InputError(
            f"{what} needs Transformers. Run: {command}\nThese do not: {', '.join(sorted(ARCHITECTURES))}."
        )
    from tuner._workloads.built.layers import read_layers

    return [*read_layers(document, model, with_experts=deployment.framework != "transformers"), *notes]


class _Types(NamedTuple):
    dtype: str
    scheme: Scheme | None
    notes: Sequence[str]


def _types(text: Settings, outer: Settings) -> _Types:
    stated = text.text("dtype", "torch_dtype") or outer.text("dtype", "torch_dtype")
    dtype, scheme = parse_dtype(stated or "bf16"), None
    notes = [] if stated else ["The config names no type, so its layers are bf16. --dtype sets another."]
    if quantised := text.section("quantization_config") or outer.section("quantization_config"):
        method, scheme = f"{quantised.text('quant_method')!r:.40}", read_scheme(quantised)
        notes.append(
            f"The checkpoint is {scheme}. Its head and routers stay {dtype}."
            if scheme
            else f"The checkpoint is quantised ({method}), which no kernel takes. These are its layers in {dtype}."
        )
    return _Types(dtype, scheme, notes)


def _use(layer: Layer, tokens: int, types: _Types, fused: bool) -> Use:
    """Experts that no grouped kernel takes are calls of their own."""
    experts, routed = layer.routing.experts, layer.rows.at(tokens) * layer.routing.per_token
    calls = min(experts, routed)
    problem = _problem(layer, (2 * routed + calls) // (2 * calls), types)
    if fused and experts > 1:
        grouped = replace(problem, m=parse_dimension(f"{layer.name}'s M", str(routed)), experts=experts)
        problem, calls = (problem, calls) if why_unsupported(grouped) else (grouped, 1)
    remarks = {_GROUPED_NOTE if problem.experts else _EXPERT_NOTE: experts > 1, _LATENT_NOTE: layer.name == "kv_b"}
    notes = (*types.notes, *(note for note, applies in remarks.items() if applies))
    return Use(problem, layer.repeats * calls, f"{tokens} token{'s' * (tokens > 1)}", layer.name, notes)


def _problem(layer: Layer, m: int, types: _Types) -> Problem:
    n, k = (parse_dimension(f"{layer.name}'s {name}", str(size)) for name, size in (("N", layer.n), ("K", layer.k)))
    epilogue, scheme = "bias" if layer.bias else "none", types.scheme
    if scheme is None or layer.dtype or layer.name in _NEVER_QUANTISED:
        return make_problem((m, n, k), layer.dtype or types.dtype, layer.layout, epilogue=epilogue)
    return make_problem(
        (m, n, k),
        scheme.dtype or types.dtype,
        layer.layout if scheme.weights == DENSE else "nt",
        out_dtype=types.dtype,
        epilogue=epilogue,
        scaling=scheme.scaling,
        weights=scheme.weights,
        group_size=scheme.group_size,
        zero_points=scheme.zero_points,
    )
