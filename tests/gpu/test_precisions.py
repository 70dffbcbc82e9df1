"""Every type, scaling, epilogue and batch: our kernels, the baseline, and the checks themselves."""

import pytest

from tests.gpu.test_kernels import TWO_SETS, faults
from tests.support import build_all, edited_templates, sample_configs
from tests.varieties import EVERY_KIND, varied
from tuner._core.formats import LAYOUTS
from tuner._core.hardware import HOPPER
from tuner._core.kernel import ideal_symbols
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported
from tuner._kernels.families import FAMILIES, Mma, Simt, Wgmma

pytestmark = pytest.mark.gpu

# Each list's first shape is the one compiled for. The same kernels then run the others.
ALIGNED = [(24, 400, 400), (1, 16, 16), (1000, 2320, 1040), (328, 144, 4112)]
RAGGED = [(131, 251, 135), (1, 1, 1), (1025, 9, 2001)]


def supported(problem, gpu):
    if reason := why_unsupported(problem, gpu):
        pytest.skip(reason)
    return problem


def admits(kernel, problem, gpu):
    return kernel.plan.unmet(ideal_symbols(problem, gpu.sm_count)) is None


@pytest.mark.parametrize("shapes", [ALIGNED, RAGGED], ids=["aligned", "ragged"])
@pytest.mark.parametrize("name", EVERY_KIND)
def test_sampled_kernels_of_every_family_are_right(bench, gpu, name, shapes):
    first = supported(varied(name, shapes[0]), gpu)
    counts = {"wgmma": 7, "skinny": 3, "simt": 5} | ({"wgmma": 10, "skinny": 5} if first.stand_in != first else {})
    kernels = build_all([c for f in FAMILIES for c in sample_configs(f, first, gpu, counts.get(f, 2))], first, gpu)
    assert len(kernels) >= 2
    for problem in (varied(name, shape) for shape in shapes):
        admitted = [kernel for kernel in kernels if admits(kernel, problem, gpu)]
        assert admitted == kernels or problem != first
        assert faults(bench, admitted, problem) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_simt_is_right_in_every_layout_and_on_the_types_that_older_cards_give_it(bench, gpu, dtype, layout):
    for shape in ((200, 136, 72), (67, 35, 51)):
        problem = make_problem(shape, dtype, layout)
        (kernel,) = build_all([Simt(64, 64, 8, 8, 4)], problem, gpu)
        assert faults(bench, [kernel], problem) == []


@pytest.mark.parametrize(
    ("kind", "separate_pass"),
    [
        ({"dtype": "e4m3"}, False),
        ({"dtype": "e4m3", "fast_accum": True, "epilogue": "bias"}, False),
        ({"dtype": "e4m3", "scaling": "row"}, False),
        ({"dtype": "e4m3", "scaling": "block"}, False),
        ({"dtype": "e4m3", "out_dtype": "e4m3"}, False),
        ({"dtype": "int8"}, False),
        ({"dtype": "tf32", "layout": "nn"}, False),
        ({"dtype": "fp32", "epilogue": "relu"}, False),
        ({"epilogue": "alpha+beta+bias+gelu"}, False),
        ({"batch": 3, "out_dtype": "fp32"}, False),
        ({"dtype": "int8", "scaling": "row", "epilogue": "bias"}, True),
        ({"dtype": "e4m3", "epilogue": "silu", "out_dtype": "e5m2"}, True),
        ({"epilogue": "bias+gated_silu", "batch": 2}, True),
        ({"epilogue": "gated_gelu"}, True),
        ({"epilogue": "bias+gelu_erf"}, True),
        ({"out_dtype": "e4m3"}, True),
        ({"out_dtype": "fp16"}, True),
    ],
    ids=str,
)
def test_the_baseline_gives_the_same_result_and_fuses_what_it_can(bench, gpu, kind, separate_pass):
    if gpu.arch != HOPPER:
        pytest.skip("what cuBLASLt fuses depends on the card")
    problem = make_problem((272, 384, 512), **kind)
    first, *_ = bench.prepare(problem, TWO_SETS, 20).picks
    assert first.separate_pass == separate_pass
    assert bench.screen(first).error <= {"e4m3": 0.03, "e5m2": 0.06, "int32": 0}.get(problem.out_dtype, 4e-3)
    if problem.out_bytes == 1:
        assert bench.conversion_us(1, 1) > 0


