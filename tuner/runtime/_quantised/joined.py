"""The quantised layers of a fused block, where those with one input keep their codes as one packed weight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tuner._core.packing import HEADER_BYTES, ROWS_AT_BYTE, Packing
from tuner.runtime._codes import blank, copy_rows, factors_of, parts_of
from tuner.runtime._quantised.linear import QuantisedLinear


def _packed_rows(data: Any, spelling: str, first_row: int, rows: int) -> Any:
    """Nothing comes from the host, not even the header, so a CUDA graph can capture this."""
    whole = Packing.from_spelling(spelling)
    own, chosen = replace(whole, n=rows), slice(first_row, first_row + rows)
    part = data.new_zeros(own.size_bytes)
    part[:HEADER_BYTES] = data[:HEADER_BYTES]
    part[ROWS_AT_BYTE : ROWS_AT_BYTE + 4].view(torch.int32).fill_(rows)
    sources = *parts_of(data, whole), factors_of(data, whole)
    for target, source in zip((*parts_of(part, own), factors_of(part, own)), sources, strict=True):
        target.copy_(source[chosen])
    return part


# It is an op so that a compiler need not trace it.
_cut = torch.library.custom_op(
    "gemm_tuner::packed_rows",
    _packed_rows,
    mutates_args=(),
    schema="(Tensor data, str packing, int first_row, int rows) -> Tensor",
)
_cut.register_fake(
    lambda data, spelling, _, rows: data.new_empty(replace(Packing.from_spelling(spelling), n=rows).size_bytes)
)


class JoinedLinear(QuantisedLinear):
    """The first of `_group` keeps the buffer `joined`, whose rows from `_first_row` on are this layer's."""

    is_in_block = True

    @property
    def block_weight(self) -> tuple[Any, str]:
        """The first of a group gives the group's packed bytes, and their packing."""
        return self.joined, self._joined_packing

    @property
    def packed(self) -> Any:
        """A copy, unless the layer is a group by itself."""
        data, packing = self._group[0].block_weight
        return data if len(self._group) == 1 else _cut(data, packing, self._first_row, self.out_features)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}packed"] = self.packed

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """The last three arguments gather the missing keys, the unexpected ones and the errors."""
        key, own, (data, packing) = f"{prefix}packed", self.problem.packing, self._group[0].block_weight
        if key not in state:
            others[-3].append(key)
        elif state[key].shape != (own.size_bytes,) or not self.fits(state[key]):
            others[-1].append(self.misfit(key))
        else:
            rows = slice(self._first_row, self._first_row + own.n)
            copy_rows(data, Packing.from_spelling(packing), rows, state[key].to(data.device).contiguous(), own)
        super()._load_from_state_dict({name: x for name, x in state.items() if name != key}, prefix, *others)


def why_unjoinable(groups: Sequence[Sequence[Any]]) -> str | None:
    for group in groups:
        for layer in group:
            if layer.problem.scaling != "none" or not layer.problem.is_packed:
                return "its activations are quantised"
            if layer.order is not None or layer.problem.k != layer.in_features:
                return "a layer reorders or pads its input"
            if replace(layer.problem, n=1) != replace(group[0].problem, n=1):
                return "the layers that would merge are not quantised alike"
    return None


def join(groups: Sequence[Sequence[Any]]) -> None:
    for group in map(tuple, groups):
        packing = replace(group[0].problem.packing, n=sum(layer.out_features for layer in group))
        with torch.inference_mode(False):
            data = blank(packing, group[0].packed.device) if len(group) > 1 else group[0].packed
        first_row = 0
        for layer in group:
            if len(group) > 1:
                rows = slice(first_row, first_row + layer.out_features)
                copy_rows(data, packing, rows, layer.packed, layer.problem.packing)
            layer._group, layer._first_row, layer._joined_packing = group, first_row, packing.spelling
            layer._buffers["packed"] = None
            layer.register_buffer("joined", None if first_row else data, persistent=False)
            layer.__class__ = JoinedLinear
            first_row += layer.out_features


def part(layer: Any) -> None:
    """Gives a layer, and the others of its group, their own weights again."""
    for member in reversed(layer._group) if isinstance(layer, JoinedLinear) else ():  # the first keeps the bytes
        with torch.inference_mode(False):
            member._buffers["packed"] = member.packed
        member.__class__ = QuantisedLinear
        for name in ("joined", "_group", "_first_row", "_joined_packing"):
            delattr(member, name)
