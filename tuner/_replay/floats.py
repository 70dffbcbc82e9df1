"""Between the bits of each element type and float64, which holds all of their values exactly."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tuner._core.formats import ELEMENT_BYTES

Values: TypeAlias = NDArray[np.float64]
Bits: TypeAlias = NDArray[np.unsignedinteger[Any]]


class Fields(NamedTuple):
    exponent_bits: int
    fraction_bits: int

    @property
    def least_exponent(self) -> int:
        """That of the smallest normal number, which the subnormals share."""
        return int(2 - 2 ** (self.exponent_bits - 1))


FIELDS = {
    "bf16": Fields(8, 7),
    "fp16": Fields(5, 10),
    "e4m3": Fields(4, 3),
    "e5m2": Fields(5, 2),
    "tf32": Fields(8, 10),
    "fp32": Fields(8, 23),
}
_BELOW_TF32 = 13  # the bits of an fp32 that tf32 lacks


def bits_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(f"u{ELEMENT_BYTES[dtype]}")


def decode(bits: Bits, dtype: str) -> Values:
    if dtype == "e4m3":  # it has no infinity, and one NaN of each sign
        exponents, fractions = bits >> 3 & 15, bits & 7
        sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1).astype(int) - 10)
        return np.where(bits & 127 == 127, np.nan, np.where(bits >> 7, -sizes, sizes))
    if dtype in ("bf16", "e5m2"):  # each is the upper half of a wider type
        wider = "fp32" if dtype == "bf16" else "fp16"
        return decode(bits.astype(bits_type(wider)) << 8 * bits.itemsize, wider)
    return bits.view(f"{'i' if dtype == 'int8' else 'f'}{bits.itemsize}").astype(np.float64)


def to_tf32(bits: Bits, *, ties_to_even: bool) -> Bits:
    """Rounds fp32 to the nearest, with a tie going away from zero unless `ties_to_even`."""
    wide, half = bits.astype(np.int64), 1 << _BELOW_TF32 - 1
    nudge = half - 1 + (wide >> _BELOW_TF32 & 1) if ties_to_even else half
    rounded = (wide + nudge >> _BELOW_TF32 << _BELOW_TF32).astype(np.uint32)
    return np.where(np.isfinite(bits.view(np.float32)), rounded, bits)


def encode(values: NDArray[np.float32], dtype: str) -> Bits:
    """Rounds to the nearest. The GPU has one NaN, with every bit set but the sign."""
    bits: Bits = values.view(np.uint32)
    if dtype == "bf16":
        bits = ((bits.astype(np.int64) + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    elif dtype == "fp16":
        bits = values.astype(np.float16).view(np.uint16)
    return np.where(np.isnan(values), np.iinfo(bits.dtype).max >> 1, bits).astype(bits.dtype)


def exponents(values: Values, dtype: str) -> NDArray[np.int32]:
    """Returns each value's exponent as the type stores it. That of a zero is far below any other."""
    own = np.maximum(np.frexp(values)[1] - 1, FIELDS[dtype].least_exponent)
    return np.where(values == 0, np.int32(-1000), own)
