"""The tensors of one quantised layer, each checked as it is taken."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tuner._core.errors import InputError

FLOATS = torch.float16, torch.bfloat16, torch.float32


class Codes(NamedTuple):
    """One matrix, whoever wrote it. Its weight is `(values - zeros) * scales * factor`."""

    # [N, K] of int8, float8_e4m3fn or, for 2:4, 16-bit floats. 4-bit floats are uint8 [N, K/2].
    values: Any
    # [groups of rows, groups of K], and int8 zero points of the same shape.
    scales: Any = None
    zeros: Any = None
    factor: Any = None
    # If the writer sorted K before it made groups, the input's column for each column of `values`.
    order: Any = None
    input_scale: Any = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1] * (2 if self.values.dtype == torch.uint8 else 1)


class Parts:
    """`tensors` is by the last part of each name, which `prefix` completes."""

    def __init__(self, prefix: str, tensors: Mapping[str, Any], device: Any) -> None:
        self.prefix, self._left, self._device = prefix, dict(tensors), device

    def __contains__(self, part: str) -> bool:
        return part in self._left

    def fault(self, part: str, cause: str) -> InputError:
        return InputError(f"{self.prefix}{part} {cause}")

    def take(self, part: str, dtypes: Sequence[Any], *shape: int | None) -> Any:
        """A size of None may be any. A single value may have any number of dimensions, and so may a column."""
        if part not in self._left:
            raise self.fault(part, "is missing. Download the checkpoint again, or check its quantisation settings.")
        tensor = self._left.pop(part)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise self.fault(part, f"is {tensor.dtype}, and the quantisation settings call for {wanted}.")
        if [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]:
            tensor = tensor.reshape(shape)
        fits = tensor.ndim == len(shape) and all(b in (a, None) for a, b in zip(tensor.shape, shape, strict=True))
        if not (fits and tensor.numel()):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.fault(part, f"is {list(tensor.shape)}, and the layer and its settings call for [{wanted}].")
        return tensor.to(self._device)

    def take_scales(self, part: str, *shape: int, dtypes: Sequence[Any] = FLOATS) -> Any:
        scales = self.take(part, dtypes, *shape)
        if not scales.float().isfinite().all():
            raise self.fault(part, "holds a value that is not finite. Quantise the model again.")
        return scales

    def count(self, part: str) -> int:
        return int(self._left[part].numel()) if part in self._left else 0

    def drop(self, *parts: str) -> None:
        for part in parts:
            self._left.pop(part, None)

    def drop_zeros(self, *parts: str) -> None:
        """Some writers store zero points for a symmetric layer."""
        self.drop(*(part for part in parts if part in self._left and not self._left[part].float().any()))

    def require_all_taken(self) -> None:
        for part in self._left:
            raise self.fault(part, "has no place in the scheme that the quantisation settings give this layer.")
