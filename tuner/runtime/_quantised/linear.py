"""The module that stands for a quantised linear layer, or for one product of all the experts of a layer."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tuner._core.errors import InputError
from tuner._core.formats import SCALE_BLOCK
from tuner._core.packing import HEADER_BYTES
from tuner._core.quantisation.scheme import Scheme
from tuner.runtime._codes import unpack
from tuner.runtime._fused import gemm
from tuner.runtime._quantised.activations import quantise
from tuner.runtime._quantised.parts import Codes
from tuner.runtime._quantised.storing import blank_buffers, store
from tuner.runtime._request import TORCH_DTYPES, Request


class QuantisedLinear(nn.Module):  # type: ignore[misc]
    """`shape` is [N, K], of one expert if there are any. An input of another type than `dtype` is converted."""

    def __init__(
        self, table: Any, scheme: Scheme, shape: tuple[int, int], dtype: str, device: Any, experts: int = 0
    ) -> None:
        super().__init__()
        self.table, self.scheme, self.experts = table, scheme, experts
        self.out_features, self.in_features = shape
        self.problem = problem = scheme.problem((1, *shape), dtype, experts=experts)
        self._packing = problem.packing.spelling if problem.is_packed else None
        self._dtype, self._input_dtype = TORCH_DTYPES[dtype], TORCH_DTYPES[problem.dtype]
        # Before each token, compiled code checks every attribute and method that it read, of every layer. A tuple of
        # constants is one check, and a function outside the class none.
        self._constants = table._number, self._packing, problem.k - self.in_features, problem.scaling, self._dtype
        for name, buffer in blank_buffers(problem, scheme, device).items():
            self.register_buffer(name, buffer)
        self.register_parameter("bias", None)

    def fill(self, first_row: int, codes: Codes, name: str) -> None:
        try:
            store(self._buffers, self.problem, self.scheme, first_row, codes)
        except ValueError as error:
            raise InputError(f"{name} cannot be packed: {error}") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In another process the table has another number."""
        super().__setstate__(state)
        self._constants = self.table._number, *self._constants[1:]

    def forward(self, x: Any) -> Any:
        return product(self, x, self.bias)

    def _by_expert(self, rows: Any) -> Any:
        return rows.unflatten(0, (self.experts, -1)) if self.experts else rows

    @property
    def weight(self) -> Any:
        """A dense copy, [N, K] or [E, N, K], made on each use. Writing to it changes nothing."""
        n, k = self.out_features, self.in_features
        if self._packing:
            weight = self._by_expert(unpack(self.packed, self.problem.packing)[:, :k])
        else:
            scales = self._by_expert(self.scales.view(torch.float32))
            if self.problem.scaling == "block":
                scales = scales.repeat_interleave(SCALE_BLOCK, -2).repeat_interleave(SCALE_BLOCK, -1)[..., :n, :k]
            weight = self._by_expert(self.codes.view(self._input_dtype)).float() * scales
        if self.order is not None:
            places = self.order.argsort()
            weight = weight.gather(-1, (places.unsqueeze(1) if self.experts else places).expand_as(weight))
        return weight.to(self._dtype)

    def fits(self, packed: Any) -> bool:
        """Two packings can have one size, so only the header tells."""
        return bool(packed[:HEADER_BYTES].tolist() == list(self.problem.packing.header()))

    def misfit(self, key: str) -> str:
        return f"{key} is not packed as this layer is, which is {self.extra_repr()}."

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """The last argument gathers the errors."""
        if self._packing and f"{prefix}packed" in state and not self.fits(state[f"{prefix}packed"]):
            others[-1].append(self.misfit(f"{prefix}packed"))
        else:
            super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        sizes = [self.experts] * bool(self.experts) + [self.out_features, self.in_features]
        return f"{sizes} {self.problem.kind}"


def product(layer: QuantisedLinear, x: Any, bias: Any, activation: str | None = None, expert_rows: Any = None) -> Any:
    """A gradient cannot pass through quantised activations, so a call that needs one does without them."""
    number, packing, padding, scaling, dtype = layer._constants
    a = x if x.dtype == dtype else x.to(dtype)
    bias = bias if bias is None or bias.dtype == dtype else bias.to(dtype)
    request = Request(a, layer.packed, bias, expert_rows=expert_rows, activation=activation, packing=packing)
    if scaling == "none":
        request.a = _arranged(layer, a, padding, expert_rows)
    elif torch.is_grad_enabled() and x.requires_grad:
        request.b, request.packing = layer.weight.mT, None
    else:
        a = _arranged(layer, a, padding, expert_rows)
        static = None if layer.input_scale is None else layer.input_scale.view(torch.float32)
        request.a, request.a_scale = quantise(a.reshape(-1, a.shape[-1]), layer._input_dtype, scaling, static)
        request.out_dtype = dtype
        if packing is None:
            request.b = layer._by_expert(layer.codes.view(layer._input_dtype)).mT
            request.b_scale = layer._by_expert(layer.scales.view(torch.float32)).mT
    y = gemm(number, request, None)
    y = y if y.ndim == x.ndim else y.view(*x.shape[:-1], y.shape[-1])
    return y if x.dtype == y.dtype or torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)


def _arranged(layer: QuantisedLinear, x: Any, padding: int, expert_rows: Any) -> Any:
    """Orders and pads the input's columns as the weight's are."""
    order = layer.order
    if (order is not None or padding) and x.shape[-1] != layer.in_features:
        raise ValueError(f"The input is {list(x.shape)}. It must be [..., {layer.in_features}].")
    if order is not None and expert_rows is None:
        x = x.index_select(-1, order[0])
    elif order is not None:
        experts = torch.searchsorted(expert_rows.cumsum(0), torch.arange(x.shape[0], device=x.device), right=True)
        x = x.gather(1, order[experts.clamp(max=layer.experts - 1)].long())
    return functional.pad(x, (0, padding)) if padding else x
