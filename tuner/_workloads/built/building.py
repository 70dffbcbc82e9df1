"""Builds a model from its config with Transformers' own classes, on the meta device, where weights take no memory."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tuner._core.errors import InputError
from tuner._workloads.architectures import MAX_LAYERS

MAX_MODULES = 200_000
# These can name code in a repository, which is never run, or libraries that the layers' sizes do not depend on.
_DROPPED = (
    "auto_map",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
)


def make_config(document: Mapping[str, Any]) -> Any:
    """A `model_type` that Transformers lacks is passed over if `architectures` names one of its classes."""
    settings = _harmless(document)
    with quietly("load this model's class"):
        named = _named_class(document)
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    elif named:
        config_class = named.config_class
    elif isinstance(settings.get("text_config"), dict):
        return make_config(settings["text_config"])
    else:
        raise InputError(
            f"The architecture {kind or document.get('architectures')!r:.60} is not known to Transformers "
            f"{transformers.__version__}, and a repository's own code is never run. Use tune record on it instead."
        )
    settings.pop("model_type", None)
    with quietly("read this config"):
        return config_class.from_dict(config_class._decode_special_floats(settings))


def build(config: Any) -> Any:
    modules = 0

    def count(*_: object) -> None:
        nonlocal modules
        if (modules := modules + 1) > MAX_MODULES:
            raise InputError(f"The model has over {MAX_MODULES:,} modules. Check its counts of layers and experts.")

    counting = torch.nn.modules.module.register_module_module_registration_hook(count)
    with counting, quietly("build this model"), torch.device("meta"):
        return _model_class(config)._from_config(config, attn_implementation="eager", dtype=torch.bfloat16).eval()


@contextlib.contextmanager
def quietly(task: str) -> Iterator[None]:
    """Transformers raises errors of any type, and logs advice that is not for this use."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(f"Transformers {transformers.__version__} cannot {task} ({cause}).") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in settings.items():
        if "layers" in key and isinstance(value, int | float) and value > MAX_LAYERS:
            raise InputError(f"{key[:60]} is {value}, and may be {MAX_LAYERS:,} at the most.")
        if not any(name in key for name in _DROPPED):
            kept[key] = _harmless(value) if isinstance(value, dict) else copy.deepcopy(value)
    return kept


def _named_class(settings: Mapping[str, Any]) -> Any:
    names = settings.get("architectures")
    found = (
        getattr(transformers, names[0], None) if isinstance(names, list) and names and type(names[0]) is str else None
    )
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _model_class(config: Any) -> Any:
    """With no `architectures` to go by, a model that generates gets its head, and any other is bare."""
    if (named := _named_class(vars(config))) and isinstance(config, named.config_class):
        return named
    mappings = [
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        *[auto.MODEL_FOR_CAUSAL_LM_MAPPING] * (type(config) not in auto.MODEL_FOR_MASKED_LM_MAPPING),
        auto.MODEL_MAPPING,
    ]
    found = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if found is None:
        raise InputError(f"Transformers has no model for a {type(config).__name__}. Give the whole model's config.")
    return found[0] if isinstance(found, tuple) else found
