"""Random inputs for any problem, and its result in float64, from NumPy alone."""

import numpy as np

from tuner._measure.tolerance import LARGEST, make_data, tolerance


def _fp8_values(mantissa_bits, bias):
    codes = np.arange(128)
    exponents, mantissas = codes >> mantissa_bits, codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    return np.where(exponents, 1 + mantissas, 2 * mantissas) * 2.0 ** (exponents - bias)


FP8_VALUES = {"e4m3": _fp8_values(3, 7), "e5m2": _fp8_values(2, 15)}
PLAIN = {"fp16": np.float16, "fp32": np.float32, "tf32": np.float32, "int8": np.int8, "int32": np.int32}
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gated_silu": lambda x: ACTIVATIONS["silu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
}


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


class Case:
    """`inputs` are as they are stored. `slack` is how far a sum may move the result, before that is rounded."""

    def __init__(self, problem):
        rng, data, (m, n, k) = np.random.default_rng(0), make_data(problem), (problem.m, problem.n, problem.k)
        a, b = (
            encode(rng.normal(0, data.deviation, (problem.batch, *sides)), problem.dtype) for sides in ((m, k), (k, n))
        )
        stored = [x.swapaxes(1, 2) if letter == "t" else x for x, letter in zip((a, b), problem.layout, strict=True)]
        self.inputs = dict(zip("ab", stored, strict=True))
        a, b = decode(a, problem.dtype), decode(b, problem.dtype)
        if problem.scaling != "none":
            a_scale, b_scale = (np.float32(data.scale * rng.uniform(0.5, 1, shape)) for shape in problem.scale_shapes)
            self.inputs |= {"a_scale": a_scale.T, "b_scale": b_scale.T}
            if problem.scaling == "block":
                a_scale, b_scale = a_scale.repeat(128, 1)[:, :k], b_scale.repeat(128, 0).repeat(128, 1)[:k, :n]
            a, b = a * a_scale, b * b_scale
        self.product = a @ b

        value = self.product * (data.alpha if "alpha" in problem.terms else 1)
        for term, name, shape, factor in (("beta", "addend", value.shape, data.beta), ("bias", "bias", (1, n), 1)):
            if term in problem.terms:
                self.inputs[name] = encode(rng.normal(size=shape), problem.side_dtype)
                value = value + factor * decode(self.inputs[name], problem.side_dtype)
        self.slack = tolerance(problem).absolute + 1e-5 * problem.is_fused
        for name in problem.terms & ACTIVATIONS.keys():
            self.slack *= 1.2 * (1 + sum(np.split(abs(value), 2, -1)) if problem.is_gated else 1)
            value = ACTIVATIONS[name](value)
        self.amax = abs(value).max()
        if problem.out_dtype in LARGEST:
            self.inputs["out_scale"] = np.float32([[data.out_scale]])
            value = np.clip(value * data.out_scale, -LARGEST[problem.out_dtype], LARGEST[problem.out_dtype])
            self.slack *= data.out_scale
        self.exact = value
