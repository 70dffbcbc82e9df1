"""The registry of kernel families. Each is one module here, one template and one search space."""

from dataclasses import MISSING, fields

from tuner._core.kernel import Knob, Variant
from tuner._kernels.families.config import Config
from tuner._kernels.families.gemv import Gemv
from tuner._kernels.families.mma import Mma
from tuner._kernels.families.qgemv import Qgemv
from tuner._kernels.families.simt import Simt
from tuner._kernels.families.skinny import Skinny
from tuner._kernels.families.starting import STARTING_KNOBS
from tuner._kernels.families.wgmma import Wgmma

FAMILIES: dict[str, type[Config]] = {config.family: config for config in (Mma, Wgmma, Skinny, Gemv, Qgemv, Simt)}


def config_of(variant: Variant) -> Config | None:
    """Returns today's config for a stored variant, if there is one. A knob that was added since has its default."""
    family, knobs = FAMILIES.get(variant.family), variant.config
    if family is None or any(field.default is MISSING and field.name not in knobs for field in fields(family)):
        return None
    domains = {**STARTING_KNOBS, **family.domains}
    return family(**knobs) if all(value in domains.get(knob, ()) for knob, value in knobs.items()) else None


def point_of(variant: Variant) -> tuple[str, tuple[tuple[str, Knob], ...]]:
    """Returns its place in today's space. That has any knobs that were added since, and no way of starting."""
    if config := config_of(variant):
        return variant.family, tuple(knob for knob in config.knobs if knob[0] not in STARTING_KNOBS)
    return variant.family, variant.knobs