DROPPED_STEP = "mma.cu.j2", "  await_previous_kernel();\n", "  await_previous_kernel();\n  feed.k_left -= 16;\n"
EPILOGUE, ACTIVATIONS = "common/epilogue/epilogue.cuh", "common/epilogue/activations.cuh"
MISTAKES = {
    **{f"a step of {name}": (name, *DROPPED_STEP) for name in ("fp8", "fp8 fast", "fp8 blocks", "int8", "tf32")},
    **{f"a step of {name}": (name, *DROPPED_STEP) for name in ("everything", "gated", "to fp8")},
    "a step of fp32": (
        "fp32",
        "simt.cu.j2",
        "  await_previous_kernel();\n",
        "  await_previous_kernel();\n  feed.k_left -= 4;\n",
    ),
    "fp32 rounded": ("fp32", "simt.cu.j2", "widen(vector.elements[i])", "widen(vector.elements[i] + 0x1000 & ~0x1FFF)"),
    "tf32 cut short": ("tf32", "common/ptx/mma.cuh", "cvt.rna.", "cvt.rz."),
    "one tensor scale twice": ("fp8", EPILOGUE, "or_one(extras.b_scale)", "or_one(extras.a_scale)"),
    "a neighbour's row scale": ("int8 rows", EPILOGUE, "a_scale[min(m,", "a_scale[min(m ^ 1,"),
    "a neighbour's block scale": (
        "fp8 blocks",
        "common/weights/block_scales.cuh",
        "* blocks + at",
        "* blocks + (at ^ 1)",
    ),
    "a neighbour's bias": ("everything", EPILOGUE, "bias[min(n,", "bias[min(n ^ 1,"),
    "no beta": ("everything", EPILOGUE, "fmaf(extras.beta", "fmaf(1.0f"),
    "another GELU": ("everything", ACTIVATIONS, "0.044715f", "0.0f"),
    "SiLU for a gated GELU": (
        "gated gelu",
        ACTIVATIONS,
        "damped(x, x * (SLOPE + SLOPE * 0.044715f * x * x))",
        "silu(x)",
    ),
    "the tanh form for erf": ("fp32 gelu erf", ACTIVATIONS, "x * (x < 0 ? tail : 1 - tail)", "gelu(x)"),
    "gate for up": ("gated", EPILOGUE, "n + N / 2, up_sum", "n + N / 2, sum"),
    "the maximum after scaling": ("to fp8", EPILOGUE, "fabsf(value))", "fabsf(value * out_factor))"),
    "one product's operands": ("batch", "common/ptx/mma.cuh", "grid_batch() * stride", "0 * stride"),
}


@pytest.mark.parametrize(("name", "file", "old", "new"), MISTAKES.values(), ids=MISTAKES)
def test_the_check_catches_a_kernel_that_is_wrong_on_purpose(bench, gpu, tmp_path, name, file, old, new):
    problem = supported(varied(name, (128, 256, 4096)), gpu)
    if "cvt.rz." in new and gpu.capability < 90:
        pytest.skip("that rounding needs sm_90")
    config = Simt(64, 64, 8, 8, 4) if problem.dtype == "fp32" else Mma(64, 64, 128 // problem.element_bytes)
    right, wrong = (build_all([config], problem, gpu, x)[0] for x in (None, edited_templates(tmp_path, old, new, file)))
    assert faults(bench, [right], problem) == []
    assert "wrong_result" in faults(bench, [wrong], problem)[0]


def test_fast_accumulation_does_not_pass_for_full_precision(bench, gpu):
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    full, fast = (make_problem((256, 256, 8192), "e4m3", out_dtype="fp32", fast_accum=fast) for fast in (False, True))
    kernels = build_all([Wgmma(128, 128, 128, store_buffers=0)], fast, gpu)
    assert faults(bench, kernels, fast) == []
    assert "wrong_result" in faults(bench, kernels, full)[0]
