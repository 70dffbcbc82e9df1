import numpy as np
import pytest

from tests.gpu.numpy_gemm import decode
from tuner._core.problem import MAX_DIMENSION, make_problem
from tuner._measure.tolerance import make_data, tolerance


def truncating_product(a, b):
    """Adds 16 products at a time into fp32, rounding towards zero as tensor cores do."""
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, a.shape[1], 16):
        exact = total + a[:, k : k + 16] @ b[k : k + 16]
        total = (exact.view(np.uint64) & ~np.uint64(2**29 - 1)).view(np.float64)
    return total


@pytest.mark.parametrize("k", [1, 64, 4096, 65536])
def test_honest_rounding_passes_and_one_dropped_product_does_not(k):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float16).astype(np.float64) for shape in ((32, k), (k, 32)))
    rule = tolerance(make_problem((32, 32, k), "fp16"))[:2]
    assert np.allclose(truncating_product(a, b).astype(np.float16), a @ b, *rule)
    assert not np.allclose((a[:, 1:] @ b[1:]).astype(np.float16), a @ b, *rule)


def test_inputs_shrink_only_where_fp16_would_overflow():
    assert make_data(make_problem((1, 1, 2**22))).deviation == 1
    assert 10 * make_data(make_problem((1, 1, MAX_DIMENSION))).deviation ** 2 * MAX_DIMENSION**0.5 < 65504


@pytest.mark.parametrize("k", [64, 4096, 32768])
def test_fp32_sums_pass_and_inputs_rounded_to_tf32_do_not(k):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((32, k), (k, 32)))
    exact, rule = a.astype(float) @ b.astype(float), tolerance(make_problem((32, 32, k), "fp32"))[:2]
    total = np.zeros((32, 32), np.float32)
    for column, row in zip(a.T, b, strict=True):
        total = (total + np.outer(column.astype(float), row)).astype(np.float32)
    assert np.allclose(total, exact, *rule)
    assert not np.allclose(decode(a.view(np.uint32), "tf32") @ decode(b.view(np.uint32), "tf32"), exact, *rule)


def test_int8_must_be_exact():
    assert tolerance(make_problem((8, 8, 4096), "int8")) == (0, 0, 0)
