"""Random packed weights, laid out an element at a time as docs/serving.md says, from NumPy alone."""

import itertools
import struct
from dataclasses import replace

import numpy as np

from tests.gpu.numpy_formats import decode, encode
from tuner._measure.tolerance import CODE_DEVIATIONS, make_data, weight_scale


def nearest(values, dtype):
    if dtype == "fp16":
        return values.astype(np.float16).astype(float)
    bits = values.astype(np.float32).view(np.uint32)
    return decode(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), "bf16")


class Packed:
    """`dense` is [N, K], with each expert's rows in turn. `codes` are unsigned, or a float's bits."""

    def __init__(self, problem, rng):
        problem, self.factors = replace(problem, n=problem.n * (problem.experts or 1)), np.float32([])
        dtype, corrections = ["bf16", "fp16", "e4m3", "", "int8"].index(problem.dtype), []
        weights = ["", "int4", "int8", "e4m3", "2:4", "mxfp4", "nvfp4", "bf12"].index(problem.weights)
        if problem.weights == "bf12":
            rows, side, corrections = self._bf12(problem, rng)
        else:
            make = {"2:4": self._sparse, "mxfp4": self._fp4, "nvfp4": self._fp4}.get(problem.weights, self._quantised)
            rows, lines = make(problem, rng)
            side = np.pad(lines.astype("<u2").T, ((0, 0), (0, -problem.n % 8)))
        fields = 1 + (weights > 4), problem.n, problem.k, dtype, weights, problem.group_size, problem.zero_points
        header = (b"GEMMPACK" + struct.pack("<8I", *fields, len(corrections))).ljust(256, b"\0")
        parts = rows, side, self.factors, np.array(corrections, "<u4")
        self.data = np.frombuffer(header + b"".join(part.tobytes() for part in parts), np.uint8).copy()

    def _bf12(self, problem, rng):
        """Every third row is tiny but for its corrections, which therefore decide its sums."""
        n, k, none = problem.n, problem.k, 2**32 - 1
        is_tiny = (np.arange(n) % 3 == 1)[:, None] & (rng.random((n, k)) > 0.03)
        bits = encode(rng.normal(0, make_data(problem).deviation, (n, k)) * np.where(is_tiny, 2.0**-12, 1), "bf16")
        self.dense = decode(bits, "bf16")

        def fits(shift):
            return (abs(self.dense) < 2.0 ** (shift - 111)) & (self.dense * 2.0 ** (133 - shift) % 1 == 0)

        shifts = 80 + np.argmax([fits(shift).sum(1) for shift in range(80, 128)], 0)
        fit = fits(shifts[:, None])
        codes = encode(np.where(fit, self.dense / 2.0 ** shifts[:, None], 0), "bf16").astype("<u4")
        words = np.zeros((n, k // 32, 3, 4), "<u4")
        for lane in range(4):
            pairs = [codes[:, 8 * i + 2 * lane :: 32] | codes[:, 8 * i + 2 * lane + 1 :: 32] << 16 for i in range(4)]
            for piece, turn in enumerate((4, 8, 12)):
                words[:, :, piece, lane] = pairs[piece] | (pairs[3] >> turn | pairs[3] << 32 - turn) & 0x78007800
        records, corrections = [], []
        for row in range(n):
            ks = [*np.flatnonzero(~fit[row]), none]
            records.append(((127 + shifts[row]) * 0x800080, ks[0], 2 * (n - row) + len(corrections), 0))
            corrections += [(bits[row, own], following) for own, following in itertools.pairwise(ks)]
        return words, np.array(records, "<u4"), corrections

    def _sparse(self, problem, rng):
        n, k = problem.n, problem.k
        places = np.sort(rng.random((n, k // 4, 4)).argsort(-1)[..., :2])
        kept = encode(rng.normal(0, make_data(problem).deviation, places.shape), problem.dtype)
        self.dense = np.zeros((n, k))
        np.put_along_axis(self.dense.reshape(n, -1, 4), places, decode(kept, problem.dtype), -1)
        return kept, (places.reshape(n, -1, 8) << np.arange(0, 16, 2)).sum(-1) ^ 0x4444

    def _fp4(self, problem, rng):
        n, k, size = problem.n, problem.k, problem.group_size
        self.codes, scales = rng.integers(0, 16, (n, k)), rng.uniform(0.25, 1, (n, k // size))
        if problem.weights == "mxfp4":
            self.scales = stored = np.uint8(127 + np.log2(scales * weight_scale(problem)))
            scales = 2.0 ** (stored - 127.0)
        else:
            self.factors = np.float32(weight_scale(problem) * rng.uniform(0.5, 1, n) / 256)
            self.scales = encode(256 * scales, "e4m3")
            stored, scales = self.scales + 64, decode(self.scales, "e4m3") * self.factors[:, None]
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        self.dense = np.append(magnitudes, -magnitudes)[self.codes] * scales.repeat(size, 1)

        places, words = [[6, 7, 8, 15], [9, 10, 11, 18], [12, 13, 14, 21], [4, 0, 1, 3]], np.zeros((n, k // 8), "<u4")
        for word, register, half, bit in itertools.product(range(4), range(4), range(2), range(4)):
            bits = self.codes[:, 8 * register + 2 * word + half :: 32].astype("<u4") >> bit & 1
            words[:, word::4] |= bits << (places[register][bit] + 16 * half) % 32
        return words, np.ascontiguousarray(stored, np.uint8).view("<u2")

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
