"""Reads the tensors of a GPTQ layer. Codes fill int32 words along K, and zero points fill them along N."""

from typing import Any

import torch

from tuner.runtime._codes import split_fields
from tuner.runtime._packer import first_place, require_tensors

# What each format has taken from its zero points.
_ZERO_BIASES = {"gptq": 1, "gptq_v2": 0}


def read_layer(
    qweight: Any, scales: Any, qzeros: Any, g_idx: Any, bits: int, group_size: int | None, checkpoint_format: str
) -> tuple[tuple[Any, Any, Any], int | None]:
    """The codes, scales and zero points as `pack` takes them, and the group size if it is known."""
    require_tensors(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    if checkpoint_format not in _ZERO_BIASES:
        raise ValueError(f"The checkpoint format {checkpoint_format!r} is not read. Use {' or '.join(_ZERO_BIASES)}.")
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
    group_size = k if group_size == -1 else group_size
    if g_idx is not None and g_idx.numel():
        group_size = _ordered_size(g_idx, k, group_size)
    codes = split_fields(qweight.t(), bits).flatten(1)
    zeros = (split_fields(qzeros, bits).flatten(1).t() + _ZERO_BIASES[checkpoint_format]) % (1 << bits)
    middle = 1 << bits - 1
    return (codes - middle, scales.t(), None) if (zeros == middle).all() else (codes, scales.t(), zeros), group_size


def _ordered_size(g_idx: Any, k: int, stated: int | None) -> int:
    if g_idx.shape != (k,):
        raise ValueError(f"g_idx is {list(g_idx.shape)}. It must be [{k}], with the group of each element of K.")
    size = stated or max(1, int((g_idx == 0).sum()))
    if place := first_place(g_idx != torch.arange(k, device=g_idx.device) // size):
        raise ValueError(
            f"Activation reordering (desc_act) is not supported: g_idx{place} is {int(g_idx[place[0]])}, where groups "
            f"of {size} in order would have {place[0] // size}. Quantise with desc_act=False."
        )
    return size
