"""The settings of a compressed-tensors checkpoint, as rules."""

from collections.abc import Callable, Iterator

from tuner._core.errors import UnsupportedError
from tuner._core.formats import SCALE_BLOCK, SPARSE, WEIGHTS
from tuner._core.quantisation.methods import checked_group_size, integer_scheme, require
from tuner._core.quantisation.names import named
from tuner._core.quantisation.scheme import Rule, Scheme
from tuner._core.settings import Settings

WRITER = "compressed-tensors"
_ANY_LAYER = "Linear"
_FP4 = {row.fp4_group_size: name for name, row in WEIGHTS.items() if row.fp4_group_size}
_EIGHT_BIT = {"float": "e4m3", "int": "int8"}


def read(settings: Settings) -> Iterator[Rule]:
    """A layer that is both quantised and 2:4 runs as a quantised one, with its zeros."""
    if settings.get("transform_config"):
        raise UnsupportedError("transform_config rotates the activations, which no kernel does.")
    is_ignored, sparsity = named(settings.names("ignore")), settings.section("sparsity_config") or Settings({})
    is_sparse = sparsity.text("sparsity_structure") == SPARSE
    require("sparsity_config.format", sparsity.text("format"), None, "dense", "sparse-24-bitmask")
    groups = [(_scheme(group), group.names("targets")) for group in settings.sections("config_groups").values()]
    if groups:
        yield Rule(None, is_ignored)
    # A group that names a layer comes before one that takes its class.
    yield from (Rule(scheme, named(targets)) for scheme, targets in groups)
    yield from (Rule(scheme) for scheme, targets in groups if _takes_any(targets))
    if is_sparse:
        yield Rule(None, named(sparsity.names("ignore")))
        yield Rule(Scheme(WRITER, SPARSE), _matcher(sparsity.names("targets")))


def _takes_any(targets: list[str]) -> bool:
    return not targets or _ANY_LAYER in targets


def _matcher(targets: list[str]) -> Callable[[str], object] | None:
    return None if _takes_any(targets) else named(targets)


def _scheme(group: Settings) -> Scheme | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights is None:
        return None
    scheme = _weights(weights)
    # Only 16-bit activations go with 4-bit floats, which is more exact than the checkpoint asks.
    return scheme if inputs is None or scheme.weights in _FP4.values() else _with_activations(scheme, inputs)


def _weights(weights: Settings) -> Scheme:
    kind, bits = weights.text("type") or "int", weights.size("num_bits", default=8)
    strategy = weights.text("strategy") or ("group" if weights.get("group_size") else "tensor")
    require("weights.type", kind, *_EIGHT_BIT)
    require("weights.num_bits", bits, *((4, 8) if kind == "float" else range(2, 9)))
    if (kind, bits) == ("float", 4):
        require("weights.group_size", size := weights.get("group_size"), *_FP4)
        return Scheme(WRITER, _FP4[size], group_size=size)
    require("weights.strategy", strategy, "tensor", "channel", "group", "block")
    if weights.text("scale_dtype") == "torch.uint8":
        raise UnsupportedError("The weights are MXFP8 or another 8-bit MX format, which no kernel takes.")
    rows, size = {"tensor": 0}.get(strategy, 1), weights.get("group_size") if strategy == "group" else -1
    if strategy == "block":
        require("weights.block_structure", weights.get("block_structure"), [SCALE_BLOCK, SCALE_BLOCK])
        rows = size = SCALE_BLOCK
    if kind == "int":
        return integer_scheme(WRITER, bits, size, weights.get("symmetric") is False)._replace(group_rows=rows)
    return Scheme(WRITER, "e4m3", group_size=checked_group_size(size), group_rows=rows)


def _with_activations(scheme: Scheme, inputs: Settings) -> Scheme:
    """A whole tensor's scale that is worked out on each call gives way to one for each token."""
    kind, strategy = inputs.text("type") or "int", inputs.text("strategy") or "tensor"
    require("input_activations.type", kind, *_EIGHT_BIT)
    require("input_activations.num_bits", inputs.size("num_bits", default=8), 8)
    require("input_activations.symmetric", inputs.get("symmetric"), None, True)
    scheme = scheme._replace(activations=_EIGHT_BIT[kind])
    if scheme.weights == scheme.activations == "e4m3" and scheme.group_rows == SCALE_BLOCK:
        require("input_activations.group_size", inputs.get("group_size"), SCALE_BLOCK)
        return scheme._replace(scaling="block")
    require("input_activations.strategy", strategy, "tensor", "token")
    is_plain = scheme.weights == scheme.activations and not (scheme.group_size or scheme.zero_points)
    if not (is_plain or scheme.weights == "int4"):
        raise UnsupportedError(f"No kernel takes {scheme.activations} activations by these {scheme.weights} weights.")
    is_static = strategy == "tensor" and not inputs.get("dynamic")
    is_one_scale = is_static and not (is_plain and scheme.group_rows)
    return scheme._replace(scaling="tensor" if is_one_scale else "row", is_static=is_static)
