"""The steps around a product, which Inductor compiles by themselves in an eager program on a GPU."""

import pytest

torch = pytest.importorskip("torch")
from tuner.runtime import _fusing, _routing  # noqa: E402
from tuner.runtime._quantised.activations import quantise  # noqa: E402
from tuner.runtime._routing import through_experts  # noqa: E402


@pytest.fixture
def both(monkeypatch):
    """Returns what a function gives step by step, and then compiled."""
    monkeypatch.setattr(_fusing, "_compiled", {})
    torch.compiler.reset()
    torch.manual_seed(0)

    def run(function):
        for is_compiled in (False, True):
            monkeypatch.setattr(_fusing, "_is_worth_compiling", lambda _, answer=is_compiled: answer)
            with torch.inference_mode():
                yield function()

    return run


@pytest.mark.parametrize(("dtype", "scaling"), [(torch.int8, "row"), (torch.float8_e4m3fn, "block")])
def test_activations_get_the_same_codes_in_the_layout_that_kernels_read(both, dtype, scaling):
    for m in (5, 7):
        x = torch.randn(m, 320).bfloat16()
        (codes, scales), (fused_codes, fused_scales) = both(lambda x=x: quantise(x, dtype, scaling, None))
        torch.testing.assert_close(fused_scales, scales, check_stride=True)
        assert fused_codes.is_contiguous()
        assert (fused_codes.float() != codes.float()).float().mean() < 0.01  # a quotient may round the other way


def test_rows_reach_their_experts_and_come_back(both):
    def scale_by_expert(rows, counts):
        return rows * (1 + torch.arange(6).repeat_interleave(counts)).unsqueeze(1)

    for tokens in (1, 5, 9):
        x, (weights, choices) = torch.randn(tokens, 16), torch.rand(tokens, 6).topk(2)
        arguments = x, choices.int(), weights, 6, scale_by_expert
        for result in both(lambda arguments=arguments: through_experts(*arguments)):
            torch.testing.assert_close(result, x * ((1 + choices) * weights).sum(1, keepdim=True))


@pytest.mark.parametrize("tokens", [0, 1, 7, 64])
def test_few_choices_are_put_in_the_order_that_a_stable_sort_gives(tokens):
    torch.manual_seed(0)
    arguments = torch.randn(tokens, 16), torch.randint(6, (tokens, 4), dtype=torch.int32), 5
    for arrange in (_routing._by_counting, torch.compile(_routing._by_counting, dynamic=False)):
        torch.testing.assert_close(arrange(*arguments), _routing._by_sorting(*arguments), rtol=0, atol=0)


def test_without_a_compiler_the_steps_run_apart_after_one_warning(both):
    x = torch.randn(4, 64)
    _fusing._warn_once.cache_clear()
    broken = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(broken), pytest.warns(RuntimeWarning, match="separate kernels"):
        plain, fused = both(lambda: quantise(x, torch.int8, "row", None))
    assert torch.equal(fused[0], plain[0])
