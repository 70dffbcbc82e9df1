"""A packed weight's bytes from its parts, and back. It runs on the tensors' device, and never waits for it."""

from typing import Any

import torch

from tuner._core.formats import ELEMENT_BYTES, SPARSE
from tuner._core.packing import HEADER_BYTES, USUAL_POSITIONS, Packing

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# A weight is converted this many elements at a time, which keeps the temporary tensors to about 100 MB.
_BLOCK_ELEMENTS = 1 << 23


def row_blocks(packing: Packing) -> list[slice]:
    step = max(1, _BLOCK_ELEMENTS // packing.k)
    return [slice(start, min(start + step, packing.n)) for start in range(0, packing.n, step)]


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
    return join_fields(pieces.reshape(-1, packing.k), packing.code_bits)


def _decode_codes(rows: Any, packing: Packing) -> Any:
    registers, lanes, together = _piece_shape(packing)
    pieces = split_fields(rows, packing.code_bits).reshape(-1, lanes, together, registers)
    return pieces.permute(0, 3, 1, 2).reshape(-1, packing.k)


def blank(packing: Packing, device: Any) -> Any:
    """A packed weight's bytes: its header, and then zeros."""
    data = torch.zeros(packing.size_bytes, dtype=torch.uint8, device=device)
    data[:HEADER_BYTES] = torch.tensor(list(packing.header()), dtype=torch.uint8)
    return data


def parts_of(data: Any, packing: Packing) -> tuple[Any, Any]:
    """Views of the codes as bytes, and of the side table as int16. Each has a row for each of the weight's."""
    side = data[packing.side_at :].view(torch.int16).view(packing.side_shape)
    return data[HEADER_BYTES : packing.side_at].view(packing.n, -1), side[:, : packing.n].t()


def unpack(data: Any, packing: Packing) -> Any:
    codes, side = parts_of(data, packing)
    weight = data.new_empty((packing.n, packing.k), dtype=FLOATS.get(packing.dtype, torch.float32))
    expand = _expand_sparse if packing.weights == SPARSE else _dequantise
    for rows in row_blocks(packing):
        weight[rows] = expand(codes[rows], side[rows], packing).view(-1, packing.k)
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
