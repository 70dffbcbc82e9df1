from dataclasses import replace

import pytest

from tests.entries import CARD, SKINNY, VENDOR, entry, index_of
from tuner._core.card import Card
from tuner._core.errors import InputError
from tuner._core.problem import make_problem
from tuner._kernels.families import Mma, Skinny, Wgmma

POINTS = [entry(16), entry(24), entry(64), entry(1000, backend="cublaslt")]
INDEX = index_of(replace(point, forced=True) for point in POINTS)
LARGE = Wgmma(128, 256, cluster_m=2)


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
def test_a_forced_kernel_serves_the_nearest_m_within_a_factor_of_two_and_the_larger_on_a_tie(m, match, tuned_m):
    found = INDEX.find(CARD, make_problem((m, 256, 512)))
    assert (found.match, found.tuned_m, found.measured) == (match, tuned_m, match == "exact")


def layer(m, config, time_us, cublaslt_us, **changes):
    made = entry(m, config, n=4096, k=4096, **changes.pop("kind", {}))
    return replace(made, time_us=time_us, vendor=replace(VENDOR, time_us=cublaslt_us), **changes)


def answers(entries, ms, **kind):
    found = [index_of(entries).find(CARD, make_problem((m, 4096, 4096), **kind)) for m in ms]
    return [(lookup.backend, lookup.tuned_m) for lookup in found]


@pytest.mark.parametrize(
    ("m", "backend", "tuned_m"),
    [
        (9, "kernel", 16),
        (17, "cublaslt", 16),  # a second row of tiles
        (48, "kernel", 64),
        (72, "cublaslt", 64),
        (2100, "cublaslt", 4096),  # a nearly empty last wave
        (4090, "kernel", 4096),
        (4097, "cublaslt", 4096),
    ],
)
def test_a_point_serves_another_m_only_where_its_tiles_and_waves_say_that_it_wins(m, backend, tuned_m):
    points = [layer(16, SKINNY, 9.5, 12.5), layer(64, Skinny(64, 64), 10, 11.6), layer(4096, LARGE, 200, 210)]
    assert answers(points, [m]) == [(backend, tuned_m)]


def test_a_wide_lead_pays_for_more_waves_and_one_from_back_to_back_timing_is_discounted():
    assert answers([layer(4096, LARGE, 200, 900)], [2048, 8192]) == [("kernel", 4096)] * 2
    close = layer(16, SKINNY, 5.3, 5.9)
    assert answers([close], [12]) + answers([replace(close, interleaved=True)], [12]) == [
        ("cublaslt", 16),
        ("kernel", 16),
    ]


def test_a_kernel_that_cublaslt_cannot_replace_still_serves_its_neighbours():
    kind = {"epilogue": "silu"}
    fused = layer(64, SKINNY, 10, 11, kind=kind)
    fused = replace(fused, vendor=replace(fused.vendor, pick=replace(VENDOR.pick, separate_pass=True)))
    assert answers([fused], [72, 129], **kind) == [("kernel", 64), (None, None)]


def test_a_packed_weight_gets_the_kernel_that_should_be_fastest_at_any_m():
    kind = {"weights": "int4"}
    points = [layer(16, SKINNY, 4.7, 12.5, kind=kind), layer(4096, Wgmma(256, 128, swap=1), 191, 207, kind=kind)]
    assert answers(points, [1, 100, 300, 10**6], **kind) == [("kernel", m) for m in (16, 16, 4096, 4096)]


def test_an_interval_serves_all_of_its_ms_as_measured_but_yields_to_a_point():
    table = [
        layer(16, SKINNY, 9.5, 12.5, span=(1, 40)),
        layer(500, LARGE, 41, 40, span=(41, 500), backend="cublaslt"),
        layer(20, SKINNY, 9, 12.5),
    ]
    found = [index_of(table).find(CARD, make_problem((m, 4096, 4096))) for m in (1, 16, 20, 40, 41, 501, 1001)]
    assert [(x.match, x.backend, x.tuned_m, x.measured) for x in found] == [
        ("nearest", "kernel", 16, True),
        ("exact", "kernel", 16, True),
        ("exact", "kernel", 20, True),
        ("nearest", "kernel", 16, True),
        ("nearest", "cublaslt", 500, True),
        ("nearest", "cublaslt", 500, False),
        ("miss", None, None, False),
    ]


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
