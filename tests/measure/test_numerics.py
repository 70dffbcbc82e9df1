import math
from fractions import Fraction

import numpy as np
import pytest

from tests.gpu.numpy_formats import decode
from tuner._core.hardware import ARCHITECTURES, typical_gpu
from tuner._core.summation import Arithmetic
from tuner._measure.numerics import find_arithmetic, instructions
from tuner._measure.probe import compile_probe, encode
from tuner._replay.floats import FIELDS

ROUNDINGS = {"toward zero": math.trunc, "to nearest": round, "up": math.ceil, "down": math.floor}


def keep(value, bits, largest, rounding):
    unit = Fraction(2) ** (math.frexp(largest)[1] - bits)
    return rounding(value / unit) * unit


def adder(dtype, bits, aligned, rounding, groups, flushes=False):
    """Sums each group of places with the accumulator at once. The numbers pass through their type's bits."""

    def stored(value):
        data = encode(value, dtype)
        value = decode(np.frombuffer(data, f"u{len(data)}"), dtype)[0]
        return Fraction(0 if flushes and abs(value) < 2.0 ** (2 - 2 ** (FIELDS[dtype].exponent_bits - 1)) else value)

    def add(dot):
        total, products = Fraction(dot.start), [stored(a) * stored(b) for a, b in dot.pairs]
        for group in groups:
            terms = [total, *(products[place] for place in group if place < len(products))]
            total = sum(keep(term, aligned, max(map(abs, terms)), math.trunc) for term in terms)
            total = keep(total, bits, total, ROUNDINGS[rounding])
        return 0.0 if flushes and abs(total) < 2.0**-126 else float(total)

    return lambda dots: list(map(add, dots))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("dtype", "bits", "aligned", "groups", "flushes"),
    [
        ("bf16", 24, 26, [range(16)], False),
        ("fp16", 24, 25, [range(8), range(8, 16)], True),
        ("tf32", 24, 25, [range(4), range(4, 8)], False),
        ("e4m3", 14, 14, [range(32)], False),
        ("e5m2", 24, 26, [[place for place in range(32) if place // 2 % 2 == half] for half in (0, 1)], False),
    ],
)
def test_the_probes_recover_how_an_adder_was_built(dtype, bits, aligned, groups, flushes, rounding):
    found = find_arithmetic("wgmma", dtype, adder(dtype, bits, aligned, rounding, groups, flushes))
    assert found == Arithmetic(f"wgmma {dtype}", bits, aligned, rounding, len(groups[0]), not flushes, not flushes)


def test_a_fused_multiply_add_is_found_to_be_ieee():
    found = find_arithmetic("fma", "fp32", adder("fp32", 24, 200, "to nearest", [[0]]))
    assert found == Arithmetic("fma fp32", 24, None, "to nearest", 1, True, True)


def test_an_adder_that_loses_no_term_is_not_given_a_width():
    found = find_arithmetic("wgmma", "bf16", adder("bf16", 24, 200, "to nearest", [range(16)]))
    assert (found.aligned_bits, found.products_at_once, found.rounding) == (None, None, "to nearest")


@pytest.mark.parametrize(("overflowed", "word"), [(-(2**31), "wraps"), (2**31 - 1, "saturates")])
def test_an_integer_sum_is_exact_until_it_overflows(overflowed, word):
    found = find_arithmetic("wgmma", "int8", lambda dots: [dot.start + 1 for dot in dots[:-1]] + [overflowed])
    assert (found.accumulator_bits, found.rounding) == (32, f"none; {word}")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_probe_compiles_where_it_is_offered(arch):
    offered = list(instructions(typical_gpu(arch)))
    assert len(offered) == {"sm_75": 1, "sm_80": 5, "sm_86": 5, "sm_87": 5, "sm_90a": 13}.get(arch, 7)
    assert all(compile_probe(*names, arch).startswith(b"\x7fELF") for names in offered)
