"""The settings of GPTQ, AWQ, fp8, MXFP4 and ModelOpt checkpoints, as rules."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner._core.errors import UnsupportedError
from tuner._core.formats import GROUP_SIZES, SCALE_BLOCK, WEIGHTS
from tuner._core.quantisation.names import containing, expressions, globbed, is_head
from tuner._core.quantisation.scheme import Rule, Scheme
from tuner._core.settings import Settings

_GPTQ_BITS = 2, 3, 4, 8
_MODELOPT = {
    "FP8": Scheme("modelopt", "e4m3", group_rows=0, activations="e4m3", scaling="tensor", is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("modelopt", "e4m3", activations="e4m3", scaling="row"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Scheme("modelopt", "nvfp4", group_size=WEIGHTS["nvfp4"].fp4_group_size)),
}


def require(what: str, value: Any, *known: Any) -> None:
    if value not in known:
        choices = " or ".join(str(choice) for choice in known if choice is not None)
        raise UnsupportedError(f"{what} is {value!r:.40}, and kernels take only {choices or 'none'}.")


def integer_scheme(writer: str, bits: int, group_size: Any, zero_points: bool) -> Scheme:
    return Scheme(writer, "int4" if bits <= 4 else "int8", bits, checked_group_size(group_size), 1, zero_points)


def checked_group_size(size: Any) -> int:
    """Configs spell a whole row as -1."""
    if type(size) is not int or (size != -1 and (size < 1 or size % GROUP_SIZES[-1])):
        raise UnsupportedError(f"group_size is {size!r:.40}, and kernels take only multiples of {GROUP_SIZES[-1]}.")
    return max(size, 0)


def _exempt(settings: Settings) -> Rule:
    return Rule(None, containing(settings.names("modules_to_not_convert") + settings.names("ignored_layers")))


def gptq(settings: Settings) -> Iterator[Rule]:
    """`dynamic` has regular expressions. One after `-:` exempts layers, and any other gives them settings."""
    writer = settings.text("checkpoint_format", "format") or "gptq"
    require("checkpoint_format", "marlin" if settings.get("is_marlin_format") else writer, "gptq", "gptq_v2")
    require("pack_dtype", settings.text("pack_dtype"), None, "int32")

    def scheme(own: Mapping[str, Any]) -> Scheme:
        bits, size, is_symmetric = (
            own.get(key, settings.get(key) if settings.get(key) is not None else default)
            for key, default in (("bits", 4), ("group_size", 128), ("sym", True))
        )
        require("bits", bits, *_GPTQ_BITS)
        return integer_scheme(writer, int(bits), size, not is_symmetric)

    if not settings.get("lm_head"):
        yield Rule(None, is_head)
    yield _exempt(settings)
    for pattern, own in settings.sections("dynamic").items():
        matches = expressions([pattern.removeprefix("-:").removeprefix("+:")])
        yield Rule(None if pattern.startswith("-:") else scheme(own.values), matches)
    yield Rule(scheme({}), is_head)
    listed = settings.names("modules_in_block_to_quantize")
    yield Rule(scheme({}), containing(listed) if listed else None)


def awq(settings: Settings) -> Iterator[Rule]:
    require("version", (settings.text("version", "format") or "gemm").lower(), "gemm")
    require("bits", settings.size("bits", "w_bit", default=4), 4)
    size = settings.get("group_size") or settings.get("q_group_size") or 128
    yield _exempt(settings)
    yield Rule(integer_scheme("awq", 4, size, settings.get("zero_point") is not False))


def fp8(settings: Settings) -> Iterator[Rule]:
    require("fmt", settings.text("fmt"), None, "e4m3", "float8_e4m3fn")
    require("weight_block_size", block := settings.get("weight_block_size"), None, [SCALE_BLOCK, SCALE_BLOCK])
    require("activation_scheme", activations := settings.text("activation_scheme"), None, "dynamic", "static")
    yield from _listed_by_modelopt(settings)
    yield _exempt(settings)
    if block:
        yield Rule(Scheme("fp8", "e4m3", 0, SCALE_BLOCK, SCALE_BLOCK, activations="e4m3", scaling="block"))
    elif activations == "static":
        yield Rule(Scheme("fp8", "e4m3", group_rows=0, activations="e4m3", scaling="tensor", is_static=True))
    else:
        yield Rule(Scheme("fp8", "e4m3", activations="e4m3", scaling="row"))


def mxfp4(settings: Settings) -> Iterator[Rule]:
    yield _exempt(settings)
    yield Rule(Scheme("mxfp4", "mxfp4", group_size=WEIGHTS["mxfp4"].fp4_group_size), containing(["experts"]))


def modelopt(settings: Settings) -> Iterator[Rule]:
    yield Rule(None, globbed(settings.names("ignore") + settings.names("exclude_modules")))
    if settings.text("quant_algo") == "MIXED_PRECISION":
        yield from _listed_by_modelopt(settings)
    else:
        yield Rule(_modelopt_scheme(settings))


def _listed_by_modelopt(settings: Settings) -> Iterator[Rule]:
    layers: dict[Scheme, list[str]] = {}
    for name, own in settings.sections("quantized_layers").items():
        layers.setdefault(_modelopt_scheme(own), []).append(name)
    return (Rule(scheme, containing(names)) for scheme, names in layers.items())


def _modelopt_scheme(settings: Settings) -> Scheme:
    require("quant_algo", algorithm := settings.text("quant_algo") or "", *_MODELOPT)
    scheme = _MODELOPT[algorithm]
    if scheme.group_size:
        require("group_size", settings.get("group_size"), None, scheme.group_size)
    return scheme
