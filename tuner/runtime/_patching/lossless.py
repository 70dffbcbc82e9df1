"""Holds a model's bf16 weights as bf12, in layers that turn dense again for anything but a product."""

import functools
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tuner._core.experts import gate_of, with_gate
from tuner._core.formats import BF12
from tuner._core.packing import Packing
from tuner._core.problem import Problem, make_problem
from tuner.runtime._codes import unpack
from tuner.runtime._fused import gemm
from tuner.runtime._lossless import Unshrinkable, pack_bf12
from tuner.runtime._request import Request
from tuner.runtime._routing import is_experts, product_names, run_module
from tuner.runtime._tensors import autocast_dtype, is_foreign

# A correction holds a kernel up, and entries are timed on a tenth as many as this allows.
_MOST_CORRECTIONS = 1e-3


class _Held(NamedTuple):
    """One weight of a layer. `packing` is spelled, and `shape` is the one that was packed: [N, K] or [E, N, K]."""

    packing: str
    shape: tuple[int, ...]
    is_transposed: bool
    requires_grad: bool


def _dense(data: Any, packing: str) -> Any:
    return unpack(data, Packing.from_spelling(packing))


class PackedLayer(nn.Module):  # type: ignore[misc]
    """It comes before a layer's own class. Each weight in `_held` is a buffer, and None among the parameters."""

    _dense_class: type

    def _packed(self, name: str) -> Any:
        return getattr(self, f"{name}_bf12")

    def _copy(self, name: str) -> Any:
        held = self._held[name]
        weight = _dense(self._packed(name), held.packing).view(held.shape)
        return weight.mT.contiguous() if held.is_transposed else weight

    def _read(self, name: str) -> Any:
        """The reader may write to the weight, or come back on every call, and a copy would serve neither."""
        if torch.compiler.is_compiling():
            return self._copy(name)
        warnings.warn(
            f"A {type(self).__name__} is dense again, since its {name} was read.", RuntimeWarning, stacklevel=3
        )
        captured = [data for data in map(self._packed, self._held) if data.is_cuda]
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
        table = self._table
        restore(self)
        self._load_from_state_dict(state, prefix, *others)
        if reason := _pack(self, table):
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
        of_x = gradient @ _dense(context.saved_tensors[0], context.packing) if needs_x else None
        return of_x, gradient.reshape(-1, gradient.shape[-1]).sum(0) if needs_bias else None, None, None, None


def _is_bf16(x: Any) -> bool:
    """Whether PyTorch would multiply by this input in bf16, and a kernel can."""
    is_plain = not (is_foreign(x, x) or x.is_nested)
    return is_plain and x.dtype != torch.float64 and (autocast_dtype(x) or x.dtype) == torch.bfloat16


class _Linear(PackedLayer):
    def forward(self, input: Any) -> Any:
        self._warn_if_training()
        data, packing, bias, number = self.weight_bf12, self._held["weight"].packing, self.bias, self._table._number
        if not _is_bf16(input):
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


def pack_layers(model: Any, table: Any) -> dict[str, str]:
    """Packs each layer that the table has bf12 kernels for, and returns by its name why each other one stays dense."""
    # Only addresses are kept, so that each dense weight is freed as soon as it is packed.
    owners = Counter(x.data_ptr() for x in _plain_parameters(model))
    dense = {}
    for name, module in model.named_modules():
        if not (isinstance(module, nn.Linear) or is_experts(module)):
            continue
        is_shared = any(owners[x.data_ptr()] > 1 for x in _plain_parameters(module))
        if reason := "it shares a parameter" if is_shared else _pack(module, table):
            dense[name or type(module).__name__] = f"it stays dense, since {reason}"
    return dense


def _plain_parameters(model: Any) -> list[Any]:
    """A parameter comes once for each module that has it."""
    every = (x for module in model.modules() for x in module._parameters.values())
    return [x for x in every if type(x) is nn.Parameter and x.layout == torch.strided and not x.is_meta]


def _pack(module: Any, table: Any) -> str | None:
    """Returns the reason if it leaves the layer dense."""
    is_linear = isinstance(module, nn.Linear)
    names, is_transposed = (("weight",), False) if is_linear else (product_names(module), module.is_transposed)
    weights = [module._parameters.get(name) for name in names]
    if (is_linear and type(module) is not nn.Linear) or "forward" in vars(module):
        return "it is not run by its class's ordinary forward"
    if not all(type(x) is nn.Parameter and x.dtype == torch.bfloat16 and x.numel() and not x.is_meta for x in weights):
        return "its weight is not an ordinary bf16 parameter"
    matrices = [x.detach().mT if is_transposed else x.detach() for x in weights]
    has_bias = module.bias is not None if is_linear else module.has_bias
    first, *others = (_problem(x.shape, has_bias) for x in matrices)
    is_tuned = functools.partial(_is_tuned, table._dispatcher, matrices[0].device)
    first = next(filter(is_tuned, [with_gate(first, None if is_linear else gate_of(module))]), first)
    if not all(map(is_tuned, [first, *others])):
        return "no bf12 kernel was tuned for it"
    try:
        packed = [pack_bf12(x.flatten(0, -2), _MOST_CORRECTIONS * x.numel()) for x in matrices]
    except Unshrinkable as reason:
        return str(reason)
    module._table, module._gate, module._held = table, first.activation, {}
    for name, weight, matrix, data, problem in zip(names, weights, matrices, packed, [first, *others], strict=True):
        module._held[name] = _Held(problem.packing.spelling, tuple(matrix.shape), is_transposed, weight.requires_grad)
        module._parameters[name] = None
        module.register_buffer(f"{name}_bf12", data, persistent=False)
    module.__class__ = _packed_class(module.__class__, names)
    return None


def _problem(shape: tuple[int, ...], has_bias: bool) -> Problem:
    *experts, n, k = shape
    return make_problem((1, n, k), epilogue="bias" if has_bias else "none", weights=BF12, experts=sum(experts))


def _is_tuned(dispatcher: Any, device: Any, problem: Problem) -> bool:
    """Any tuned M serves them all. A model that is not yet on a GPU may be moved to any of the table's."""
    if device.type == "cuda":
        return dispatcher.find(device.index, problem, {}) is not None
    return any(dispatcher.index.find(card, problem).backend for card in dispatcher.index.cards)


def restore(module: Any) -> None:
    """Makes a layer as it was before it was packed, with new parameters that hold the same bits."""
    vars(module).pop("_kept_for_graphs", None)
    if not isinstance(module, PackedLayer):
        return
    with torch.inference_mode(False):
        weights = {name: nn.Parameter(module._copy(name), held.requires_grad) for name, held in module._held.items()}
    module.__class__ = module._dense_class
    module._parameters.update(weights)
    for name in (*(f"{name}_bf12" for name in weights), "_table", "_gate", "_held"):
        delattr(module, name)
