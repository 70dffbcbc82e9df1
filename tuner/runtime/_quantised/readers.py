"""Reads a layer's tensors as each format's writer lays them out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tuner._core.formats import SPARSE, WEIGHTS
from tuner._core.hardware import ceil_div
from tuner._core.quantisation.scheme import Scheme
from tuner.runtime._codes import split_fields
from tuner.runtime._gptq import ONE_IN_EACH_FIELD
from tuner.runtime._packer import first_place
from tuner.runtime._quantised.parts import FLOATS, Codes, Parts

# A layer that has one of these is not a plain one.
MARKS = "qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv", "compressed", "bitmask"
_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
# The field of an AWQ word that holds each of its eight rows.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def read_codes(parts: Parts, scheme: Scheme) -> Codes:
    codes = (_fp4 if WEIGHTS[scheme.weights].fp4_group_size else _READERS[scheme.writer])(parts, scheme)
    if scheme.is_static:
        codes = codes._replace(input_scale=parts.take_scales("input_scale", 1).float())
        if codes.input_scale <= 0:
            raise parts.fault("input_scale", "is not above zero. Calibrate the model again.")
    # Activations that keep their 16 bits, or are scaled on each call, have no use for these.
    parts.drop("input_scale", "input_global_scale", "input_scale_ub")
    parts.drop_zeros("weight_zero_point", "input_zero_point")
    parts.require_all_taken()
    return codes


def _fields(words: Any, bits: int) -> Any:
    """Reads each row as a stream of bits, lowest first, in which a field may span two words."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return split_fields(octets, bits).flatten(1)
    starts = torch.arange(0, 8 * octets.shape[1] - bits + 1, bits, device=words.device)
    pairs = octets.short() | functional.pad(octets[:, 1:], (0, 1)).short() << 8
    return (pairs[:, starts // 8] >> (starts % 8).short() & (1 << bits) - 1).to(torch.uint8)


def _signed(fields: Any, bits: int) -> Any:
    return (fields - (1 << bits - 1)).view(torch.int8)


def _groups(scheme: Scheme, k: int) -> int:
    return ceil_div(k, scheme.group_size or k)


def _zero_points(parts: Parts, scheme: Scheme, fields: Any) -> Any:
    zeros = _signed(fields, scheme.bits)
    if not scheme.zero_points and zeros.any():
        raise parts.fault("qzeros", "is not the middle code throughout, and the settings say that it is symmetric.")
    return zeros if scheme.zero_points else None


def _in_groups(codes: Codes, parts: Parts, part: str, scheme: Scheme) -> Codes:
    """Sorts the columns by the group that `part` gives each. A layer without reordering may lack it, or fill it."""
    k = codes.shape[1]
    if not parts.count(part):
        parts.drop(part)
        return codes
    groups, order = parts.take(part, _INDICES, k).sort(stable=True)
    columns = torch.arange(k, device=order.device)
    if not (groups == -1).all() and not torch.equal(groups.long(), columns // (scheme.group_size or k)):
        raise parts.fault(part, f"does not put {scheme.group_size or k} columns in each group, as group_size says.")
    return codes if torch.equal(order, columns) else codes._replace(values=codes.values[:, order], order=order)


def _gptq(parts: Parts, scheme: Scheme) -> Codes:
    bits = scheme.bits
    values = _signed(_fields(parts.take("qweight", _WORDS, None, None).t(), bits), bits)
    values = values[:, :count] if 0 <= values.shape[1] - (count := parts.count("g_idx")) < 32 // bits else values
    n, k = values.shape
    scales = parts.take_scales("scales", _groups(scheme, k), n)
    zeros = None
    if scheme.zero_points or "qzeros" in parts:
        words = parts.take("qzeros", _WORDS, len(scales), ceil_div(n * bits, 32))
        fields = _fields(words, bits) if scheme.writer == "gptq_v2" else _fields_plus_one(words, bits)
        zeros = _zero_points(parts, scheme, fields[:, :n].t())
    return _in_groups(Codes(values, scales.t(), zeros), parts, "g_idx", scheme)


def _fields_plus_one(words: Any, bits: int) -> Any:
    """GPTQ's first format stores each zero point less one. With 3 bits, no field borrows from the next."""
    return _fields(words, bits) + 1 & 7 if bits == 3 else _fields(words + ONE_IN_EACH_FIELD[bits], bits)


def _awq(parts: Parts, scheme: Scheme) -> Codes:
    def rows(words: Any) -> Any:
        return _fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1).t()

    values = _signed(rows(parts.take("qweight", _WORDS, None, None)), 4)
    n, k = values.shape
    scales, zeros = parts.take_scales("scales", _groups(scheme, k), n), None
    if scheme.zero_points or "qzeros" in parts:
        zeros = _zero_points(parts, scheme, rows(parts.take("qzeros", _WORDS, len(scales), n // 8)))
    return Codes(values, scales.t(), zeros)


def _scaled(parts: Parts, scheme: Scheme) -> Codes:
    """compressed-tensors, ModelOpt and the fp8 writers share their names."""
    if scheme.weights == SPARSE:
        return Codes(_unpacked_values(parts, FLOATS))
    is_packed = "weight_packed" in parts and scheme.bits > 0
    values = _packed_values(parts, scheme.bits) if is_packed else _eight_bit_values(parts, scheme)
    (n, k), zeros = values.shape, None
    name = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"  # both multiply
    # The settings of an fp8 checkpoint do not say whether it has a scale for each row.
    is_single = scheme.writer == "fp8" and not scheme.group_size and parts.count(name) == 1
    shape = 1 if is_single else ceil_div(n, scheme.group_rows or n), _groups(scheme, k)
    if scheme.zero_points and is_packed and shape[0] == n:
        words = parts.take("weight_zero_point", _WORDS, ceil_div(n * scheme.bits, 32), shape[1])
        zeros = _signed(_fields(words.t(), scheme.bits), scheme.bits)[:, :n].t()
    elif scheme.zero_points:
        zeros = parts.take("weight_zero_point", (torch.int8,), *shape)
    return _in_groups(Codes(values, parts.take_scales(name, *shape), zeros), parts, "weight_g_idx", scheme)


def _packed_values(parts: Parts, bits: int) -> Any:
    n, k = parts.take("weight_shape", _INDICES, 2).tolist()
    return _signed(_fields(parts.take("weight_packed", _WORDS, n, ceil_div(k * bits, 32)), bits), bits)[:, :k]


def _eight_bit_values(parts: Parts, scheme: Scheme) -> Any:
    values = _unpacked_values(parts, (torch.int8 if scheme.bits else torch.float8_e4m3fn,))
    if not scheme.bits and (place := first_place(values.view(torch.uint8) & 0x7F == 0x7F)):
        raise parts.fault("weight", f"is NaN at {place}. Quantise the model again.")
    return values


def _unpacked_values(parts: Parts, dtypes: tuple[Any, ...]) -> Any:
    """A 2:4 layer may hold only the values that it keeps, with a bit for each element of the weight."""
    if "compressed" not in parts and "bitmask" not in parts:
        return parts.take("weight", dtypes, None, None)
    n, k = parts.take("shape", _INDICES, 2).tolist()
    kept = parts.take("compressed", dtypes, n, k // 2)
    mask = _fields(parts.take("bitmask", _BYTES, n, ceil_div(k, 8)), 1)[:, :k].bool()
    if k % 4 or (mask.unflatten(1, (-1, 4)).sum(2, dtype=torch.uint8) != 2).any():
        raise parts.fault("bitmask", "does not keep two of each four.")
    bits = kept.view(torch.uint8) if kept.element_size() == 1 else kept  # masked_scatter takes no fp8
    return bits.new_zeros(n, k).masked_scatter_(mask, bits).view(kept.dtype)


def _fp4(parts: Parts, scheme: Scheme) -> Codes:
    values = parts.take("weight_packed" if "weight_packed" in parts else "weight", _BYTES, None, None)
    shape = len(values), _groups(scheme, 2 * values.shape[1])
    if scheme.weights == "mxfp4":
        return Codes(values, parts.take("weight_scale", (torch.uint8, torch.float8_e8m0fnu), *shape).view(torch.uint8))
    scales = parts.take_scales("weight_scale", *shape, dtypes=(torch.float8_e4m3fn,))
    if scheme.writer == "modelopt":
        return Codes(values, scales, factor=parts.take_scales("weight_scale_2", 1).float())
    return Codes(values, scales, factor=1 / parts.take_scales("weight_global_scale", 1).float())


_READERS: dict[str, Callable[[Parts, Scheme], Codes]] = {
    **dict.fromkeys(("gptq", "gptq_v2"), _gptq),
    "awq": _awq,
    **dict.fromkeys(("compressed-tensors", "modelopt", "fp8"), _scaled),
}
