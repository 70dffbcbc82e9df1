"""Finds a checkpoint's quantisation settings, in its config or in a file beside that."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tuner._core.errors import InputError, UnsupportedError
from tuner._core.quantisation import compressed_tensors, methods, saved
from tuner._core.quantisation.scheme import Quantisation, Rule
from tuner._core.settings import Settings
from tuner._core.text import read_text

# The files in which writers have kept the settings, and the method that each implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
SECTIONS = "quantization_config", "compression_config"
_METHODS: dict[str, Callable[[Settings], Iterator[Rule]]] = {
    "gptq": methods.gptq,
    "awq": methods.awq,
    compressed_tensors.WRITER: compressed_tensors.read,
    "fp8": methods.fp8,
    "fbgemm_fp8": methods.fp8,
    "modelopt": methods.modelopt,
    "mxfp4": methods.mxfp4,
}


def read_quantisation(document: Mapping[str, Any], folder: Path | None) -> Quantisation | None:
    """`document` is config.json, which `folder` holds. Raises `UnsupportedError` for what no kernel takes."""
    outer = Settings(document)
    holders = outer.section("text_config") or outer, outer
    sections = (holder.section(key) for holder in holders for key in SECTIONS if holder.get(key))
    if settings := next(sections, None):
        return _read(settings, "modelopt" if "quant_algo" in settings else "")
    for name, method in SIDE_FILES.items():
        if folder and (folder / name).is_file():
            settings = Settings(read_object(folder / name), f"{name}'s ")
            settings = settings.section("quantization") or settings
            # ModelOpt also writes its file for a model in which only the attention's cache is quantised.
            return None if method == "modelopt" and not settings.get("quant_algo") else _read(settings, method)
    return None


def _read(settings: Settings, implied: str) -> Quantisation:
    if saved.is_saved(settings):
        return Quantisation(list(saved.read(settings)))
    method = (settings.text("quant_method") or implied).lower()
    try:
        if method not in _METHODS:
            raise UnsupportedError(f"The methods that are read are {', '.join(_METHODS)}.")
        return Quantisation(list(_METHODS[method](settings)))
    except UnsupportedError as error:
        fault = f"The checkpoint is quantised ({method!r:.40}) in a way that no kernel takes."
        raise UnsupportedError(f"{fault} {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} holds no JSON object. Check that it is the model's own file.")
    return found
