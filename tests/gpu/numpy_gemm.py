"""Random inputs for any problem, and its result in float64, from NumPy alone."""

import math

import numpy as np

from tests.gpu.numpy_formats import decode, encode
from tests.gpu.numpy_weights import Packed
from tuner._measure.tolerance import LARGEST, make_data, tolerance

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gated_gelu": lambda x: ACTIVATIONS["gelu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gated_silu": lambda x: ACTIVATIONS["silu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
}


class Case:
    """`inputs` are as they are stored. `slack` is how far a sum may move the result, before that is rounded.

    Experts take `sizes`, or else those that they are tuned on. The result has only the `rows` that some expert takes.
    """

    def __init__(self, problem, sizes=None):
        rng, data, (m, n, k) = np.random.default_rng(0), make_data(problem), (problem.m, problem.n, problem.k)
        weights = problem.experts or 1
        shapes = (problem.batch, m, k), (problem.batch * weights, k, n)
        a, b = (encode(rng.normal(0, data.deviation, shape), problem.dtype) for shape in shapes)
        stored = [x.swapaxes(1, 2) if letter == "t" else x for x, letter in zip((a, b), problem.layout, strict=True)]
        self.inputs = dict(zip("ab", stored, strict=True))
        a, b = decode(a, problem.dtype), decode(b, problem.dtype)
        if problem.has_prologue:
            a = a / 2.0 ** (np.arange(m) % 3)[:, None]
            weight, self.inputs["a"] = encode(rng.normal(0, data.deviation, k), problem.dtype), encode(a, problem.dtype)
            a, self.inputs["norm_weight"] = decode(self.inputs["a"], problem.dtype), weight
            a = (
                a
                / np.sqrt((a**2).mean(-1, keepdims=True) + np.float32(data.norm_epsilon))
                * decode(weight, problem.dtype)
            )
        if problem.scaling != "none":
            a_shape, b_shape = problem.scale_shapes
            a_scale, b_scale = (np.float32(data.scale * rng.uniform(0.5, 1, x)) for x in (a_shape, (weights, *b_shape)))
            self.inputs |= {"a_scale": a_scale.T, "b_scale": b_scale.swapaxes(1, 2)}
            if problem.scaling == "block":
                a_scale, b_scale = a_scale.repeat(128, 1)[:, :k], b_scale.repeat(128, 1).repeat(128, 2)[:, :k, :n]
            a, b = a * a_scale, b * b_scale
        if problem.is_packed:
            packed = Packed(problem, rng)
            b, self.inputs["b"] = packed.dense.reshape(weights, n, k).swapaxes(1, 2), packed.data[None, None]
            self.inputs.pop("b_scale", None)
        owners = np.zeros(m, int)
        if problem.experts:
            self.inputs["expert_rows"] = np.int32(sizes or problem.expert_rows)
            owners = np.arange(weights).repeat(self.inputs["expert_rows"].clip(0, m))[:m]
        self.rows = len(owners)
        a = a[:, : self.rows]
        self.product = np.hstack([a[:, owners == e] @ b[e] for e in range(weights)]) if problem.experts else a @ b

        value = self.product * (data.alpha if "alpha" in problem.terms else 1)
        if "beta" in problem.terms:
            self.inputs["addend"] = encode(rng.normal(size=(problem.batch, m, n)), problem.side_dtype)
            value = value + data.beta * decode(self.inputs["addend"], problem.side_dtype)[:, : self.rows]
        if "bias" in problem.terms:
            self.inputs["bias"] = encode(rng.normal(size=(weights, n)), problem.side_dtype)
            value = value + decode(self.inputs["bias"], problem.side_dtype)[owners]
        self.slack = tolerance(problem).absolute + 1e-5 * problem.is_fused
        for name in problem.terms & ACTIVATIONS.keys():
            self.slack *= 1.2 * (1 + sum(np.split(abs(value), 2, -1)) if problem.is_gated else 1)
            value = ACTIVATIONS[name](value)
        self.amax = abs(value).max(initial=0)
        if problem.out_dtype in LARGEST:
            self.inputs["out_scale"] = np.float32([[data.out_scale]])
            value = np.clip(value * data.out_scale, -LARGEST[problem.out_dtype], LARGEST[problem.out_dtype])
            self.slack *= data.out_scale
        self.exact = value
