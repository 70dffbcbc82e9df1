import numpy as np
import pytest

from tuner._measure.tolerance import input_deviation, tolerance
from tuner._problem import MAX_DIMENSION, make_problem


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
    rule = tolerance(make_problem((32, 32, k), "fp16"))
    assert np.allclose(truncating_product(a, b).astype(np.float16), a @ b, *rule)
    assert not np.allclose((a[:, 1:] @ b[1:]).astype(np.float16), a @ b, *rule)


def test_inputs_shrink_only_where_fp16_would_overflow():
    assert input_deviation(make_problem((1, 1, 2**22))) == 1
    assert 10 * input_deviation(make_problem((1, 1, MAX_DIMENSION))) ** 2 * MAX_DIMENSION**0.5 < 65504
