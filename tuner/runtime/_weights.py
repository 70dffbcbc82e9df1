"""Packed weights, and the functions that make them. They need PyTorch, which is imported only when one is called."""

import sys
import warnings
from typing import Any

from tuner._core.errors import InputError
from tuner._core.formats import BF12, DENSE
from tuner._core.packing import HEADER_BYTES, Packing
from tuner.runtime._packable import require_kernel

# Pickles of a PackedWeight that earlier releases made look for Packing under this name.
sys.modules["tuner._packing"] = sys.modules[Packing.__module__]


class PackedWeight:
    """A quantised, 2:4 or bf12 weight of a linear layer, which serves every M.

    `data` is all of it, as one tensor of bytes. Save that in any way, and give it to this class to open it again.
    """

    # The values of a weight that stayed dense. Pickles that earlier releases made have no such attribute.
    _dense: Any = None

    def __init__(self, data: Any) -> None:
        import torch

        from tuner.runtime import _bf12, _codes

        if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.ndim != 1:
            raise TypeError("A PackedWeight opens the `data` of another, a flat uint8 tensor. To make one, use pack.")
        try:
            packing = Packing.from_header(bytes(data[:HEADER_BYTES].tolist()))
        except InputError as error:
            raise ValueError(str(error)) from None
        require_kernel(packing)
        if len(data) != packing.size_bytes:
            raise ValueError(
                f"This packed weight has {len(data):,} bytes, and its header calls for {packing.size_bytes:,}. "
                "Copy or pack it again."
            )
        aligned = data.is_contiguous() and data.data_ptr() % 16 == 0
        self._data = data.detach() if aligned else data.detach().clone(memory_format=torch.contiguous_format)
        self._packing, self._spelling = packing, packing.spelling
        self._dense = _codes.dense_values(self._data, packing) if packing.weights == DENSE else None
        if packing.weights == BF12 and not _bf12.Parts(self._data, packing).are_sound():
            raise ValueError("This packed weight's corrections are damaged. Copy or pack it again.")

    def _as_operand(self, expert_rows: Any) -> tuple[Any, str | None]:
        """Returns a request's `b` and its `packing`."""
        if self._dense is None:
            return self._data, self._spelling
        if expert_rows is None:
            return self._dense.mT, None
        rows, experts = self._dense.shape[0], len(expert_rows)
        if not experts or rows % experts:
            raise ValueError(f"The packed weight has {rows} rows, which {experts} experts cannot share equally.")
        return self._dense.unflatten(0, (experts, -1)).mT, None

    @property
    def data(self) -> Any:
        return self._data

    @property
    def shape(self) -> tuple[int, int]:
        """[N, K]."""
        return self._packing.n, self._packing.k

    @property
    def options(self) -> dict[str, Any]:
        """Its part of a problem, as `Table.lookup` takes it and `tune gemm` spells it."""
        return {name: getattr(self._packing, name) for name in ("dtype", "weights", "group_size", "zero_points")}

    def to(self, device: Any) -> "PackedWeight":
        return PackedWeight(self._data.to(device=device))

    def unpack(self) -> Any:
        """The dense [N, K] weight that kernels multiply by: in the activations' type, or float32 for 8-bit ones."""
        from tuner.runtime._codes import unpack

        return unpack(self._data, self._packing)

    def __reduce__(self) -> tuple[type["PackedWeight"], tuple[Any]]:
        """A pickle holds the bytes alone, so it names nothing that a later release might move."""
        return PackedWeight, (self._data,)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"PackedWeight({list(self.shape)}, {options}, device={str(self._data.device)!r})"


def pack(
    codes: Any, scales: Any, zero_points: Any = None, *, bits: int = 4, group_size: int | None = None, dtype: Any = None
) -> PackedWeight:
    """The weight `(codes - zero_points) * scales`, for activations of `dtype`, which is the scales' unless given.

    `codes` is [N, K], of integers that fit `bits` or of float8_e4m3fn. The others are [N, groups], or [N].
    """
    from tuner.runtime._packer import pack_codes, require_tensors

    require_tensors(codes=codes, scales=scales, zero_points=zero_points)
    return PackedWeight(pack_codes(codes, scales, zero_points, bits, group_size, dtype))


def pack_gptq(
    qweight: Any,
    scales: Any,
    qzeros: Any,
    g_idx: Any = None,
    *,
    bits: int = 4,
    group_size: int | None = None,
    dtype: Any = None,
    checkpoint_format: str = "gptq",
) -> PackedWeight:
    """Packs a GPTQ layer's tensors. Zero points that all lie in the middle, as a symmetric model's do, are left out."""
    from tuner.runtime._gptq import read_layer
    from tuner.runtime._packer import pack_codes

    layer = read_layer(qweight, scales, qzeros, g_idx, bits, group_size, checkpoint_format)
    return PackedWeight(pack_codes(*layer, dtype))


def pack_fp4(codes: Any, scales: Any, factor: Any = None, *, dtype: Any = None) -> PackedWeight:
    """Packs 4-bit floats, given as uint8 [N, K/2] with the earlier of two in the low bits.

    MXFP4's scales are uint8 exponents [N, K/32]. NVFP4's are float8_e4m3fn [N, K/16], and are multiplied by `factor`.
    """
    from tuner.runtime._fp4 import pack_floats

    return PackedWeight(pack_floats(codes, scales, factor, dtype))


def compress(weight: Any) -> PackedWeight:
    """Packs a bf16 or fp16 [N, K] weight in which each four along K have at least two zeros."""
    from tuner.runtime._packer import pack_sparse

    return PackedWeight(pack_sparse(weight))


def pack_lossless(weight: Any) -> PackedWeight:
    """Packs a bf16 [N, K] weight into about 12 bits for each value. `unpack` gives back the same bits.

    A weight that would not shrink stays dense, with a warning, and is used in just the same way.
    """
    from tuner.runtime._lossless import Unshrinkable, pack_bf12, pack_dense

    try:
        return PackedWeight(pack_bf12(weight))
    except Unshrinkable as reason:
        warnings.warn(f"This {list(weight.shape)} weight stays dense, since {reason}.", RuntimeWarning, stacklevel=2)
    return PackedWeight(pack_dense(weight))
