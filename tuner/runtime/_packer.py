"""Checks a weight's plain parts, and packs them. Whatever could not be multiplied as given is refused."""

import math
from typing import Any

import torch

from tuner._core.formats import GROUP_SIZES, SPARSE
from tuner._core.packing import BF16_SCALES, USUAL_POSITIONS, Packing
from tuner.runtime._codes import FLOATS, blank, encode_codes, join_fields, parts_of, row_blocks
from tuner.runtime._packable import require_kernel
from tuner.runtime._request import DTYPES, dtype_named

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_FP16_SCALES = 2.0**-24, 65504


def require_tensors(**tensors: Any) -> None:
    """Raises unless all are tensors on one device. Those after the second may be None."""
    first, *_ = tensors
    for index, (name, tensor) in enumerate(tensors.items()):
        if tensor is None and index > 1:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}. Give a PyTorch tensor.")
        if tensor.device != tensors[first].device:
            raise ValueError(f"{first} is on {tensors[first].device} and {name} is on {tensor.device}. Move one.")


def first_place(faults: Any, first_row: int = 0) -> list[int] | None:
    """`first_row` is where these rows lie in the whole tensor."""
    flat = faults.flatten()
    if not flat.any():
        return None
    row, *others = map(int, torch.unravel_index(flat.to(torch.uint8).argmax(), faults.shape))
    return [first_row + row, *others]


