"""Each type's bits, to and from float64, in NumPy."""

import numpy as np

from tuner._measure.tolerance import LARGEST


def _fp8_values(mantissa_bits, bias):
    codes = np.arange(128)
    exponents, mantissas = codes >> mantissa_bits, codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    return np.where(exponents, 1 + mantissas, 2 * mantissas) * 2.0 ** (exponents - bias)


FP8_VALUES = {"e4m3": _fp8_values(3, 7), "e5m2": _fp8_values(2, 15)}
PLAIN = {"fp16": np.float16, "fp32": np.float32, "tf32": np.float32, "int8": np.int8, "int32": np.int32}


def encode(values, dtype):
    """To some value nearby, as unsigned integers."""
    if dtype in FP8_VALUES:
        return (np.searchsorted(FP8_VALUES[dtype], abs(values)) + 128 * (values < 0)).astype(np.uint8)
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    stored = values.clip(-128, 127).astype(PLAIN[dtype])
    return stored.view(f"u{stored.itemsize}") | (dtype == "tf32")  # so that no tf32 is a tie


def decode(bits, dtype):
    if dtype in FP8_VALUES:
        values = np.where(bits >= 128, -1, 1) * FP8_VALUES[dtype][bits % 128]
        return np.where(abs(values) > LARGEST[dtype], np.nan, values)
    if dtype == "tf32":
        bits = (bits + 0x1000) & 0xFFFFE000
    return ((bits.astype(np.uint32) << 16).view(np.float32) if dtype == "bf16" else bits.view(PLAIN[dtype])).astype(
        float
    )
