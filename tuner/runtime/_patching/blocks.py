"""Recognises a Llama-style decoder block of Transformers, and runs it as four products around its own attention."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from tuner._core.blocks import MODEL_TYPES, PRODUCTS, in_block
from tuner._core.experts import GATES_BY_CLASS
from tuner._core.formats import BF12, DENSE
from tuner._core.problem import Problem, make_problem
from tuner.runtime._fused import gemm
from tuner.runtime._patching.exporting import is_any_export
from tuner.runtime._patching.merged import merge, normed_product
from tuner.runtime._patching.packed_layers import PackedLayer
from tuner.runtime._quantised.joined import JoinedLinear
from tuner.runtime._quantised.linear import QuantisedLinear
from tuner.runtime._request import DTYPES, Request
from tuner.runtime._tensors import has_memory

REWRITTEN = "it is not as Transformers wrote it"
_PACKED = PackedLayer, JoinedLinear
_SOURCES = tuple(f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES)


def is_class_of_block(kind: Any) -> bool:
    return kind.__module__ in _SOURCES and kind.__name__.endswith("DecoderLayer")


def is_as_written(module: Any, source: str) -> bool:
    """Whether its `forward` is still the one in that file. Libraries replace it on an instance or on the class."""
    return type(module).forward.__module__ == source and "forward" not in module.__dict__


class Block:
    """A block's parts as they are now. Make one for each call, since a program may change them at any time."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.attention, self.mlp = layer, layer.self_attn, layer.mlp
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        # The linear layers that make each of the four products.
        self.groups: list[list[Any]] = [
            [getattr(owner, f"{name}_proj", None) for name in names]
            for owner, names in (
                (self.attention, ("q", "k", "v")),
                (self.attention, ("o",)),
                (self.mlp, ("gate", "up")),
                (self.mlp, ("down",)),
            )
        ]
        self.linears = [linear for group in self.groups for linear in group]
        self.gate = GATES_BY_CLASS.get(type(getattr(self.mlp, "act_fn", None)).__name__)
        self.is_packed = all(isinstance(x, _PACKED) and x.is_in_block for x in self.linears)

    @property
    def is_quantised(self) -> bool:
        """Whether its layers are a checkpoint's, and have yet to be joined."""
        return all(type(linear) is QuantisedLinear for linear in self.linears)

    @property
    def parameters(self) -> list[Any]:
        """They are read by name: going through a dict would have compiled code check its order before each token."""
        weights = [part._parameters.get("weight") for part in (*self.norms, *self.linears)]
        return [x for x in (*weights, *(linear.bias for linear in self.linears)) if x is not None]

    def why_unsuited(self, *, once_joined: bool = False) -> str | None:
        """Quantised layers do not suit until they are joined. With `once_joined`, it answers for then."""
        source = type(self.layer).__module__
        if not all(is_as_written(part, source) for part in (self.attention, self.mlp, *self.norms)) or not self.gate:
            return REWRITTEN
        is_dense = not (self.is_packed or (once_joined and self.is_quantised))
        if any((is_dense and type(x) is not nn.Linear) or "forward" in x.__dict__ for x in self.linears):
            return "its projections are not plain linear layers"
        if any((x.bias is None) != (group[0].bias is None) for group in self.groups for x in group):
            return "only some of the layers that would merge have a bias"
        if any(x._parameters.get("weight") is None for x in (*self.norms, *(self.linears if is_dense else ()))):
            return "its weights are worked out on each call"
        parameters = self.parameters
        dtype, device = parameters[0].dtype, parameters[0].device
        if not all(has_memory(x) and x.dtype == dtype and x.device == device for x in parameters):
            return "its parameters are not ordinary ones of one type on one device"
        if isinstance(first := self.linears[0], QuantisedLinear) and first._dtype != dtype:
            return f"it is {dtype}, and its layers were packed for {first._dtype}"
        return None if dtype in (torch.bfloat16, torch.float16) else f"it is {dtype}"

    def takes(self, x: Any) -> bool:
        """Whether the fused block means the same for this call. It would pass over its parts' hooks and gradients."""
        if self.why_unsuited() or not has_memory(x) or x.dtype != self.norms[0].weight.dtype:
            return False
        parts = self.attention, self.mlp, self.mlp.act_fn, *self.norms, *self.linears
        if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
            return False
        if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
            return False
        if torch.is_autocast_enabled(x.device.type) or is_any_export():
            return False
        return not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.layer.parameters())))

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The arguments of `problems_of`, as values that torch.compile takes for constants."""
        sizes: list[Any] = [DTYPES[self.norms[0].weight.dtype], self.gate]
        for group in self.groups:
            sizes += sum(x.out_features for x in group), group[0].in_features, group[0].bias is not None
        return tuple(sizes)

    def merge(self) -> None:
        for group in self.groups:
            for name in ("weight", "bias"):
                if len(group) > 1 and group[0]._parameters.get(name) is not None:
                    merge([linear._parameters[name] for linear in group])

    def run(self, number: int, x: Any, keywords: dict[str, Any]) -> Any:
        qkv, out, gate_up, down = self.groups
        projected = self._normed(number, x, self.norms[0], qkv, None).split([linear.out_features for linear in qkv], -1)
        attention = _Attention(self.attention, projected)
        mixed, _ = type(self.attention).forward(attention, hidden_states=x, **{"attention_mask": None, **keywords})
        x = self._with_residual(number, mixed, out[0], x)
        return self._with_residual(number, self._normed(number, x, self.norms[1], gate_up, self.gate), down[0], x)

    def _normed(self, number: int, x: Any, norm: Any, group: list[Any], gate: str | None) -> Any:
        data, packing = group[0].block_weight if self.is_packed else (None, None)
        weights = [data] if self.is_packed else [linear.weight for linear in group]
        biases = [linear.bias for linear in group if linear.bias is not None]
        return normed_product(x, weights, biases, norm.weight, norm.variance_epsilon, gate, packing, number)

    def _with_residual(self, number: int, x: Any, linear: Any, residual: Any) -> Any:
        b, packing = linear.block_weight if self.is_packed else (linear.weight.t(), None)
        return gemm(number, Request(x, b, linear.bias, addend=residual, packing=packing), None)


class _Attention:
    """Stands for `self` in the attention's own `forward`, whose projections are done before and after it."""

    def __init__(self, module: Any, projected: tuple[Any, ...]) -> None:
        self._module, self._projected = module, projected

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def q_proj(self, _: Any) -> Any:
        return self._projected[0]

    def k_proj(self, _: Any) -> Any:
        return self._projected[1]

    def v_proj(self, _: Any) -> Any:
        return self._projected[2]

    def o_proj(self, mixed: Any) -> Any:
        return mixed


def problems_of(dtype: str, gate: str, *sizes: Any, is_packed: bool = False) -> list[Problem]:
    """`sizes` has each product's N, K and whether it has a bias, in turn. M is one."""
    kind: dict[str, Any] = {"dtype": dtype, "weights": BF12 if is_packed else DENSE}
    return [
        in_block(make_problem((1, n, k), epilogue="bias" if has_bias else "none", **kind), product, gate)
        for product, n, k, has_bias in zip(PRODUCTS, sizes[::3], sizes[1::3], sizes[2::3], strict=True)
    ]
