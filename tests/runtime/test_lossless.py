import pickle
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.runtime import PackedWeight, pack_lossless

torch = pytest.importorskip("torch")
from tuner.runtime import _codes  # noqa: E402


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def is_same(one, other):
    return one.dtype == other.dtype and torch.equal(one.view(torch.int16), other.view(torch.int16))


def corrections(weight):
    return struct.unpack_from("<I", bytes(weight.data[:40].tolist()), 36)[0]


def with_every_value():
    dense = normal(2048, 1024)
    dense.view(torch.int16).view(-1)[::32] = torch.arange(2**16).short()
    return dense


def test_every_bf16_comes_back_even_if_floats_flush_to_zero():
    dense = with_every_value()
    torch.set_flush_denormal(True)
    try:
        weight = pack_lossless(dense)
        assert weight.options["weights"] == "bf12"
        assert is_same(weight.unpack(), dense)
    finally:
        torch.set_flush_denormal(False)


def test_every_code_is_a_value_at_every_shift():
    codes = torch.arange(2048, dtype=torch.int16).view(torch.bfloat16).double()
    dense = (torch.cat([codes, -codes]) * 2.0 ** torch.arange(128.0).double().unsqueeze(1)).bfloat16()
    weight = pack_lossless(dense)
    assert corrections(weight) == 0
    assert is_same(weight.unpack(), dense)


@pytest.mark.filterwarnings("ignore:This .* stays dense")
@settings(max_examples=60, deadline=None)
@given(
    st.integers(1, 40), st.integers(1, 12), st.integers(-140, 120), st.integers(0, 12), st.floats(0, 0.1), st.booleans()
)
def test_any_matrix_comes_back_across_blocks(n, runs, exponent, spread, share, is_transposed):
    shape, generator = (n, 32 * runs), torch.Generator().manual_seed(n)
    dense = (normal(*shape).double() * 2.0 ** (exponent + spread * normal(*shape, seed=1).double())).bfloat16()
    noise = torch.randint(-(2**15), 2**15, shape, generator=generator).short()
    bits = torch.where(torch.rand(shape, generator=generator) < share, noise, dense.view(torch.int16))
    dense = (bits.t().contiguous().t() if is_transposed else bits).view(torch.bfloat16)
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(_codes, "_BLOCK_ELEMENTS", 4096)
        weight = pack_lossless(dense)
        assert is_same(weight.unpack(), dense)
        assert is_same(_codes.unpack(weight.data, weight._packing, slice(n // 2, n)), dense[n // 2 :])
    assert is_same(pickle.loads(pickle.dumps(weight)).unpack(), dense)


def test_a_normal_weight_takes_three_quarters_and_an_outlier_costs_one_correction():
    dense = normal(512, 4096)
    weight = pack_lossless(torch.nn.Parameter(dense))
    assert len(weight.data) < 0.753 * dense.nbytes
    assert 150 < corrections(weight) < 270
    dense[:3, 7] = torch.tensor([1e9, torch.inf, torch.nan])
    assert corrections(pack_lossless(dense)) == corrections(weight) + 3


@pytest.mark.parametrize(
    ("dense", "words"),
    [
        (normal(48, 100), "32 does not divide its K"),
        (normal(48, 32), "too short"),
        (normal(48, 256) * 1e20, "100.00% of its values do not fit"),
    ],
)
def test_a_weight_that_would_not_shrink_says_so_and_is_used_alike(table, dense, words):
    with pytest.warns(RuntimeWarning, match=f"stays dense, since .*{words}"):
        weight = PackedWeight(pack_lossless(dense).data)
    assert (weight.options["weights"], weight.shape) == ("dense", dense.shape)
    assert is_same(weight.unpack(), dense)
    x, rows = normal(5, dense.shape[1], seed=1), torch.tensor([2, 0, 3]).int()
    assert is_same(table.linear(x, weight), x @ dense.t())
    assert is_same(torch.compile(lambda x: table.matmul(x, weight), fullgraph=True)(x), x @ dense.t())
    expected = table.gemm(x, dense.view(3, 16, -1).mT, expert_rows=rows)
    assert is_same(table.gemm(x, weight, expert_rows=rows), expected)
    with pytest.raises(ValueError, match="5 experts cannot share"):
        table.gemm(x, weight, expert_rows=torch.ones(5).int())


@pytest.mark.parametrize(
    ("dense", "error", "words"),
    [
        (normal(4, 64).half(), TypeError, "Only torch.bfloat16"),
        ([[1.0]], TypeError, "weight is a list"),
        (normal(2, 4, 64), ValueError, r"flatten\(0, 1\)"),
        (normal(0, 64), ValueError, "An empty one"),
    ],
)
def test_what_is_no_bf16_matrix_is_refused(dense, error, words):
    with pytest.raises(error, match=words):
        pack_lossless(dense)


# Words from the end of the codes. Rows 0 and 2 have two corrections each, which start at word 16.
DAMAGE = {
    "a list that starts elsewhere": (2, 9),
    "a list beyond the end": (14, 1000),
    "a first K in a row that has none": (5, 3),
    "no first K": (1, -1),
    "a K beyond the row": (17, 256),
    "a K that goes back": (17, 2),
    "a list that stops early": (21, -1),
    "a list with no end": (23, 200),
}


@pytest.mark.parametrize(("word", "value"), DAMAGE.values(), ids=DAMAGE)
def test_corrections_that_would_lead_a_kernel_astray_are_refused(word, value):
    dense = torch.ones(4, 256).bfloat16()
    dense[::2, 10:12] = torch.inf
    data = pack_lossless(dense).data
    data[256 + 4 * 384 :].view(torch.int32)[word] = value
    with pytest.raises(ValueError, match="corrections are damaged"):
        PackedWeight(data)


def test_layers_that_differ_in_their_corrections_share_a_route(table):
    weights = [pack_lossless(normal(64, 2048, seed=seed)) for seed in range(12)]
    assert len({len(weight.data) for weight in weights}) > 4
    x = normal(3, 2048, seed=9)
    for weight in weights:
        assert is_same(table.linear(x, weight), (x.float() @ weight.unpack().float().t()).bfloat16())
    assert len(table._dispatcher.routes.by_key) == len({weight.data.data_ptr() % 256 for weight in weights})
