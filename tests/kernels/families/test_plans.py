"""Whatever passes the first pruning must have a plan that the driver will accept."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import sample_configs
from tests.varieties import EVERY_KIND, varied
from tuner._core.formats import ELEMENT_BYTES, LAYOUTS
from tuner._core.hardware import typical_gpu
from tuner._core.kernel import dense_symbols
from tuner._core.packing import HEADER_BYTES
from tuner._core.plan import Plan, TensorMap, evaluate, mentions
from tuner._core.problem import make_problem
from tuner._kernels.families import FAMILIES, Mma, Skinny, Wgmma

GPU = typical_gpu("sm_90a")
ADDRESSES = {"a": 1 << 40, "b": 2 << 40, "c": 3 << 40, "workspace": 4 << 40}


def gemm_step(plan):
    return next(step for step in plan.steps if step.entry == "gemm")


@st.composite
def cases(draw):
    unit, limits = draw(st.sampled_from([1, 16])), (draw(st.sampled_from([32, 1024, 9000])), 9000, 9000)
    shape = draw(st.tuples(*(st.integers(1, limit // unit).map(lambda x: x * unit) for limit in limits)))
    plain = st.builds(make_problem, st.just(shape), st.sampled_from(["bf16", "fp16"]), st.sampled_from(list(LAYOUTS)))
    problem = draw(plain | st.builds(varied, st.sampled_from(list(EVERY_KIND)), st.just(shape)))
    family = draw(st.sampled_from([name for name, kind in FAMILIES.items() if not kind.reject_family(problem, GPU)]))
    (config,) = sample_configs(family, problem, GPU, 1)
    return config, problem, dense_symbols(problem, draw(st.integers(8, 200))) | ADDRESSES


@given(cases())
def test_a_plan_admits_the_problem_that_it_was_made_for(case):
    config, problem, symbols = case
    assert config.plan(problem, GPU).unmet(symbols) is None


@pytest.mark.parametrize("name", EVERY_KIND)
def test_every_family_that_takes_a_problem_is_given_all_of_its_buffers(name):
    problem = varied(name, (8, 256, 512))
    for config in (config for family in FAMILIES for config in sample_configs(family, problem, GPU, 1)):
        values = [getattr(x, "value", 0) for step in config.plan(problem, GPU).steps for x in step.arguments]
        assert set(problem.extra_bytes) <= set(values), config


@given(cases())
def test_a_plan_survives_json(case):
    plan = case[0].plan(case[1], GPU)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


@given(cases(), st.sampled_from(list(ADDRESSES)))
def test_an_argument_moves_with_an_address_or_not_at_all(case, name):
    config, problem, symbols = case
    moved = symbols | {name: symbols[name] + 768}
    for step in config.plan(problem, GPU).steps:
        for expr in (x.address if isinstance(x, TensorMap) else x.value for x in step.arguments):
            assert evaluate(expr, moved) - evaluate(expr, symbols) == 768 * mentions(expr, name)


@given(cases())
def test_the_grid_is_whole_clusters_and_covers_the_output(case):
    config, problem, symbols = case
    step = gemm_step(config.plan(problem, GPU))
    blocks = evaluate(step.grid[0], symbols)
    assert blocks % step.cluster[0] == 0
    assert step.cluster[0] <= 8
    if isinstance(config, Wgmma):
        assert 0 < blocks <= symbols["cluster_sms"]
    else:
        assert evaluate(step.grid[1], symbols) == problem.batch
        tiles = len(range(0, problem.m, config.bm)) * len(range(0, problem.n, config.bn))
        needed = tiles * getattr(config, "split", 1)
        assert needed <= blocks <= needed * getattr(config, "multicast", 1)


@settings(max_examples=500)
@given(cases())
def test_tensor_maps_keep_the_drivers_rules_and_cover_an_operand_or_a_copy_in_workspace(case):
    config, problem, symbols = case
    plan = config.plan(problem, GPU)
    maps = [x for x in gemm_step(plan).arguments if isinstance(x, TensorMap)]
    assert bool(maps) == (config.family in ("wgmma", "skinny"))
    copies, names, sizes = [], ["a", "b", "c"], list(problem.operand_bytes)
    if problem.is_packed and maps and config.swap:
        side_at = problem.packing.side_at
        symbols |= {"codes": symbols["b"] + HEADER_BYTES, "side": symbols["b"] + side_at}
        names[1:2], sizes[1:2] = ["codes", "side"], [side_at - HEADER_BYTES, problem.packing.factors_at - side_at]
        if problem.is_bf12:  # its side table is read through a pointer
            assert symbols["side"] in [evaluate(x.value, symbols) for x in gemm_step(plan).arguments if x not in maps]
            del names[2], sizes[2]
    for operand, size, tensor_map in zip(names, sizes, maps, strict=False):
        width, address = ELEMENT_BYTES[tensor_map.dtype], evaluate(tensor_map.address, symbols)
        box, strides, (columns, *outer) = (
            [evaluate(x, symbols) for x in part] for part in (tensor_map.box, tensor_map.stride_bytes, tensor_map.shape)
        )
        assert width * box[0] == tensor_map.swizzle_bytes or (operand == "side" and width * box[0] % 16 == 0)
        assert all(0 < side <= 256 for side in box)
        assert math.gcd(address, *strides) % 16 == 0
        stride, rows = width * columns, math.prod(outer)
        assert stride + sum((side - 1) * step for side, step in zip(outer, strides, strict=True)) == stride * rows
        if address == symbols[operand]:
            assert stride * rows == size
        else:
            assert stride * rows >= size
            copies.append((address, address + stride * rows))
    ends = [0, *(end - symbols["workspace"] for copy in sorted(copies) for end in copy)]
    assert sorted([*ends, size := evaluate(plan.workspace_bytes, symbols)]) == [*ends, size]


def test_a_copied_operand_may_lie_anywhere():
    problem = make_problem((64, 63, 64), layout="nn")
    plan, symbols = Wgmma(128, 64).plan(problem, GPU), dense_symbols(problem, 132) | ADDRESSES
    assert [step.entry for step in plan.steps] == ["repack", "gemm"]
    assert plan.unmet(symbols | {"b": 2, "ldb": 77}) is None
    assert plan.unmet(symbols | {"a": 2}) is not None


@pytest.mark.parametrize(
    "change",
    [{"a": 8}, {"b": 2}, {"c": 1}, {"lda": 68}, {"ldb": 56}, {"ldc": 65}, {"m": 0}, {"k": 2**31}, {"batch": 2}],
)
@pytest.mark.parametrize(
    "config", [Mma(64, 64, 32, 32, 32, 3, 1, "xor", 8, 128), Wgmma(128, 64, 64, 4, 1, "128B", 8, 1, 1, 2)]
)
def test_a_plan_refuses_operands_that_would_break_its_kernel(config, change):
    problem = make_problem((64, 64, 64))
    assert config.plan(problem, GPU).unmet(dense_symbols(problem, 132) | ADDRESSES | change) is not None


def test_dependent_launch_is_asked_for_only_where_the_kernel_waits():
    config, problem = Mma(64, 64, 32, 32, 32, 3, 1, "xor", 8, 128), make_problem((64, 64, 64))
    asked = {arch: config.plan(problem, typical_gpu(arch)).steps[0].dependent_launch for arch in ("89", "90", "120")}
    assert asked == {"89": False, "90": True, "120": True}


@pytest.mark.parametrize(
    ("config", "dtype", "entries"),
    [
        (Skinny(16, 64, split=2), "bf16", ["gemm"]),
        (Skinny(16, 64, split=2), "fp16", ["normalise", "gemm"]),
        (Skinny(128, 64), "bf16", ["normalise", "gemm"]),
        (Wgmma(64, 64, split_k="even"), "bf16", ["normalise", "gemm", "reduce"]),
    ],
)
def test_a_norm_is_done_once_in_the_kernel_or_ahead_of_it(config, dtype, entries):
    problem = make_problem((16, 256, 512), dtype, prologue="rms_norm")
    plan, symbols = config.plan(problem, GPU), dense_symbols(problem, 132) | ADDRESSES
    assert [step.entry for step in plan.steps] == entries
    assert (gemm_step(plan).arguments[0].address == "a") == (entries == ["gemm"])
    assert plan.unmet(symbols | {"lda": 520}) is None
    assert all(plan.unmet(symbols | change) for change in ({"a": 8}, {"lda": 516}, {"norm_weight": 8}))
