"""Makes a module for each of a checkpoint's quantised layers, holding one layer's temporary tensors at a time."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tuner._core.errors import InputError
from tuner._core.formats import SPARSE
from tuner._core.quantisation import saved
from tuner._core.quantisation.scheme import Quantisation, Scheme
from tuner._core.support import why_unsupported
from tuner.runtime._checkpoints.naming import Names, Place, split_layers, unstacked
from tuner.runtime._quantised.linear import QuantisedLinear
from tuner.runtime._quantised.parts import Codes, Parts
from tuner.runtime._quantised.readers import read_codes
from tuner.runtime._quantised.storing import Unjoinable


class _Layer(NamedTuple):
    name: str
    tensors: dict[str, Any]
    scheme: Scheme
    place: Place | None


@dataclass
class Converter:
    """`modules` is by the model's path. `plain` is what Transformers is to load, by the checkpoint's names."""

    table: Any
    names: Names
    quantisation: Quantisation
    dtype: str
    device: Any
    modules: dict[str, QuantisedLinear] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)
    # By a layer's name, why it is held dense.
    dequantised: dict[str, str] = field(default_factory=dict)

    _keys: Collection[str] = ()

    def convert(self, tensors: Mapping[str, Any]) -> None:
        self._keys = tensors.keys()
        layers, self.plain = split_layers(tensors)
        if any(rule.scheme and rule.scheme.weights == SPARSE for rule in self.quantisation.rules):
            layers |= self._sparse_layers()
        # The layers that become one module, or that are the experts of one.
        owners: dict[str, list[_Layer]] = {}
        for name, own in layers.items():
            place = self.names.place(name)
            if place is None and not self.names.parameter(f"{name}.weight", converted=True):
                self.plain[f"{name}.weight"] = torch.empty(0)  # Transformers knows which extras a model may have
                continue
            layer = _Layer(name, own, self._scheme(name, own, place), place)
            owners.setdefault(place.path.rpartition(".")[0] if place and place.is_expert else name, []).append(layer)
        for owner, members in owners.items():
            try:
                self.modules |= self._joined(members)
            except Unjoinable as reason:
                self._require_every_expert(members[0])
                self.dequantised[owner] = f"it is held dequantised, since {reason}"
                for layer in members:
                    self._dequantise(layer)

    def _require_every_expert(self, one: _Layer) -> None:
        """Transformers would not say which is missing. Each kind of layer that some expert has, all must have."""
        if one.place is None or one.place.expert is None:
            return
        prefix = one.name.rsplit(".", 2)[0]
        present = {tuple(key[len(prefix) + 1 :].split(".")[:2]) for key in self._keys if key.startswith(f"{prefix}.")}
        kinds = sorted({pair[1] for pair in present if pair[0].isdigit()})
        for expert, kind in itertools.product(range(self.names.shape(one.place)[0]), kinds):
            if (str(expert), kind) not in present:
                raise InputError(f"{prefix}.{expert}.{kind} is missing. Download the checkpoint again.")

    def _sparse_layers(self) -> dict[str, dict[str, Any]]:
        """A 2:4 layer may be stored as a dense one, which only the settings tell apart."""
        found = {}
        for name in [key.removesuffix(".weight") for key in self.plain if key.endswith(".weight")]:
            place = self.names.place(name)
            scheme = place and not place.is_expert and self.quantisation.scheme_of(name, place.path)
            if scheme and scheme.weights == SPARSE:
                found[name] = {"weight": self.plain.pop(f"{name}.weight")}
        return found

    def _scheme(self, name: str, tensors: dict[str, Any], place: Place | None) -> Scheme:
        paths = [name] if place is None or place.is_expert else [name, place.path]
        if scheme := self.quantisation.scheme_of(*paths, is_quantised=True):
            return scheme
        raise InputError(f"{name} is quantised ({', '.join(tensors)}), and the quantisation settings exempt it.")

    def _joined(self, members: list[_Layer]) -> dict[str, QuantisedLinear]:
        by_path: dict[Place, list[_Layer]] = {}
        for layer in members:
            if layer.place is None:
                raise Unjoinable("the model does not run it as a linear layer")
            by_path.setdefault(Place(layer.place.path, layer.place.is_expert), []).append(layer)
        if len(by_path) == 1 and next(iter(by_path)).is_expert:
            raise Unjoinable("only some of its layers are quantised")
        return {place.path: self._module(place, layers) for place, layers in by_path.items()}

    def _module(self, place: Place, layers: list[_Layer]) -> QuantisedLinear:
        experts, n, k = self.names.shape(place)
        scheme = layers[0].scheme.for_experts() if experts else layers[0].scheme
        if any(layer.scheme != layers[0].scheme for layer in layers):
            raise Unjoinable("its layers are quantised in different ways")
        if reason := why_unsupported(problem := scheme.problem((1, n, k), self.dtype, experts=experts)):
            raise Unjoinable(f"no kernel takes it. {reason.rstrip('.')}")
        if not (problem.is_packed or scheme.activations):
            raise Unjoinable("no kernel takes 2:4 experts")
        module = QuantisedLinear(self.table, scheme, (n, k), self.dtype, self.device, experts)
        if scheme.writer == saved.WRITER:
            _restore(module, Parts(f"{layers[0].name}.", layers[0].tensors, self.device))
            return module
        starts = {_first_row(layer, experts, n): layer for layer in layers}
        is_whole = any(layer.place and layer.place.expert is None for layer in layers)
        rows = n * (experts or 1) if is_whole else n // layers[0].place.parts  # type: ignore[union-attr]
        if len(layers) * rows != n * (experts or 1) or len(starts) != len(layers):
            raise Unjoinable("only some of its layers are quantised")
        for first_row, layer in sorted(starts.items()):
            if (codes := self._codes(layer)).shape != (rows, k):
                raise InputError(f"{layer.name} is {list(codes.shape)}, and the model's config calls for {[rows, k]}.")
            module.fill(first_row, codes, layer.name)
        return module

    def _codes(self, layer: _Layer) -> Codes:
        tensors = unstacked(layer.name, layer.tensors) if _is_stacked(layer) else layer.tensors
        return read_codes(Parts(f"{layer.name}.", tensors, self.device), layer.scheme)

    def _dequantise(self, layer: _Layer) -> None:
        codes = self._codes(layer)
        module = QuantisedLinear(self.table, layer.scheme, codes.shape, self.dtype, self.device)
        module.fill(0, codes, layer.name)
        weight = module.weight.cpu()
        if layer.place and _is_stacked(layer):
            self.plain[layer.name] = weight.unflatten(0, (len(layer.tensors["scales"]), -1)).mT
        else:
            self.plain[f"{layer.name}.weight"] = weight


def _is_stacked(layer: _Layer) -> bool:
    return bool(layer.place and layer.place.is_expert and layer.place.expert is None)


def _first_row(layer: _Layer, experts: int, n: int) -> int:
    assert layer.place
    if (expert := layer.place.expert or 0) >= max(experts, 1):
        raise InputError(f"{layer.name} is one too many: the model's config has {experts} experts.")
    return expert * n + layer.place.part * n // layer.place.parts


def _restore(module: QuantisedLinear, parts: Parts) -> None:
    """Reads a layer that was saved as it runs."""
    if "order" in parts:
        module.order = parts.take("order", (torch.int32,), module.experts or 1, module.in_features).clone()
        if (module.order.sort().values != torch.arange(module.in_features, device=module.order.device)).any():
            raise parts.fault("order", "does not have each column once. Save the model again.")
    for name, buffer in module.named_buffers():
        if name != "order":
            buffer.copy_(parts.take(name, (buffer.dtype,), *buffer.shape))
    if module.packed is not None and not module.fits(module.packed):
        raise parts.fault("packed", f"is not packed for {module.extra_repr()}. Load it with the dtype that it had.")
    parts.require_all_taken()
