"""A model's `quantization_config`, where kernels take it."""

import math
from typing import NamedTuple

from tuner._core.formats import DENSE, FP8, GROUP_SIZES, QUANTISED, SCALE_BLOCK
from tuner._workloads.settings import Settings

_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
_EIGHT_BIT = {"float": "e4m3", "int": "int8"}


class Scheme(NamedTuple):
    """With no `dtype` the activations keep the model's. A `group_size` of 0 is a whole row."""

    dtype: str | None
    scaling: str | None
    weights: str = DENSE
    group_size: int = 0
    zero_points: bool = False

    def __str__(self) -> str:
        if self.weights == DENSE:
            return f"{self.dtype} with {self.scaling} scales"
        return f"{self.weights} weights{f' by {self.dtype} activations' * bool(self.dtype)}"


def read_scheme(settings: Settings) -> Scheme | None:
    """Reads a quantisation config.

    Returns None for one that no kernel takes, such as any with activation reordering.
    """
    method = (settings.text("quant_method") or "").lower()
    if method == "fp8":
        dtype, block = settings.text("fmt") or "e4m3", settings.get("weight_block_size")
        return Scheme(dtype, "block" if block else "tensor") if dtype in FP8 and block in (None, _BLOCK) else None
    if method in ("gptq", "awq"):
        asymmetric = settings.get("sym") is False if method == "gptq" else settings.get("zero_point") is not False
        size = 128 if settings.get("group_size") is None else settings.get("group_size")
        reordered = settings.get("desc_act") and size != -1 and not settings.get("static_groups")
        return None if reordered else _packed(f"int{settings.get('bits') or 4}", size, asymmetric)
    if method == "fbgemm_fp8":
        return Scheme("e4m3", "row")
    if method == "modelopt":
        return Scheme("e4m3", "tensor") if settings.text("quant_algo") == "FP8" else None
    groups = settings.section("config_groups")
    if method != "compressed-tensors" or groups is None:
        return None
    schemes = {_group_scheme(groups.section(name)) for name in settings.get("config_groups")}
    return schemes.pop() if len(schemes) == 1 else None


def _packed(weights: str, group_size: object, zero_points: bool) -> Scheme | None:
    """The scales of a longer group are repeated when it is packed."""
    if weights not in QUANTISED or type(group_size) is not int:
        return None
    size = 0 if group_size == -1 else math.gcd(group_size, GROUP_SIZES[0])
    return Scheme(None, None, weights, size, zero_points) if size in (0, *GROUP_SIZES) else None


def _narrow_weights(weights: Settings, inputs: Settings | None) -> Scheme | None:
    kind = f"{weights.text('type')}{weights.get('num_bits')}".replace("float8", "e4m3")
    strategy = weights.text("strategy") or ""
    size = {"group": weights.get("group_size"), "channel": -1, "tensor": -1}.get(strategy)
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    scheme = None if reordered else _packed(kind, size, weights.get("symmetric") is False)
    if not (scheme and inputs):
        return scheme
    dtype = _EIGHT_BIT.get(inputs.text("type") or "")
    scaling = {"tensor": "tensor", "token": "row"}.get(inputs.text("strategy") or "")
    fits = dtype and scaling and inputs.get("num_bits") == 8 and inputs.get("symmetric") is not False
    return scheme._replace(dtype=dtype, scaling=scaling) if fits else None


def _group_scheme(group: Settings | None) -> Scheme | None:
    weights, inputs = (group.section(name) if group else None for name in ("weights", "input_activations"))
    if weights and (not inputs or weights.get("num_bits") == 4):
        return _narrow_weights(weights, inputs)
    if not (weights and inputs) or weights.get("type") != inputs.get("type"):
        return None
    dtype = _EIGHT_BIT.get(weights.text("type") or "")
    if not dtype or any(side.get("num_bits") != 8 or side.get("symmetric") is False for side in (weights, inputs)):
        return None
    strategies = weights.text("strategy"), inputs.text("strategy")
    if strategies == ("block", "group"):
        fits = dtype in FP8 and weights.get("block_structure") == _BLOCK and inputs.get("group_size") == SCALE_BLOCK
        return Scheme(dtype, "block") if fits else None
    if strategies[0] in ("tensor", "channel") and strategies[1] in ("tensor", "token"):
        return Scheme(dtype, "tensor" if strategies == ("tensor", "tensor") else "row")
    return None
