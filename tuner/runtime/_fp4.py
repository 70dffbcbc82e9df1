"""Packs MXFP4 and NVFP4 weights, whose codes are 4-bit floats."""

from typing import Any

import torch

from tuner._core.formats import WEIGHTS
from tuner._core.packing import BF16_SCALES, Packing
from tuner.runtime._codes import blank, encode_codes, factors_of, parts_of, row_blocks, split_fields
from tuner.runtime._packable import require_kernel
from tuner.runtime._packer import first_place, require_tensors
from tuner.runtime._request import DTYPES, dtype_named

_KINDS = {torch.uint8: "mxfp4", torch.float8_e8m0fnu: "mxfp4", torch.float8_e4m3fn: "nvfp4"}
# MXFP4's scales for each type of activations. In fp16, the largest code times the scale must be finite.
_POWERS = {"bf16": (0, BF16_SCALES[1]), "fp16": (2.0**-24, 2.0**13)}
_MAGNITUDE_BITS = 7


def pack_floats(codes: Any, scales: Any, factor: Any, dtype: Any) -> Any:
    require_tensors(codes=codes, scales=scales)
    if codes.dtype not in (torch.uint8, getattr(torch, "float4_e2m1fn_x2", None)) or scales.dtype not in _KINDS:
        raise TypeError(
            f"codes is {codes.dtype} and scales is {scales.dtype}. Give uint8 codes, two to a byte, with uint8 "
            "exponents for MXFP4 or float8_e4m3fn scales for NVFP4."
        )
    weights = _KINDS[scales.dtype]
    size = WEIGHTS[weights].fp4_group_size
    if codes.ndim != 2 or scales.shape != (len(codes), 2 * codes.shape[1] / size):
        shapes = f"codes is {list(codes.shape)} and scales is {list(scales.shape)}"
        raise ValueError(f"{shapes}. For {weights} they must be [N, K/2] and [N, K/{size}].")
    if factor is not None and not WEIGHTS[weights].has_row_factors:
        raise ValueError("MXFP4 has no factor beside its scales. Leave it out.")
    activations = DTYPES.get(dtype_named(dtype, "dtype") or torch.bfloat16, "fp64")
    packing = Packing(len(codes), 2 * codes.shape[1], activations, weights, size, False)
    require_kernel(packing)

    data = blank(packing, codes.device)
    stored, side = parts_of(data, packing)
    for rows in row_blocks(packing):
        groups = split_fields(codes[rows].view(torch.uint8), 4).view(*scales[rows].shape, size)
        values = (scales[rows].view(torch.float8_e8m0fnu) if weights == "mxfp4" else scales[rows]).float()
        # A stored scale cannot be zero, so a group of zeros is zero codes with a scale of one.
        is_zero = (values == 0) | ~(groups & _MAGNITUDE_BITS).any(-1).bool()
        stored[rows] = encode_codes(groups.masked_fill(is_zero.unsqueeze(-1), 0), packing)
        side[rows] = _stored_scales(values.masked_fill(is_zero, 1), packing, rows.start)
    if WEIGHTS[weights].has_row_factors:
        factors_of(data, packing).copy_(_checked_factor(factor, packing.n))
    return data


def _stored_scales(values: Any, packing: Packing, first_row: int) -> Any:
    least, most = _POWERS[packing.dtype] if packing.weights == "mxfp4" else (0, torch.inf)
    if place := first_place(~((least <= values) & (values <= most)), first_row):
        raise ValueError(
            f"scales{place} is {values[place[0] - first_row, place[1]]:g}, and {packing.weights} scales for "
            f"{packing.dtype} run from {least:.2g} to {most:.3g}."
        )
    # They are the bits of a wider float that follow its sign.
    bits = values.view(torch.int32) >> 23 if packing.weights == "mxfp4" else values.half().view(torch.int16) >> 7
    return bits.to(torch.uint8).contiguous().view(torch.int16)


def _checked_factor(factor: Any, rows: int) -> Any:
    given = torch.as_tensor(1 if factor is None else factor, dtype=torch.float32).detach().flatten()
    if len(given) not in (1, rows):
        raise ValueError(f"factor has {len(given)} values. Give one, or one for each of the {rows} rows.")
    if place := first_place(~given.isfinite()):
        raise ValueError(f"factor{place} is {given[place[0]]:g}. It must be finite.")
    return given
