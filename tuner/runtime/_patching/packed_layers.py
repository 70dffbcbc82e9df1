"""Holds a model's bf16 weights as bf12, in layers that turn dense again for anything but a product."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tuner._core.formats import BF12
from tuner._core.packing import Packing
from tuner.runtime._codes import unpack
from tuner.runtime._fused import gemm
from tuner.runtime._lossless import Unshrinkable, pack_bf12
from tuner.runtime._request import Request
from tuner.runtime._routing import product_names, run_module
from tuner.runtime._tensors import autocast_dtype, is_foreign

# A correction holds a kernel up, and entries are timed on a tenth as many as this allows.
_MOST_CORRECTIONS = 1e-3


class _Held(NamedTuple):
    """One weight of a layer. `packing` is spelled, and from `first_row` on it has this `shape`: [N, K] or [E, N, K]."""

    packing: str
    first_row: int
    shape: tuple[int, ...]
    is_transposed: bool
    requires_grad: bool


def _unpack_rows(data: Any, packing: str, first_row: int, rows: int) -> Any:
    return unpack(data, Packing.from_spelling(packing), slice(first_row, first_row + rows))


# It is an op so that a compiler need not trace it.
_dense = torch.library.custom_op(
    "gemm_tuner::unpack_rows",
    _unpack_rows,
    mutates_args=(),
    schema="(Tensor data, str packing, SymInt first_row, SymInt rows) -> Tensor",
)
_dense.register_fake(
    lambda data, packing, _, rows: data.new_empty((rows, Packing.from_spelling(packing).k), dtype=torch.bfloat16)
)


class PackedLayer(nn.Module):  # type: ignore[misc]
    """It comes before a layer's own class. Each weight in `_held` is a buffer, and None among the parameters."""

    _dense_class: type

    @property
    def is_in_block(self) -> bool:
        return len(self._block) > 0

    @property
    def _groups(self) -> Sequence[Sequence[Any]]:
        return self._block or ((self,),)

    def _packed(self, name: str) -> Any:
        return getattr(self._keeper[0] if self._keeper else self, f"{name}_bf12")

    def _copy(self, name: str) -> Any:
        held = self._held[name]
        weight = _dense(self._packed(name), held.packing, held.first_row, math.prod(held.shape[:-1])).view(held.shape)
        return weight.mT.contiguous() if held.is_transposed else weight

    def _read(self, name: str) -> Any:
        """The reader may write to the weight, or come back on every call, and a copy would serve neither."""
        if torch.compiler.is_compiling():
            return self._copy(name)
        warnings.warn(
            f"A {type(self).__name__} is dense again, since its {name} was read.", RuntimeWarning, stacklevel=3
        )
        captured = [data for group in self._groups for data in group[0].buffers() if data.is_cuda]
        restore(self)
        self._kept_for_graphs = captured  # which would otherwise read freed memory
        return getattr(self, name)

    def _warn_if_training(self) -> None:
        is_training = self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if is_training and any(held.requires_grad for held in self._held.values()):
            text = "A lossless weight gets no gradient. To train it call unpatch, and otherwise eval or no_grad."
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: self._copy(name) for name in self._held})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if not any(prefix + name in state for name in self._held):
            others[2].extend(prefix + name for name in self._held)  # the missing keys
            super()._load_from_state_dict(state, prefix, *others)
            return
        packed_with = self._groups, self._table, self._gate
        restore(self)
        self._load_from_state_dict(state, prefix, *others)
        try:
            hold(*packed_with)
        except Unshrinkable as reason:
            warnings.warn(f"The layer {prefix[:-1]!r} is dense again, since {reason}.", RuntimeWarning, stacklevel=1)

    def _apply(self, convert: Any, *others: Any, **keywords: Any) -> Any:
        if convert(self._packed(next(iter(self._held))).new_empty(0, dtype=torch.bfloat16)).dtype == torch.bfloat16:
            return super()._apply(convert, *others, **keywords)
        restore(self)
        return self._apply(convert, *others, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, (self._dense_class, tuple(self._held)), *super().__reduce_ex__(max(2, protocol))[2:]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """The forward pass runs a kernel, and keeps no dense copy for the backward one."""

    @staticmethod
    def forward(context: Any, x: Any, bias: Any, data: Any, packing: str, number: int) -> Any:
        context.save_for_backward(data)
        context.packing = packing
        return gemm(number, Request(x, data, bias, packing=packing), None)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        needs_x, needs_bias, *_ = context.needs_input_grad
        of_x = gradient @ _dense(context.saved_tensors[0], context.packing, 0, gradient.shape[-1]) if needs_x else None
        return of_x, gradient.reshape(-1, gradient.shape[-1]).sum(0) if needs_bias else None, None, None, None


def _is_bf16(x: Any) -> bool:
    """Whether PyTorch would multiply by this input in bf16, and a kernel can."""
    is_plain = not (is_foreign(x, x) or x.is_nested)
    return is_plain and x.dtype != torch.float64 and (autocast_dtype(x) or x.dtype) == torch.bfloat16


class _Linear(PackedLayer):
    @property
    def packing(self) -> str:
        return str(self._held["weight"].packing)

    @property
    def block_weight(self) -> tuple[Any, str]:
        """The first of a group gives the group's packed bytes, and their packing."""
        return self.weight_bf12, self.packing

    def forward(self, input: Any) -> Any:
        self._warn_if_training()
        data, packing, bias, number = self.weight_bf12, self.packing, self.bias, self._table._number
        if self.is_in_block or not _is_bf16(input):
            if not torch.compiler.is_compiling():
                cause = "its block has hooks, gradients or autocast" if self.is_in_block else "its input is not bf16"
                warnings.warn(f"A lossless weight is slowly unpacked, since {cause}.", RuntimeWarning, stacklevel=1)
            return functional.linear(input, self._copy("weight"), bias)
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            return _Differentiable.apply(input.contiguous(), bias, data, packing, number)
        return gemm(number, Request(input.contiguous(), data, bias, packing=packing), None)


class _Experts(PackedLayer):
    def forward(self, hidden_states: Any, top_k_index: Any = None, top_k_weights: Any = None) -> Any:
        self._warn_if_training()
        experts = self._held["down_proj"].shape[0]
        return run_module(self, hidden_states, top_k_index, top_k_weights, self._gate, _Experts._product, experts)

    def _product(self, name: str, rows: Any, bias: Any, activation: str | None, counts: Any) -> Any:
        request = Request(rows, self._packed(name), bias, expert_rows=counts, activation=activation)
        request.packing = self._held[name].packing
        return gemm(self._table._number, request, None)


def _weight_property(name: str) -> property:
    return property(lambda layer: layer._read(name))


@functools.cache
def _packed_class(base: Any, names: tuple[str, ...]) -> Any:
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: _weight_property(name) for name in names}
    return type(base.__name__, (_Linear if base is nn.Linear else _Experts, base), members | {"_dense_class": base})


