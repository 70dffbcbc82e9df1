"""The dense experts of Transformers' models."""

from dataclasses import replace

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.runtime.patching.models import assert_close, products, randn  # noqa: E402
from tuner._core.experts import gate_of  # noqa: E402
from tuner.runtime._routing import through_experts  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 32, "pad_token_id": 0}
KINDS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 96, "num_attention_heads": 4},
    "gpt_oss": {"num_local_experts": 6, "num_attention_heads": 8},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def experts(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind], num_experts_per_tok=2)
    module = (
        transformers.AutoModel.from_config(config, dtype=torch.bfloat16).layers[0].mlp.experts.requires_grad_(False)
    )
    for parameter in module.parameters():
        parameter.normal_(0, 0.2)
    return module.to(device)


def routed(device, tokens):
    weights, choices = randn(device, tokens, 6).softmax(1).topk(2)
    return randn(device, tokens, 64), choices, weights


def table_of(table_for, experts, inputs, **changes):
    return table_for(products(experts, lambda m: m(*inputs)), **{"time_us": 200.0, "gain_us": 200} | changes)


@each_kind
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tuned_m_runs_two_grouped_products_and_any_other_is_untouched(
    device, table_for, experts, calls, kind, is_compiled
):
    tuned, other = routed(device, 8), routed(device, 9)
    run = torch.compile(experts, fullgraph=True) if is_compiled else experts
    expected = [run(*tuned), experts(*other)]
    table = table_of(table_for, experts, tuned)
    assert table.patch(experts) == 1
    assert_close([run(*tuned), run(*other)], expected)
    assert calls == ["gated_silu" if kind == "qwen3_moe" else None, None]
    assert torch.equal(experts(*other), expected[1])
    assert (18, 64, 96, "bf16", "nt" if kind == "qwen3_moe" else "nn") in table.misses
    table.unpatch(experts)
    assert torch.equal(run(*tuned), expected[0])


@pytest.mark.parametrize("kind", ["qwen3_moe"])
def test_the_gate_runs_apart_if_only_the_bare_product_is_tuned(device, table_for, experts, calls):
    inputs = routed(device, 8)
    expected, problems = experts(*inputs), products(experts, lambda m: m(*inputs))
    table_for([replace(x, epilogue="none") for x in problems], time_us=200.0, gain_us=200).patch(experts)
    assert_close([experts(*inputs)], [expected])
    assert calls == [None, None]


@pytest.mark.parametrize("kind", ["qwen3_moe"])
@pytest.mark.parametrize(
    ("changes", "reason"), [({"gain_us": 100}, "may be as quick"), ({"time_us": 20.0}, "waits for a CUDA graph")]
)
def test_what_might_be_slower_is_left_to_transformers(device, table_for, experts, calls, changes, reason):
    table = table_of(table_for, experts, inputs := routed(device, 8), **changes)
    table.patch(experts)
    experts(*inputs)
    assert (calls, reason in str(table.report())) == ([], True)


@pytest.mark.parametrize("kind", ["qwen3_moe"])
def test_training_is_left_to_transformers(device, table_for, experts, calls):
    table_of(table_for, experts, inputs := routed(device, 8)).patch(experts)
    experts.requires_grad_()(*inputs).sum().backward()
    assert (calls, experts.down_proj.grad is not None) == ([], True)


def test_another_ranks_experts_add_nothing_whatever_their_rows_hold():
    def run(rows, counts):
        factors = torch.arange(1.0, 4).repeat_interleave(counts)
        return rows * torch.cat([factors, torch.full((len(rows) - len(factors),), torch.nan)]).unsqueeze(1)

    choices, weights = torch.tensor([[2, 0], [3, 1], [-1, 7]]), torch.tensor([[0.5, 0.25]] * 3)
    assert through_experts(torch.tensor([[1.0], [2], [3]]), choices, weights, 3, run).tolist() == [[1.75], [1], [0]]


@each_kind
def test_the_experts_of_a_transformers_that_does_not_describe_them_are_untouched(device, table_for, experts):
    table = table_of(table_for, experts, routed(device, 8))
    del experts.has_gate, experts.is_concatenated
    assert (table.patch(experts, lossless=True), gate_of(experts)) == (0, None)
