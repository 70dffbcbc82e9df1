"""Reads the tensors of a GPTQ layer. Codes fill int32 words along K, and zero points fill them along N."""

import math
from typing import Any, NamedTuple

import torch

from tuner._core.formats import GROUP_SIZES
from tuner.runtime._codes import split_fields
from tuner.runtime._packer import first_place, require_tensors

_FORMATS = "gptq", "gptq_v2"
# The first format's writers subtract this from each word of zero points, so a field of 0 borrows from the next one.
ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class _Codes:
    """Stands for the [N, K] codes, and takes only the rows that are asked for out of their words."""

    ndim, dtype = 2, torch.int32

    def __init__(self, qweight: Any, bits: int, middle: int) -> None:
        self._qweight, self._bits, self._middle = qweight, bits, middle
        self.shape = qweight.shape[1], len(qweight) * 32 // bits

    def __getitem__(self, rows: slice) -> Any:
        return split_fields(self._qweight[:, rows].t().contiguous(), self._bits).flatten(1).sub_(self._middle)


class Layer(NamedTuple):
    """The first arguments of `pack_codes`."""

    codes: _Codes
    scales: Any
    zeros: Any
    bits: int
    group_size: int | None


def read_layer(
    qweight: Any, scales: Any, qzeros: Any, g_idx: Any, bits: int, group_size: int | None, checkpoint_format: str
) -> Layer:
    require_tensors(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    if checkpoint_format not in _FORMATS:
        raise ValueError(f"The checkpoint format {checkpoint_format!r} is not read. Use {' or '.join(_FORMATS)}.")
    if bits not in (4, 8):
        raise ValueError(f"No kernel takes codes of {bits} bits. Use a checkpoint with 4 or 8.")
    if qweight.dtype != torch.int32 or qzeros.dtype != torch.int32 or scales is None:
        raise TypeError(f"qweight is {qweight.dtype} and qzeros is {qzeros.dtype}. GPTQ has int32, with scales.")
    count = 32 // bits
    matrices = qweight.ndim == scales.ndim == 2
    if not matrices or scales.shape[1] != qweight.shape[1] or qzeros.shape != (len(scales), scales.shape[1] / count):
        raise ValueError(
            f"qweight is {list(qweight.shape)}, scales {list(scales.shape)} and qzeros {list(qzeros.shape)}. With "
            f"{bits} bits they must be [K/{count}, N], [groups, N] and [groups, N/{count}]. AWQ's layout is not read."
        )
    k = len(qweight) * count
    if g_idx is not None and g_idx.numel():
        group_size, groups = _groups_in_order(g_idx, k, group_size, len(scales))
        scales, qzeros = scales[groups], qzeros[groups]
    if checkpoint_format == "gptq":
        qzeros = qzeros + ONE_IN_EACH_FIELD[bits]
    zeros, middle = split_fields(qzeros, bits).flatten(1).t(), 1 << bits - 1
    symmetric = bool((zeros == middle).all())
    codes = _Codes(qweight, bits, middle * symmetric)
    return Layer(codes, scales.t(), None if symmetric else zeros, bits, k if group_size == -1 else group_size)


def _groups_in_order(g_idx: Any, k: int, stated: int | None, count: int) -> tuple[int, Any]:
    """The longest run of K that kernels take and that never spans two groups, and each run's row of the scales.

    A tensor-parallel rank has a part of K, which may begin and end within a group. It may have all `count` rows of
    the layer's scales, or only those of its own groups.
    """
    if g_idx.shape != (k,):
        raise ValueError(f"g_idx is {list(g_idx.shape)}. It must be [{k}], with the group of each element of K.")
    groups = g_idx.long()
    steps = groups.diff(prepend=groups[:1])
    if place := first_place((steps != 0) & (steps != 1)):
        raise ValueError(
            f"Activation reordering (desc_act) is not supported: g_idx{place} is {int(groups[place[0]])}, after "
            f"{int(groups[place[0] - 1])}. Quantise with desc_act=False."
        )
    lengths = groups.unique_consecutive(return_counts=True)[1].tolist()
    if stated not in (None, -1) and (max(lengths) > stated or set(lengths[1:-1]) - {stated}):
        raise ValueError(f"g_idx has groups of {max(lengths)}, and group_size is {stated}. Correct group_size.")
    first, last = int(groups[0]), int(groups[-1])
    if len(lengths) != count and not 0 <= first <= last < count:
        raise ValueError(f"g_idx names the groups {first} to {last}, and scales has {count} rows. Give one for each.")
    size = math.gcd(GROUP_SIZES[0], *lengths)
    return size, groups[::size] - first * (len(lengths) == count)
