"""A packed weight's bytes from its parts, and back. It runs on the tensors' device, and never waits for it."""

from typing import Any

import torch

from tuner._core.formats import BF12, DENSE, ELEMENT_BYTES, SPARSE
from tuner._core.packing import FP4_BITS, HEADER_BYTES, USUAL_POSITIONS, Packing
from tuner.runtime import _bf12

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# A weight is converted this many elements at a time, which keeps the temporary tensors to about 100 MB.
_BLOCK_ELEMENTS = 1 << 23


def row_blocks(packing: Packing, count: int | None = None) -> list[slice]:
    """Divides all the weight's rows, or that many of them."""
    elements = _BLOCK_ELEMENTS // (4 if packing.weights == BF12 else 1)  # its temporary tensors are wider
    step, end = max(1, elements // packing.k), packing.n if count is None else count
    return [slice(start, min(start + step, end)) for start in range(0, end, step)]


def split_fields(words: Any, bits: int) -> Any:
    """Along a new last dimension, lowest first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=words.dtype, device=words.device)
    return words.unsqueeze(-1) >> shifts & (1 << bits) - 1


def join_fields(fields: Any, bits: int) -> Any:
    """Bytes from runs of uint8 fields along the last dimension, lowest first."""
    count = 8 // bits
    return sum(fields[..., place::count] << place * bits for place in range(count))


def _piece_shape(packing: Packing) -> tuple[int, int, int]:
    """A piece of codes in the order of K: its registers, the four lanes, and the elements in a register."""
    together = 4 // ELEMENT_BYTES[packing.dtype]
    return 32 // packing.code_bits // together, 4, together


def encode_codes(codes: Any, packing: Packing) -> Any:
    """Packs rows of uint8 codes.

    A word is one lane's, with the first element of each register, then the second, and so on.
    """
    pieces = codes.reshape(-1, *_piece_shape(packing)).permute(0, 2, 3, 1)
    rows = join_fields(pieces.reshape(-1, packing.k), packing.code_bits)
    return _rotated(rows, _FP4_ROTATIONS) if packing.is_fp4 else rows


def _rotated(rows: Any, rotations: dict[int, int]) -> Any:
    """Moves the bits of each word. `rotations` has the mask of those that go each distance to the left."""
    words = rows.contiguous().view(torch.int32).long()
    moved: Any = sum((words & mask) << distance for distance, mask in rotations.items())
    return (moved | moved >> 32).to(torch.int32).view(torch.uint8)


def _rotations(moves: list[tuple[int, int]]) -> dict[int, int]:
    masks: dict[int, int] = {}
    for source, target in moves:
        masks[(target - source) % 32] = masks.get((target - source) % 32, 0) | 1 << source
    return masks


_FP4_MOVES = [
    (16 * half + 4 * register + bit, (16 * half + place) % 32)
    for half in range(2)
    for register, places in enumerate(FP4_BITS)
    for bit, place in enumerate(places)
]
_FP4_ROTATIONS, _FP4_RETURNS = _rotations(_FP4_MOVES), _rotations([(b, a) for a, b in _FP4_MOVES])


def _decode_codes(rows: Any, packing: Packing) -> Any:
    registers, lanes, together = _piece_shape(packing)
    rows = _rotated(rows, _FP4_RETURNS) if packing.is_fp4 else rows
    pieces = split_fields(rows, packing.code_bits).reshape(-1, lanes, together, registers)
    return pieces.permute(0, 3, 1, 2).reshape(-1, packing.k)


def blank(packing: Packing, device: Any) -> Any:
    """A packed weight's bytes: its header, and then zeros."""
    data = torch.zeros(packing.size_bytes, dtype=torch.uint8, device=device)
    data[:HEADER_BYTES] = torch.tensor(list(packing.header()), dtype=torch.uint8)
    return data


def parts_of(data: Any, packing: Packing) -> tuple[Any, Any]:
    """Views of the codes as bytes, and of the side table as int16. Each has a row for each of the weight's."""
    side = data[packing.side_at : packing.factors_at].view(torch.int16).view(packing.side_shape)
    return data[HEADER_BYTES : packing.side_at].view(packing.n, -1), side[:, : packing.n].t()


def factors_of(data: Any, packing: Packing) -> Any:
    """A view of each row's factor. It is empty for a format that has none."""
    return data[packing.factors_at : packing.corrections_at].view(torch.float32)


def dense_values(data: Any, packing: Packing) -> Any:
    """A view of a weight that stayed dense."""
    return data[HEADER_BYTES:].view(FLOATS[packing.dtype]).view(packing.n, packing.k)


def copy_rows(data: Any, packing: Packing, rows: slice, source: Any, source_packing: Packing) -> None:
    """Makes these rows of a packed weight the whole of another, which differs from it in N alone."""
    for target, part in zip(parts_of(data, packing), parts_of(source, source_packing), strict=True):
        target[rows] = part
    factors_of(data, packing)[rows] = factors_of(source, source_packing)


def unpack(data: Any, packing: Packing, rows: slice = slice(None), *, with_factors: bool = True) -> Any:
    """The result has the activations' type, or float32 for 8-bit ones."""
    if packing.weights == DENSE:
        return dense_values(data, packing)[rows].clone()
    if packing.weights == BF12:
        rows = slice(*rows.indices(packing.n)[:2])
        return _bf12.Parts(data, packing).unpack(rows, row_blocks(packing, rows.stop - rows.start))
    codes, side, factors = (part[rows] for part in (*parts_of(data, packing), factors_of(data, packing)))
    weight = data.new_empty((len(codes), packing.k), dtype=FLOATS.get(packing.dtype, torch.float32))
    for block in row_blocks(packing, len(codes)):
        if packing.is_fp4:
            values = _dequantise_fp4(codes[block], side[block], factors[block] if with_factors else None, packing)
        else:
            values = (_expand_sparse if packing.weights == SPARSE else _dequantise)(codes[block], side[block], packing)
        weight[block] = values.view(-1, packing.k)
    return weight


def _expand_sparse(values: Any, side: Any, packing: Packing) -> Any:
    places = split_fields(side ^ USUAL_POSITIONS, 2).reshape(-1, 2).long()
    kept = values.view(FLOATS[packing.dtype]).view(-1, 2)
    return kept.new_zeros(len(kept), 4).scatter_(1, places, kept)


def _dequantise(rows: Any, side: Any, packing: Packing) -> Any:
    """Works out the weight in fp32, which holds every weight exactly."""
    codes = _decode_codes(rows, packing).reshape(len(rows), -1, packing.group_size)
    if packing.weights == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float().sub_(side[:, 1::2, None] if packing.zero_points else 1 << packing.code_bits - 1)
    return values.mul_(side[:, :: packing.lines_per_span, None].view(FLOATS[packing.scale_dtype]))


def _dequantise_fp4(rows: Any, side: Any, factors: Any, packing: Packing) -> Any:
    codes = _decode_codes(rows, packing).reshape(len(rows), -1, packing.group_size).to(torch.int16)
    # In these bits of an fp16, a code is 2^14 times too small.
    values = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float()
    scales = split_fields(side, 8).flatten(1)
    scales = (scales.int() << 23).view(torch.float32) if packing.weights == "mxfp4" else (scales << 7).view(torch.half)
    if factors is not None and len(factors):
        scales = scales * factors.unsqueeze(1)
    return values.mul_(2**14).mul_(scales.unsqueeze(-1))
