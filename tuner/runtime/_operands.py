"""Reads a product's sizes and layout from arrays of any framework, and refuses those that do not match."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# No precondition asks more alignment of an address than this, and the frameworks' allocators give as much.
ALIGNMENT = 256


class Matrix(NamedTuple):
    """Strides are in elements."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    address: int

    def storage(self, usual: str) -> tuple[str, int] | None:
        """The layout's letter and the leading dimension, or None for a view that no kernel can read.

        A side of one has no meaningful stride, so either letter may fit; then `usual` is preferred.
        """
        sides = {
            "n": (self.rows, self.row_stride, self.columns, self.column_stride),
            "t": (self.columns, self.column_stride, self.rows, self.row_stride),
        }
        for letter in sorted(sides, key=usual.__ne__):
            lines, ld, length, step = sides[letter]
            if (step == 1 or length == 1) and (ld >= length or lines == 1):
                return letter, ld if lines > 1 else length
        return None

    def overlaps(self, other: "Matrix", element_bytes: int) -> bool:
        """Compares the ranges of addresses, so interleaved views count too."""
        (start, end), (other_start, other_end) = self._span(element_bytes), other._span(element_bytes)
        return start < other_end and other_start < end

    def _span(self, element_bytes: int) -> tuple[int, int]:
        reaches = (self.rows - 1) * self.row_stride, (self.columns - 1) * self.column_stride
        low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
        return self.address + low * element_bytes, self.address + (high + 1) * element_bytes


def flatten(shape: Sequence[int], strides: Sequence[int], address: int) -> Matrix | None:
    """[..., columns] as a matrix, or None if it has elements and its leading dimensions are not evenly spaced."""
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    if 0 not in shape and any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(leading)):
        return None
    return Matrix(math.prod(shape[:-1]), shape[-1], leading[-1][1] if leading else 0, strides[-1], address)


def product_shape(a: Any, b: Any, *, b_is_weight: bool, bias: Any = None, out: Any = None) -> tuple[int, ...]:
    """The shape of the result. Raises unless the shapes, types and devices all agree."""
    first, second = ("x", "weight") if b_is_weight else ("a", "b")
    for name, other in ((second, b), ("bias", bias), ("out", out)):
        if other is None and name != second:
            continue
        if type(getattr(other, "dtype", None)).__module__.split(".")[0] != type(a.dtype).__module__.split(".")[0]:
            raise TypeError(
                f"{first} is a {type(a).__name__} and {name} is a {type(other).__name__}. Use one framework."
            )
        if other.dtype != a.dtype:
            raise TypeError(f"{first} is {a.dtype} and {name} is {other.dtype}. Give them one dtype.")
        if other.device != a.device:
            raise ValueError(f"{first} is on {a.device} and {name} is on {other.device}. Put them on one device.")
    if a.ndim < 1 or b.ndim != 2 or a.shape[-1] != b.shape[b_is_weight]:
        wanted = "[N, K]" if b_is_weight else "[K, N]"
        raise ValueError(
            f"{first} is {list(a.shape)} and {second} is {list(b.shape)}. They must be [..., K] and {wanted}."
        )
    shape = *a.shape[:-1], b.shape[not b_is_weight]
    if bias is not None and tuple(bias.shape) != shape[-1:]:
        raise ValueError(f"bias is {list(bias.shape)}. It must be [{shape[-1]}].")
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out is {list(out.shape)}. It must be {list(shape)}.")
    return shape
