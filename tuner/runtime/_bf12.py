"""The bf12 format's bits, as docs/serving.md defines them.

It is all integer arithmetic, since a program may have its floats flush subnormals to zero.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tuner._core.packing import BF12_SPAN, CORRECTION_BYTES, HEADER_BYTES, RECORD_BYTES, Packing

# The K of a correction that does not exist, which a kernel reads as the largest unsigned number.
NO_K = -1
FRACTION_BITS, MAGNITUDE, SIGN = 7, 0x7FFF, -0x8000
# A row's scale is two to the power of its shift, and must itself be a bf16.
MAX_SHIFT = _BIAS = 127
# A subnormal bf16 counts steps of two to the minus this.
_SUBNORMAL_STEP = 133
_SPARE_BITS = 0x78007800
# How far each of three words turns left, to bring its spare bits to their place in the fourth pair.
_TURNS = 4, 8, 12
_RECORD_LENGTH = RECORD_BYTES // CORRECTION_BYTES


def _turned(words: Any, distance: int) -> Any:
    return words << distance | words >> 32 - distance & (1 << distance) - 1


def join_codes(codes: Any) -> Any:
    """Packs rows of int16 codes into int32 words."""
    pairs = codes.contiguous().view(torch.int32).view(len(codes), -1, 4, 4)
    spares = [_turned(pairs[:, :, 3], 32 - turn) & _SPARE_BITS for turn in _TURNS]
    return (pairs[:, :, :3] | torch.stack(spares, 2)).flatten(1)


def _split_codes(words: Any) -> Any:
    pieces = words.unflatten(1, (-1, 3, 4))
    x, y, z = (_turned(pieces[:, :, piece] & _SPARE_BITS, turn) for piece, turn in enumerate(_TURNS))
    return torch.cat([pieces & ~_SPARE_BITS, (x | y | z).unsqueeze(2)], 2).flatten(1).view(torch.int16)


def _scaled(codes: Any, shifts: Any) -> Any:
    """Returns the bits of each code times two to the power of its row's shift."""
    magnitudes, smallest_normal = codes & MAGNITUDE, 1 << FRACTION_BITS
    normalised = magnitudes.to(torch.bfloat16).view(torch.int16) + (shifts - _SUBNORMAL_STEP) * smallest_normal
    subnormal = torch.where(normalised >= smallest_normal, normalised, magnitudes << shifts.clamp(max=FRACTION_BITS))
    return torch.where(magnitudes >= smallest_normal, magnitudes + shifts * smallest_normal, subnormal) | codes & SIGN


class Parts:
    """Views of a packed weight's bytes as int32. The first four have an element for each row."""

    def __init__(self, data: Any, packing: Packing) -> None:
        self._k = packing.k
        self.codes = data[HEADER_BYTES : packing.side_at].view(torch.int32).view(packing.n, self._k // BF12_SPAN * 12)
        records = data[packing.side_at : packing.corrections_at].view(torch.int32).view(packing.n, -1)
        self._scales, self._first_ks, self._distances = records[:, 0], records[:, 1], records[:, 2]
        corrections = data[packing.corrections_at :].view(torch.int32).view(-1, 2)
        self._values, self._next_ks = corrections[:, 0], corrections[:, 1]

    def _distances_to_list(self) -> Any:
        """How far each record is from the first of all the corrections."""
        return _RECORD_LENGTH * torch.arange(len(self.codes), 0, -1, device=self.codes.device)

    def write_records(self, shifts: Any, counts: Any) -> None:
        """Takes each row's shift and its count of corrections."""
        self._scales.copy_((shifts + _BIAS << FRACTION_BITS) * 0x10001)
        self._first_ks.fill_(NO_K)
        self._distances.copy_(self._distances_to_list() + counts.cumsum(0) - counts)

    def write_corrections(self, first: int, rows: Any, ks: Any, bits: Any) -> None:
        """Takes all those of some rows, in order. `first` is the count of earlier rows' corrections."""
        is_first = rows.diff(prepend=rows[:1] - 1) != 0
        self._first_ks[rows[is_first]] = ks[is_first].int()
        self._values[first : first + len(ks)] = bits.int() & 0xFFFF
        self._next_ks[first : first + len(ks)] = ks.masked_fill(is_first, NO_K).roll(-1)

    def _places(self) -> tuple[Any, Any]:
        """Returns the row and the K of each correction."""
        firsts = self._distances - self._distances_to_list()
        indices = torch.arange(len(self._values), device=firsts.device)
        rows = torch.searchsorted(firsts, indices, right=True) - 1
        return rows, torch.where(firsts[rows] == indices, self._first_ks[rows], self._next_ks.roll(1))

    def are_sound(self) -> bool:
        """Whether a kernel that follows each row's corrections meets just those, in order, and then stops."""
        firsts = self._distances - self._distances_to_list()
        counts = firsts.diff(append=firsts.new_tensor([len(self._values)]))
        if firsts[0] != 0 or (counts < 0).any() or ((counts == 0) != (self._first_ks == NO_K)).any():
            return False
        rows, ks = self._places()
        is_last = rows.diff(append=rows[-1:] + 1) != 0
        leads_on = torch.where(is_last, self._next_ks == NO_K, self._next_ks > ks)
        return bool((leads_on & (ks >= 0) & (ks < self._k)).all())

    def unpack(self, rows: slice, blocks: Iterable[slice]) -> Any:
        """Returns these rows of the weight, which `blocks` divides. It never waits for the device."""
        codes, shifts = self.codes[rows], ((self._scales[rows, None] >> FRACTION_BITS & 255) - _BIAS).short()
        size = len(codes) * self._k
        # The element after the last takes the corrections of other rows.
        bits = codes.new_empty(size + 1, dtype=torch.int16)
        for block in blocks:
            values = _scaled(_split_codes(codes[block]), shifts[block])
            bits[block.start * self._k : block.stop * self._k] = values.flatten()
        owners, ks = self._places()
        is_here = (owners >= rows.start) & (owners < rows.stop)
        bits.scatter_(0, torch.where(is_here, (owners - rows.start) * self._k + ks, size), self._values.short())
        return bits[:size].view(-1, self._k).view(torch.bfloat16)