def pack_codes(codes: Any, scales: Any, zeros: Any, bits: int, group_size: int | None, dtype: Any) -> Any:
    """`codes` is read a block of rows at a time, so it need only behave as a tensor does when sliced."""
    if codes.ndim != 2:
        raise ValueError(f"codes is {list(codes.shape)}. It must be [N, K].")
    if codes.dtype not in (*_INTEGERS, torch.float8_e4m3fn) or (zeros is not None and zeros.dtype not in _INTEGERS):
        given = f"codes is {codes.dtype}" + ("" if zeros is None else f" and zero_points is {zeros.dtype}")
        raise TypeError(f"{given}. Give integers, or codes in torch.float8_e4m3fn.")
    if not scales.is_floating_point():
        raise TypeError(f"scales is {scales.dtype}. Give floats.")
    if bits not in (4, 8):
        raise ValueError(f"No kernel takes codes of {bits} bits. Use 4 or 8.")
    activations = dtype_named(dtype, "dtype") or (scales.dtype if scales.element_size() == 2 else torch.bfloat16)
    (n, k), given_size = codes.shape, _group_size(codes, scales, zeros, group_size)
    weights = f"int{bits}" if codes.dtype in _INTEGERS else "e4m3"
    kernel_size = math.gcd(given_size, GROUP_SIZES[0])
    packing = Packing(n, k, DTYPES.get(activations, "fp64"), weights, kernel_size, zeros is not None)
    require_kernel(packing)

    lines = [_stored_scales(scales.detach().reshape(n, -1), packing)]
    offset = 0 if weights == "e4m3" else _offset(codes, zeros, packing)
    lines += [] if zeros is None else [zeros.reshape(n, -1).to(torch.int16) + offset]
    data = blank(packing, scales.device)
    stored, side = parts_of(data, packing)
    side.copy_(torch.stack(lines, -1).repeat_interleave(given_size // kernel_size, 1).flatten(1))
    for rows in row_blocks(packing):
        if weights == "e4m3":
            block = codes[rows].detach().view(torch.uint8)
            if place := first_place(block & 0x7F == 0x7F, rows.start):
                raise ValueError(f"codes{place} is NaN. Every code must be a number.")
        else:
            block = (codes[rows].to(torch.int16) + offset).to(torch.uint8)
        stored[rows] = encode_codes(block, packing)
    return data


def _group_size(codes: Any, scales: Any, zeros: Any, stated: int | None) -> int:
    """A last group that is short would pass for groups of some other size, so only a safe one is inferred."""
    (n, k), groups = codes.shape, math.prod(scales.shape[1:])
    if stated is not None and (stated < 1 or k % stated):
        raise ValueError(f"The group size {stated} does not divide K, which is {k}. Pad K, or use smaller groups.")
    size = stated or k // max(groups, 1)
    if scales.ndim not in (1, 2) or len(scales) != n or groups * size != k:
        wanted = f"[{n}, {k // stated}]" if stated else f"[{n}, groups], where the groups divide K"
        raise ValueError(f"scales is {list(scales.shape)}, and codes is [{n}, {k}]. The scales must be {wanted}.")
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(f"zero_points is {list(zeros.shape)}. It must be {list(scales.shape)}, as the scales are.")
    if size % GROUP_SIZES[-1]:
        raise ValueError(f"The groups are {size} long. Kernels need a multiple of {GROUP_SIZES[-1]} that divides K.")
    if not stated and groups > 1 and size.bit_count() != 1:
        raise ValueError(f"{groups} scales in a row of {k} would mean groups of {size}. If so, pass group_size={size}.")
    return int(size)


def _stored_scales(scales: Any, packing: Packing) -> Any:
    """Rounds the scales to the 16-bit type in which they are stored, and returns their bits."""
    stored = scales.to(FLOATS[packing.scale_dtype])
    least, most = BF16_SCALES if packing.scale_dtype == "bf16" else _FP16_SCALES
    if place := first_place(~((least <= stored.abs()) & (stored.abs() <= most)) & (scales != 0)):
        raise ValueError(
            f"scales{place} is {scales[tuple(place)].item():g}, and {packing.scale_dtype} scales run from {least:.2g} "
            f"to {most:.3g}. Move a factor into alpha."
        )
    return stored.view(torch.int16)


def _offset(codes: Any, zeros: Any, packing: Packing) -> int:
    """What makes the codes, and the zero points with them, unsigned."""
    half, parts = 1 << packing.code_bits - 1, {"codes": codes} | ({} if zeros is None else {"zero_points": zeros})
    blocks = [(name, rows, parts[name][rows].aminmax()) for name in parts for rows in row_blocks(packing)]
    signed = zeros is None or any(int(extremes.min) < 0 for _, _, extremes in blocks)
    least, most = (-half, half - 1) if signed else (0, 2 * half - 1)
    for name, rows, extremes in blocks:
        if not least <= int(extremes.min) <= int(extremes.max) <= most:
            block = parts[name][rows].long()
            faults = (block < least) | (block > most)
            remedy = "Check bits" + (", or give the zero points of unsigned codes." if zeros is None else ".")
            fault = f"{name}{first_place(faults, rows.start)} is {int(block[faults][0])}"
            raise ValueError(f"{fault}, outside {least} to {most}. {remedy}")
    return -least


def pack_sparse(weight: Any) -> Any:
    require_tensors(weight=weight)
    if weight.dtype not in FLOATS.values():
        raise TypeError(f"The weight is {weight.dtype}. 2:4 takes torch.bfloat16 or torch.float16.")
    if weight.ndim != 2:
        raise ValueError(f"The weight is {list(weight.shape)}. It must be [N, K].")
    n, k = weight.shape
    packing = Packing(n, k, DTYPES[weight.dtype], SPARSE, 0, False)
    require_kernel(packing)
    data = blank(packing, weight.device)
    stored, side = parts_of(data, packing)
    for rows in row_blocks(packing):
        fours = weight[rows].detach().reshape(-1, k // 4, 4)
        places = _kept_places(fours != 0, rows.start)
        stored[rows] = fours.gather(2, places.long()).flatten(1).view(torch.uint8)
        side[rows] = join_fields(places.flatten(1), 2).view(torch.int16) ^ USUAL_POSITIONS
    return data


def _kept_places(used: Any, first_row: int) -> Any:
    """Which two of each four are stored, as uint8 from 0 to 3. Zeros make up the two, the earliest first."""
    counts = used.sum(-1, dtype=torch.uint8)
    if place := first_place(counts > 2):
        row, start = first_row + place[0], 4 * place[1]
        raise ValueError(
            f"The weight is not 2:4. It first fails at row {row}, columns {start} to {start + 3}, which hold "
            f"{int(counts[tuple(place)])} values that are not zero. Prune each four along K to two."
        )
    kept = used | ((~used).cumsum(-1, dtype=torch.uint8) <= 2 - counts.unsqueeze(-1))
    # A kept value's place is the count of places by which that many have not yet been kept.
    so_far = kept.cumsum(-1, dtype=torch.uint8)
    return torch.stack([(so_far < count).sum(-1, dtype=torch.uint8) for count in (1, 2)], -1)
