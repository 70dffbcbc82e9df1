"""A miss gives what a hit gives: fp32 until the one rounding at the end."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.runtime import pack

torch = pytest.importorskip("torch")
from tests.arithmetic import assert_follows_the_arithmetic, problems  # noqa: E402

THIRTIES = torch.full((8, 128), 30, dtype=torch.float16)


@settings(max_examples=300)
@given(problems(), st.booleans())
def test_every_fallback_follows_the_fp32_arithmetic(table, problem, reduced):
    assert_follows_the_arithmetic(table, problem, "cpu", reduced)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_sum_too_large_for_fp16_is_brought_back_by_alpha(table, requires_grad, autocast):
    a = THIRTIES.clone().requires_grad_(requires_grad)
    packed = pack(torch.full((8, 128), 5), torch.full((8,), 6.0).half())
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        for b in (a.t(), packed):
            assert (table.gemm(a, b, alpha=1 / 128) == 900).all()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("x", [THIRTIES, THIRTIES[0], THIRTIES.view(2, 4, 128)[:, ::2], THIRTIES.view(2, 2, 2, 128)])
def test_a_sum_too_large_for_fp16_is_brought_back_by_a_linear_layers_bias(table, x, requires_grad):
    bias = torch.full((8,), -64000, dtype=torch.float16, requires_grad=requires_grad)
    assert (table.linear(x, THIRTIES, bias) == 128 * 900 - 64000).all()
