"""Packed weights and experts on the CPU, where PyTorch serves every call."""

import pytest

from tests.entries import entry, make_bundle
from tests.varieties import SERVING, varied
from tuner._kernels.families import Wgmma
from tuner.runtime import load, pack

torch = pytest.importorskip("torch")
from tests.gemm_calls import assert_right, call_of  # noqa: E402

WEIGHT = pack(torch.randint(-8, 8, (6, 64)), torch.rand(6, 2).bfloat16())
X = torch.randn(2, 3, 64).bfloat16()
EXPERTS = {
    "a": torch.ones(5, 16).half(),
    "b": torch.ones(3, 16, 8).half(),
    "expert_rows": torch.tensor([2, 0, 3]).int(),
}
FP8_EXPERTS = EXPERTS | {name: EXPERTS[name].to(torch.float8_e4m3fn) for name in "ab"}


@pytest.mark.parametrize("name", SERVING)
def test_the_fallback_gives_what_numpy_does(table, name):
    problem = varied(name, (9, 150, 140))
    case, call = call_of(problem, "cpu")
    assert_right(table.gemm(**call), problem, case, call)


def test_a_packed_weight_is_a_linear_layers_under_autograd(table):
    bias, x = torch.randn(6).bfloat16(), X.clone().requires_grad_()
    expected = torch.nn.functional.linear(x, WEIGHT.unpack(), bias)
    for result in (table.linear(X, WEIGHT, bias), table.matmul(X, WEIGHT) + bias):
        torch.testing.assert_close(result, expected, atol=0.2, rtol=0.02)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (table.linear(x, WEIGHT, bias), expected)))
    assert table.linear(X[:0], WEIGHT).shape == (0, 3, 6)


@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_a_packed_weight_the_type_that_it_was_packed_for(table, autocast_dtype):
    bias = torch.randn(6)
    with torch.autocast("cpu", autocast_dtype):
        results = table.linear(X.float(), WEIGHT, bias), table.gemm(X.float(), WEIGHT, bias=bias)
    for result in results:
        torch.testing.assert_close(result, table.linear(X, WEIGHT, bias.bfloat16()), atol=0, rtol=0)


def test_a_lookup_takes_a_weights_options_and_a_count_of_experts(tmp_path):
    entries = [entry(n=6, k=64, **WEIGHT.options), entry(config=Wgmma(128, 64), experts=8)]
    table = load(make_bundle(tmp_path / "bundle", entries))
    asked = [(6, 64, WEIGHT.options), (6, 64, {}), (256, 512, {"experts": 8}), (256, 512, {"experts": 4})]
    assert [table.lookup(12, n, k, gpu="H100", **kind).match for n, k, kind in asked] == ["nearest", "miss"] * 2


@pytest.mark.parametrize(
    ("sizes", "firsts"), [([0, 0, 5], [3] * 5), ([-4, 2, 99], [2, 2, 3, 3, 3]), ([1, 1, 0], [1, 2])]
)
def test_sizes_are_cut_to_the_rows_that_there_are(table, sizes, firsts):
    call = EXPERTS | {"b": EXPERTS["b"].cumsum(0) / 16, "expert_rows": torch.tensor(sizes).int()}
    result = table.gemm(**call)
    assert (result.shape, result[: len(firsts), 0].tolist()) == ((5, 8), firsts)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"a": X.half(), "b": WEIGHT}, TypeError, "packed for bf16"),
        ({"a": X[..., :32], "b": WEIGHT}, ValueError, r"packed weight is \[6, 64\]"),
        ({"a": X, "b": WEIGHT, "b_scale": torch.ones(1)}, ValueError, "holds its own scales"),
        ({"a": X, "b": WEIGHT, "a_scale": torch.ones(1)}, ValueError, "Scales are for 8-bit"),
        ({"a": X[0], "b": WEIGHT, "expert_rows": torch.ones(4).int()}, ValueError, "6 rows, which 4 experts cannot"),
        ({"a": X, "b": WEIGHT, "expert_rows": EXPERTS["expert_rows"]}, ValueError, r"\[E, K, N\]"),
        (EXPERTS | {"expert_rows": torch.tensor([2, 0, 3])}, TypeError, "must be torch.int32"),
        (EXPERTS | {"expert_rows": [2, 0, 3]}, TypeError, "expert_rows is a list"),
        (EXPERTS | {"expert_rows": torch.tensor([2, 3]).int()}, ValueError, r"expert_rows is \[2\]"),
        (EXPERTS | {"bias": torch.ones(8).half()}, ValueError, r"must be \[3, 8\]"),
        (FP8_EXPERTS | {"b_scale": torch.ones(1)}, ValueError, "Each of the 3 experts"),
        (FP8_EXPERTS | {"b_scale": torch.ones(3, 7)}, ValueError, r"each b_scale is \[7\]"),
    ],
)
def test_what_does_not_agree_is_named(table, call, error, words):
    with pytest.raises(error, match=words):
        table.gemm(**call)
