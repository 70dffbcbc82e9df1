"""The settings in the config of a model that was saved with its layers packed. docs/checkpoints.md has the format.

They have no `quant_method`, so that Transformers by itself refuses the model, and does not leave its layers random.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner._core.errors import InputError
from tuner._core.formats import WEIGHTS
from tuner._core.quantisation.scheme import Rule, Scheme
from tuner._core.settings import Settings

WRITER = "gemm-tuner"
_VERSION = 1


def describe(schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """`schemes` is by each quantised layer's path."""
    groups: dict[Scheme, list[str]] = {}
    for path, scheme in schemes.items():
        groups.setdefault(scheme._replace(writer=WRITER), []).append(path)
    listed = {f"group_{i}": scheme._asdict() | {"layers": paths} for i, (scheme, paths) in enumerate(groups.items())}
    return {"load_with": WRITER, "version": _VERSION, "groups": listed}


def is_saved(settings: Settings) -> bool:
    return bool(settings.get("load_with") == WRITER)


def read(settings: Settings) -> Iterator[Rule]:
    if settings.size("version") != _VERSION:
        raise InputError(f"The model was saved in version {settings.get('version')} of its format. Upgrade gemm-tuner.")
    for name, group in settings.sections("groups").items():
        if group.text("weights") not in WEIGHTS:
            raise InputError(f"{name}'s weights are {group.get('weights')!r:.40}. Save the model again.")
        fields: dict[str, Any] = {key: group.size(key, minimum=0) for key in ("bits", "group_size", "group_rows")}
        fields |= {key: group.text(key) for key in ("weights", "activations", "scaling")}
        fields |= {key: bool(group.get(key)) for key in ("zero_points", "is_static")}
        yield Rule(Scheme(WRITER, **fields), frozenset(group.names("layers")).__contains__)
