import pytest

from tests.entries import CARD, entry, index_of
from tuner._core.card import Card
from tuner._core.errors import InputError
from tuner._core.problem import make_problem
from tuner._kernels.families import Mma

INDEX = index_of([entry(16), entry(24), entry(64), entry(1000, backend="cublaslt")])


@pytest.mark.parametrize(
    ("m", "match", "tuned_m"),
    [
        (16, "exact", 16),
        (8, "nearest", 16),
        (7, "miss", None),
        (19, "nearest", 16),
        (20, "nearest", 24),
        (43, "nearest", 24),
        (128, "nearest", 64),
        (129, "miss", None),
        (1000, "exact", 1000),
        (0, "miss", None),
    ],
)
def test_the_nearest_m_within_a_factor_of_two_and_the_larger_on_a_tie(m, match, tuned_m):
    found = INDEX.find(CARD, make_problem((m, 256, 512)))
    assert (found.match, found.tuned_m) == (match, tuned_m)


@pytest.mark.parametrize("card", [Card("H800", 132), Card(CARD.name, 114)])
def test_another_model_or_sm_count_is_a_miss(card):
    found = INDEX.find(card, make_problem((16, 256, 512)))
    assert found.match == "miss"
    assert str(CARD) in found.reason


@pytest.mark.parametrize(
    "problem",
    [make_problem((16, 264, 512)), make_problem((16, 256, 512), "fp16"), make_problem((16, 256, 512), layout="nn")],
)
def test_only_m_may_differ(problem):
    assert INDEX.find(CARD, problem).match == "miss"


def test_an_entry_whose_kernel_cannot_take_the_operands_is_passed_over_with_the_reason():
    any_alignment = entry(33, Mma(32, 32, 32, 16, 16, 2, 1, "xor", 1, 128), layout="tn")
    index = index_of([entry(24, layout="tn"), any_alignment])
    found = index.find(CARD, make_problem((25, 256, 512), layout="tn"))
    assert (found.match, found.tuned_m) == ("nearest", 33)
    assert "M=24 needs lda to be a multiple of 8" in found.reason
    assert "address of b to be a multiple of 16" in INDEX.find(CARD, make_problem((16, 256, 512)), {"b": 2}).reason


def test_a_name_must_pick_out_one_card():
    index = index_of([entry(card=card) for card in (Card("H100", 132), Card("H100", 16), Card("H200", 132))])
    assert index.card_named("h2") == ("H200", 132)
    assert index.card_named("H100", 16) == ("H100", 16)
    for ambiguous in (lambda: index.card_named("H100"), index.only_card):
        with pytest.raises(InputError, match=r"H100 \(16 SMs\)"):
            ambiguous()


@pytest.mark.parametrize(
    ("asked", "tuned", "is_it"),
    [
        ("NVIDIA H20", "NVIDIA H200", False),
        ("h20", "NVIDIA H200", False),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("L4", "NVIDIA L40S", False),
        ("L40", "NVIDIA L40S", False),
        ("H200", "NVIDIA GH200 480GB", False),
        ("NVIDIA H200", "NVIDIA H200 NVL", False),
        ("NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 3090 Ti", False),
        ("NVIDIA H100", "NVIDIA H100 80GB HBM3", True),
        ("nvidia a100", "NVIDIA A100-SXM4-80GB", True),
        ("4090", "NVIDIA GeForce RTX 4090", True),
    ],
)
def test_one_models_name_does_not_stand_for_anothers(asked, tuned, is_it):
    index = index_of([entry(card=Card(tuned, 100))])
    assert index.find(index.card_named(asked), entry().problem).match == ("exact" if is_it else "miss")
