"""A packed weight's bytes from its parts, and back. It runs on the tensors' device, and never waits for it."""

from typing import Any

import torch

from tuner._formats import ELEMENT_BYTES, SPARSE
from tuner._packing import HEADER_BYTES, USUAL_POSITIONS, Packing

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
    """From uint8 [N, K]. A word is one lane's, with the first element of each register, then the second, and so on."""
    pieces = codes.reshape(-1, *_piece_shape(packing)).permute(0, 2, 3, 1)
    return join_fields(pieces.reshape(packing.n, packing.k), packing.code_bits)


def _decode_codes(rows: Any, packing: Packing) -> Any:
    registers, lanes, together = _piece_shape(packing)
    pieces = split_fields(rows, packing.code_bits).reshape(-1, lanes, together, registers)
    return pieces.permute(0, 3, 1, 2).reshape(packing.n, packing.k)


def assemble(packing: Packing, rows: Any, side: Any) -> Any:
    """`rows` are bytes, and `side` is int16 with a row for each of the weight's."""
    table = side.new_zeros(packing.side_shape)
    table[:, : packing.n] = side.t()
    header = torch.tensor(list(packing.header()), dtype=torch.uint8, device=rows.device)
    return torch.cat([header, rows.flatten(), table.view(torch.uint8).flatten()])


def unpack(data: Any, packing: Packing) -> Any:
    n, k = packing.n, packing.k
    rows = data[HEADER_BYTES : packing.side_at].view(n, -1)
    side = data[packing.side_at :].view(torch.int16).view(packing.side_shape)[:, :n].t()
    if packing.weights == SPARSE:
        places = split_fields(side ^ USUAL_POSITIONS, 2).reshape(n, k // 4, 2).long()
        kept = rows.view(FLOATS[packing.dtype]).view(n, k // 4, 2)
        return kept.new_zeros(n, k // 4, 4).scatter_(2, places, kept).view(n, k)
    codes = _decode_codes(rows, packing).reshape(n, -1, packing.group_size)
    if packing.weights == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float() - (side[:, 1::2, None] if packing.zero_points else 1 << packing.code_bits - 1)
    scales = side[:, :: packing.lines_per_span, None].view(FLOATS[packing.scale_dtype])
    return values.mul_(scales).view(n, k).to(FLOATS.get(packing.dtype, torch.float32))
