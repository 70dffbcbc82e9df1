"""Products whose bits a GPU has given, and the seeded operands on which it gave them."""

from pathlib import Path

import numpy as np

from tuner._core.problem import make_problem
from tuner._kernels.families import Gemv, Mma, Simt, Skinny, Wgmma
from tuner._replay.floats import FIELDS, bits_type

RECORDING = Path(__file__).with_name("recorded.npz")
SCALES = np.float32(0.37), np.float32(1.9)
_SAMPLED = 14
# Rows and columns take turns to be usual, of wide range, sparse, tiny, huge, of one sign, and not finite.
_KINDS = 7


def _configs(dtype):
    per_word = {"e4m3": 2, "e5m2": 2, "int8": 2, "tf32": 0.5}.get(dtype, 1)

    def bk(words):
        return int(words * per_word)

    return {
        "mma": Mma(32, 32, bk(64), 16, 16),
        "gemv": Gemv(16, 16, bk(64), 3),
        "skinny": Skinny(16, 64, bk(64)),
        "skinny split": Skinny(16, 64, bk(96), split=4),
        "wgmma": Wgmma(64, 32, bk(32), store_buffers=0),
        "wgmma cluster_k": Wgmma(16, 64, bk(128), swap=1, store_buffers=0, cluster_k=3),
        "wgmma even": Wgmma(64, 32, bk(64), store_buffers=0, split_k="even"),
    }


def _cases():
    kinds = [(x, {"out_dtype": "fp32"}) for x in ("bf16", "fp16", "tf32", "e4m3", "e5m2")]
    kinds += [("e4m3", {"out_dtype": "fp32", "fast_accum": True}), ("int8", {})]
    for dtype, kind in kinds:
        for name, config in _configs(dtype).items():
            problem = make_problem((14, 48, 1168), dtype, **kind)
            yield f"{name} {problem.kind}", (problem, config)
    for dtype, kind in ("bf16", {}), ("fp16", {}), ("e4m3", {}), ("int8", {"scaling": "tensor"}):
        problem = make_problem((14, 48, 1168), dtype, **kind)
        yield f"skinny split {problem.kind}", (problem, _configs(dtype)["skinny split"])
    yield "simt", (make_problem((14, 48, 203), "fp32"), Simt(32, 32, 8, 4, 4))
    yield "repacked", (make_problem((21, 35, 333), "fp16", "tn", out_dtype="fp32"), _configs("bf16")["wgmma"])
    for cluster_m in (1, 2):  # more tiles than a wave, in several bands
        stream = Wgmma(64, 32, store_buffers=0, raster=4, cluster_m=cluster_m, split_k="stream")
        yield f"stream by {cluster_m}", (make_problem((700, 600, 512), "fp16", out_dtype="fp32"), stream)


CASES = dict(_cases())


def _operand(rng, lines, k, dtype):
    if dtype == "int8":
        return rng.randint(256, size=(lines, k)).astype(np.uint8)
    exponent_bits, fraction_bits = FIELDS["fp32" if dtype == "tf32" else dtype]
    middle, top = 2 ** (exponent_bits - 1) - 1, 2**exponent_bits - 2
    reach = min(middle - 1, 12)
    near = middle + rng.randint(-3, 1, (lines, k))
    tiny, huge = max(0, middle - 72), min(top - 2, middle + 61)
    choices = [near, middle + rng.randint(-reach, reach, (lines, k)), near * (rng.rand(lines, k) < 0.1)]
    choices += [tiny + rng.randint(3, size=(lines, k)), huge + rng.randint(3, size=(lines, k)), near, near]
    kinds = np.arange(lines)[:, None] % _KINDS
    exponents, fractions = np.choose(kinds, choices), rng.randint(2**fraction_bits, size=(lines, k))
    fractions *= (kinds != 2) | (exponents > 0) | (rng.rand(lines, k) < 0.02)
    if dtype == "tf32":  # some are ties
        fractions = np.where(rng.rand(lines, k) < 0.1, fractions & ~0x1FFF | 0x1000, fractions)
    bits = (rng.randint(2, size=(lines, k)) * (kinds != 5) << exponent_bits | exponents) << fraction_bits | fractions
    bits[_KINDS - 1 :: 2 * _KINDS, k // 2] = top + 1 << fraction_bits | (7 if dtype == "e4m3" else 0)
    return bits.astype(bits_type(dtype))


def operands(problem):
    """Returns the bits of A and of B transposed. NumPy promises that this generator's draws never change."""
    rng = np.random.RandomState(0)
    return tuple(_operand(rng, lines, problem.k, problem.dtype) for lines in (problem.m, problem.n))


def sampled(problem):
    """Returns the rows and the columns that are kept, which are spread out and of every kind."""
    return tuple(
        [i + i * (x - _SAMPLED) // _SAMPLED // _KINDS * _KINDS for i in range(min(x, _SAMPLED))]
        for x in (problem.m, problem.n)
    )


def scale_of(problem):
    return float(SCALES[0] * SCALES[1]) if problem.scaling == "tensor" else 1
