"""Has Transformers load all that is plain in a checkpoint, and puts our modules where the rest belongs."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from tuner._core.errors import InputError
from tuner._core.problem import Problem
from tuner._core.quantisation import saved
from tuner._core.quantisation.reading import SECTIONS, read_object, read_quantisation
from tuner._core.quantisation.scheme import Quantisation
from tuner.runtime._checkpoints import experts
from tuner.runtime._checkpoints.converting import Converter
from tuner.runtime._checkpoints.files import find_folder, open_tensors
from tuner.runtime._checkpoints.naming import Names
from tuner.runtime._quantised.joined import JoinedLinear
from tuner.runtime._quantised.parts import FLOATS
from tuner.runtime._quantised.readers import MARKS
from tuner.runtime._request import DTYPES, TORCH_DTYPES, dtype_named

# Each quantised module with a product of its own, at one row.
_Problems = list[tuple[Any, Problem]]


def from_pretrained(
    table: Any,
    source: str | os.PathLike[str],
    device: Any,
    dtype: Any,
    revision: str | None,
    attention: str | None,
    fuse: bool,
) -> Any:
    folder = find_folder(source, revision, with_weights=False)
    quantisation = read_quantisation(read_object(folder / "config.json"), folder)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    dtype = None if isinstance(dtype, str) and dtype == "auto" else dtype_named(dtype, "dtype")
    config = _plain_config(folder)
    options = {"config": config, "attn_implementation": attention}
    problems: _Problems = []
    if quantisation is None:
        model = _load_whole(source, revision=revision, dtype=dtype or "auto", **options)
    else:
        folder = find_folder(source, revision, with_weights=True)
        dtype = _model_dtype(dtype, config, quantisation)
        model, problems = _quantised_model(table, folder, quantisation, device, dtype, options)
    model.config.name_or_path = model.name_or_path = os.fspath(source)
    table.patch(model.to(device), fuse=fuse)
    untuned = {problem for module, problem in problems if not isinstance(module, JoinedLinear)} - _tuned_layers(table)
    if untuned and device.type == "cuda":
        command = f"tune workload {shlex.quote(str(folder))} --for transformers --tokens 1..8192"
        table._dispatcher.warn(
            f"The table lacks {len(untuned)} of this model's quantised products, which are then dequantised on each "
            f"call, slowly. Run: {command}"
        )
    return model


def _tuned_layers(table: Any) -> set[Problem]:
    return {replace(listing.problem, m=1) for listing in table._dispatcher.index.listings}


def _plain_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Transformers raises errors of any type
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Transformers cannot read {folder / 'config.json'} with its own classes: {cause}") from None
    for holder in (config, config.get_text_config()):
        for section in SECTIONS:
            vars(holder).pop(section, None)
    return config


def _model_class(config: Any) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    generating = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (generating if type(config) in generating else transformers.MODEL_MAPPING)[type(config)]


def _model_dtype(asked: Any, config: Any, quantisation: Quantisation) -> str:
    if asked not in (None, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {asked}. A quantised model runs in torch.bfloat16 or torch.float16.")
    return quantisation.model_dtype(DTYPES.get(asked or config.get_text_config().dtype or config.dtype, "bf16"))


def _quantised_model(
    table: Any, folder: Path, quantisation: Quantisation, device: Any, dtype: str, options: dict[str, Any]
) -> tuple[Any, _Problems]:
    config, kind = options["config"], _model_class(options["config"])
    with torch.device("meta"):
        names = Names(kind._from_config(type(config).from_dict(config.to_dict()), dtype=TORCH_DTYPES[dtype]))
    converter = Converter(table, names, quantisation, dtype, device)
    converter.convert(open_tensors(folder))
    state = _checked_plain(converter.plain, names)
    for path, module in converter.modules.items():
        # A stand-in of one element, so that Transformers neither misses the weight nor makes room for it.
        key = path if module.experts else f"{path}.weight"
        state[key] = torch.zeros((), dtype=names.parameters[key].dtype).expand(names.parameters[key].shape)
    model = _load_whole(None, state_dict=state, dtype=TORCH_DTYPES[dtype], **options)

    problems = _swap_in(model, converter.modules, _tuned_layers(table))
    table._dispatcher.layers_left_alone |= converter.dequantised
    if (folder / "generation_config.json").is_file() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.config.quantization_config = saved.describe({path: x.scheme for path, x in converter.modules.items()})
    model._weight_conversions = []  # it is saved under the model's own names
    return model.requires_grad_(False), problems


def _checked_plain(tensors: dict[str, Any], names: Names) -> dict[str, Any]:
    """Transformers would take codes for weights."""
    kept = {}
    for key, tensor in tensors.items():
        wanted = names.parameters.get(names.parameter(key, converted=True))
        if wanted is None and key.endswith(".bias") and not tensor.float().any():
            continue  # AutoGPTQ gives every layer a bias
        if wanted is not None and wanted.is_floating_point() and tensor.dtype not in (*FLOATS, torch.float64):
            raise InputError(f"{key} is {tensor.dtype}, in a layout of quantised weights that is not read.")
        kept[key] = tensor
    return kept


def _load_whole(source: Any, **options: Any) -> Any:
    """Transformers would go on, with random weights for what is missing. A plain checkpoint may have extra heads."""
    load = _model_class(options["config"]).from_pretrained
    try:
        model, found = load(source, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Transformers cannot load the checkpoint: {error}") from error
    extras = found["unexpected_keys"]
    faults = [f"{key} is quantised, and no settings say how" for key in sorted(extras) if key.endswith(MARKS)]
    faults += [f"{key} is {[*a]}, and the config calls for {[*b]}" for key, a, b in sorted(found["mismatched_keys"])]
    faults += [f"{key} is missing" for key in sorted(found["missing_keys"])]
    faults += [f"{key} has no place in the model" for key in sorted(extras) if source is None]
    if faults:
        others = f" There are {len(faults) - 1:,} more faults." * (len(faults) > 1)
        raise InputError(f"{faults[0]}.{others} Check that the checkpoint's files and its config.json belong together.")
    return model


def _swap_in(model: Any, modules: dict[str, Any], tuned: set[Problem]) -> _Problems:
    problems, owners = [], {}
    for path, module in modules.items():
        parent_path, _, name = path.rpartition(".")
        parent = model.get_submodule(parent_path)
        if module.experts:
            owners[parent_path] = parent
        else:
            module.bias = getattr(parent, name).bias
            problems.append((module, replace(module.problem, epilogue="none" if module.bias is None else "bias")))
        parent._parameters.pop(name, None)
        setattr(parent, name, module.eval())
    return problems + [(owner, problem) for owner in owners.values() for problem in experts.install(owner, tuned)]
