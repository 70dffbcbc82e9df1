"""Random packed weights, laid out an element at a time as docs/serving.md says, from NumPy alone."""

import struct

import numpy as np

from tests.gpu.numpy_formats import decode, encode
from tuner._measure.tolerance import CODE_DEVIATIONS, make_data, weight_scale


def nearest(values, dtype):
    if dtype == "fp16":
        return values.astype(np.float16).astype(float)
    bits = values.astype(np.float32).view(np.uint32)
    return decode(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), "bf16")


class Packed:
    """`dense` is [N, K]. `codes` are unsigned, or fp8's bits."""

    def __init__(self, problem, rng):
        rows, lines = self._sparse(problem, rng) if problem.weights == "2:4" else self._quantised(problem, rng)
        dtype = ["bf16", "fp16", "e4m3", "", "int8"].index(problem.dtype)
        weights = ["", "int4", "int8", "e4m3", "2:4"].index(problem.weights)
        fields = 1, problem.n, problem.k, dtype, weights, problem.group_size, problem.zero_points
        header = (b"GEMMPACK" + struct.pack("<7I", *fields)).ljust(256, b"\0")
        side = np.pad(lines.astype("<u2").T, ((0, 0), (0, -problem.n % 8)))
        self.data = np.frombuffer(header + rows.tobytes() + side.tobytes(), np.uint8).copy()

    def _sparse(self, problem, rng):
        n, k = problem.n, problem.k
        places = np.sort(rng.random((n, k // 4, 4)).argsort(-1)[..., :2])
        kept = encode(rng.normal(0, make_data(problem).deviation, places.shape), problem.dtype)
        self.dense = np.zeros((n, k))
        np.put_along_axis(self.dense.reshape(n, -1, 4), places, decode(kept, problem.dtype), -1)
        return kept, (places.reshape(n, -1, 8) << np.arange(0, 16, 2)).sum(-1) ^ 0x4444

    def _quantised(self, problem, rng):
        n, k, size, bits = problem.n, problem.k, problem.group_size, 4 if problem.weights == "int4" else 8
        scale_type = "bf16" if problem.dtype == "bf16" else "fp16"
        scales = encode(weight_scale(problem) * rng.uniform(0.5, 1, (n, k // size)), scale_type)
        self.scales = decode(scales, scale_type)
        self.zeros = rng.integers(0, 2**bits, scales.shape) if problem.zero_points else None
        if problem.weights == "e4m3":
            self.codes = encode(rng.normal(0, CODE_DEVIATIONS["e4m3"], (n, k)), "e4m3")
            values = decode(self.codes, "e4m3")
        else:
            self.codes = rng.integers(0, 2**bits, (n, k))
            values = self.codes - (self.zeros.repeat(size, 1) if problem.zero_points else 2 ** (bits - 1))
        self.dense = values * self.scales.repeat(size, 1)
        self.dense = nearest(self.dense, problem.dtype) if problem.element_bytes == 2 else self.dense

        together, fields = 4 // problem.element_bytes, 32 // bits
        registers, words = fields // together, np.zeros((n, k // fields), "<u4")
        for word in range(4):
            for field in range(fields):
                first = 4 * together * (field % registers) + together * word + field // registers
                words[:, word::4] |= self.codes[:, first :: 4 * fields].astype("<u4") << field * bits
        return words, np.stack([scales, self.zeros], -1).reshape(n, -1) if problem.zero_points else scales
