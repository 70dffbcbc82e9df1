"""A model's `quantization_config`, where it puts both weights and activations in 8 bits."""

from typing import NamedTuple

from tuner._formats import FP8, SCALE_BLOCK
from tuner._workloads.settings import Settings

_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


class Scheme(NamedTuple):
    dtype: str
    scaling: str


def read_scheme(settings: Settings) -> Scheme | None:
    """None for one that no kernel takes, such as any that narrows only the weights."""
    method = (settings.text("quant_method") or "").lower()
    if method == "fp8":
        dtype, block = settings.text("fmt") or "e4m3", settings.get("weight_block_size")
        return Scheme(dtype, "block" if block else "tensor") if dtype in FP8 and block in (None, _BLOCK) else None
    if method == "fbgemm_fp8":
        return Scheme("e4m3", "row")
    if method == "modelopt":
        return Scheme("e4m3", "tensor") if settings.text("quant_algo") == "FP8" else None
    groups = settings.section("config_groups")
    if method != "compressed-tensors" or groups is None:
        return None
    schemes = {_group_scheme(groups.section(name)) for name in settings.get("config_groups")}
    return schemes.pop() if len(schemes) == 1 else None


def _group_scheme(group: Settings | None) -> Scheme | None:
    weights, inputs = (group.section(name) if group else None for name in ("weights", "input_activations"))
    if not (weights and inputs) or weights.get("type") != inputs.get("type"):
        return None
    dtype = {"float": "e4m3", "int": "int8"}.get(weights.text("type") or "")
    if not dtype or any(side.get("num_bits") != 8 or side.get("symmetric") is False for side in (weights, inputs)):
        return None
    strategies = weights.text("strategy"), inputs.text("strategy")
    if strategies == ("block", "group"):
        fits = dtype in FP8 and weights.get("block_structure") == _BLOCK and inputs.get("group_size") == SCALE_BLOCK
        return Scheme(dtype, "block") if fits else None
    if strategies[0] in ("tensor", "channel") and strategies[1] in ("tensor", "token"):
        return Scheme(dtype, "tensor" if strategies == ("tensor", "tensor") else "row")
    return None
