"""Packs a bf16 weight as bf12: it chooses each row's scale, and lists the values that no code can hold."""

import functools
from dataclasses import replace
from typing import Any

import torch

from tuner._core.formats import BF12, DENSE
from tuner._core.packing import BF12_SPAN, Packing
from tuner.runtime._bf12 import FRACTION_BITS, MAGNITUDE, MAX_SHIFT, SIGN, Parts, join_codes
from tuner.runtime._codes import blank, dense_values, row_blocks
from tuner.runtime._packable import require_kernel
from tuner.runtime._packer import require_tensors

_TOP_EXPONENT = 15  # of a code
_NOT_FINITE = 255


class Unshrinkable(Exception):
    """The weight is sound, but is better left dense. Its text is the reason."""


def _dense_packing(weight: Any) -> Packing:
    require_tensors(weight=weight)
    if weight.dtype != torch.bfloat16:
        raise TypeError(f"The weight is {weight.dtype}. Only torch.bfloat16 is packed without loss.")
    if weight.ndim != 2:
        raise ValueError(f"The weight is {list(weight.shape)}. It must be [N, K]; give experts' as flatten(0, 1).")
    require_kernel(packing := Packing(len(weight), weight.shape[1], "bf16", DENSE, 0, False))
    return packing


def pack_dense(weight: Any) -> Any:
    data = blank(packing := _dense_packing(weight), weight.device)
    dense_values(data, packing).view(torch.int16).copy_(weight.detach().view(torch.int16))
    return data


def pack_bf12(weight: Any, most_corrections: float = torch.inf) -> Any:
    dense = _dense_packing(weight)
    if dense.k % BF12_SPAN:
        raise Unshrinkable(f"{BF12_SPAN} does not divide its K")
    packing, bits = replace(dense, weights=BF12), weight.detach().view(torch.int16)
    if packing.size_bytes >= dense.size_bytes:
        raise Unshrinkable("its rows are too short to shrink")
    blocks, (shifts, counts) = row_blocks(packing), bits.new_empty((2, packing.n), dtype=torch.int64)
    for rows in blocks:
        shifts[rows], counts[rows] = _best_shifts(bits[rows])
    packing = replace(packing, corrections=int(counts.sum()))
    if packing.size_bytes >= dense.size_bytes or packing.corrections > most_corrections:
        raise Unshrinkable(f"{packing.corrections / weight.numel():.2%} of its values do not fit 12 bits")

    parts, written = Parts(data := blank(packing, weight.device), packing), 0
    parts.write_records(shifts, counts)
    for rows in blocks:
        block, shift = bits[rows], shifts[rows, None].short()
        first, end = _fitting_shifts(block)
        misfits = (shift < first) | (shift >= end)
        parts.codes[rows] = join_codes(_codes(block, shift).masked_fill_(misfits, 0))
        owners, ks = misfits.nonzero(as_tuple=True)
        parts.write_corrections(written, owners + rows.start, ks, block[owners, ks])
        written += len(ks)
    return data


def _fitting_shifts(bits: Any) -> list[Any]:
    """Returns the first shift with which a code holds each value exactly, and the one after the last."""
    indices = (bits & MAGNITUDE).int().flatten()
    return [table.index_select(0, indices).view(bits.shape) for table in _shift_tables(bits.device)]


@functools.cache
def _shift_tables(device: Any) -> tuple[Any, Any]:
    """A shift must bring the exponent down to a code's, yet leave the lowest set bit within a subnormal's."""
    magnitudes = torch.arange(MAGNITUDE + 1, dtype=torch.int16, device=device)
    exponents, significands = _fields(magnitudes)
    trailing_zeros: Any = sum(significands % (2 << bit) == 0 for bit in range(FRACTION_BITS))
    end = (exponents.clamp(min=1) + trailing_zeros).masked_fill(magnitudes == 0, MAX_SHIFT + 1)
    first = (exponents - _TOP_EXPONENT).masked_fill(exponents == _NOT_FINITE, MAX_SHIFT + 1)
    return first.clamp(0, MAX_SHIFT + 1).short(), end.clamp(max=MAX_SHIFT + 1).short()


def _fields(magnitudes: Any) -> tuple[Any, Any]:
    """Returns the exponent's field, and the fraction with its leading one."""
    exponents = magnitudes >> FRACTION_BITS
    return exponents, magnitudes - ((exponents - 1).clamp(min=0) << FRACTION_BITS)


def _best_shifts(bits: Any) -> tuple[Any, Any]:
    """Returns the least shift that fits the most of each row, and how many values it leaves.

    So an outlier becomes one correction, rather than pushing the rest of its row out of range.
    """
    changes = bits.new_zeros((len(bits), MAX_SHIFT + 2), dtype=torch.int32)
    for bounds, change in zip(_fitting_shifts(bits), (1, -1), strict=True):
        changes.scatter_add_(1, bounds.long(), changes.new_full((), change).expand(bits.shape))
    fitting = changes[:, :-1].cumsum(1, dtype=torch.int32)
    return fitting.argmax(1), bits.shape[1] - fitting.amax(1)


def _codes(bits: Any, shifts: Any) -> Any:
    """Returns the bits of each value over two to the power of its row's shift. They are right only where it fits."""
    magnitudes = bits & MAGNITUDE
    exponents, significands = _fields(magnitudes)
    subnormal = significands >> (shifts + 1 - exponents.clamp(min=1)).clamp(0, FRACTION_BITS + 1)
    return torch.where(exponents > shifts, magnitudes - (shifts << FRACTION_BITS), subnormal) | bits & SIGN