def _new(base: Any, names: tuple[str, ...]) -> Any:
    return base.__new__(_packed_class(base, names))


def hold(groups: Sequence[Sequence[Any]], table: Any, gate: str | None = None) -> None:
    """Packs each group of layers as one weight, which the first of them keeps, or raises `Unshrinkable`.

    Several groups are those of a fused block. They are all packed or none is, and they turn dense together.
    """
    packed = {(group[0], name): _pack(group, name) for group in groups for name in weight_names(group[0])}
    block = tuple(map(tuple, groups)) if len(groups) > 1 else ()
    for group in groups:
        names, first_row = weight_names(group[0]), 0
        for module in group:
            module._table, module._gate, module._block, module._held = table, gate, block, {}
            module._keeper = () if module is group[0] else (group[0],)  # in a tuple, it is not a child
            for name in names:
                data, packing = packed[group[0], name]
                shape, wants_gradient = tuple(matrix_of(module, name).shape), module._parameters[name].requires_grad
                module._held[name] = _Held(packing, first_row, shape, _is_transposed(module), wants_gradient)
                module._parameters[name] = None
                module.register_buffer(f"{name}_bf12", None if module._keeper else data, persistent=False)
            first_row += shape[0]
            module.__class__ = _packed_class(module.__class__, names)


def weight_names(module: Any) -> tuple[str, ...]:
    return ("weight",) if isinstance(module, nn.Linear) else product_names(module)


def _is_transposed(module: Any) -> bool:
    return not isinstance(module, nn.Linear) and module.is_transposed


def matrix_of(module: Any, name: str) -> Any:
    """Returns a dense weight as [N, K] or [E, N, K]."""
    weight = module._parameters[name].detach()
    return weight.mT if _is_transposed(module) else weight


def _pack(group: Sequence[Any], name: str) -> tuple[Any, str]:
    parts = [matrix_of(module, name).flatten(0, -2) for module in group]
    matrix = torch.cat(parts) if len(parts) > 1 else parts[0]
    if matrix.dtype != torch.bfloat16:
        raise Unshrinkable(f"it is {matrix.dtype}")
    packing = Packing(len(matrix), matrix.shape[1], "bf16", BF12, 0, False)
    return pack_bf12(matrix, _MOST_CORRECTIONS * matrix.numel()), packing.spelling


def restore(layer: Any) -> None:
    """Makes a layer as it was before it was packed, with new parameters that hold the same bits."""
    vars(layer).pop("_kept_for_graphs", None)
    for group in layer._groups if isinstance(layer, PackedLayer) else ():
        for module in reversed(group):  # the first keeps the bytes
            with torch.inference_mode(False):
                weights = {name: nn.Parameter(module._copy(name), x.requires_grad) for name, x in module._held.items()}
            module.__class__ = module._dense_class
            module._parameters.update(weights)
            for name in (*(f"{name}_bf12" for name in weights), "_table", "_gate", "_block", "_keeper", "_held"):
                delattr(module, name)
