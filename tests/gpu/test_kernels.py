import subprocess
import sys
from shutil import which

import pytest

from tests.support import RARE_OPTIONS, ROOT, build_all, sample_configs
from tests.varieties import RARE_VARIETIES, varied
from tuner._core.errors import UnsupportedError
from tuner._core.formats import LAYOUTS
from tuner._core.hardware import HOPPER
from tuner._core.kernel import ideal_symbols
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._kernels.families import Mma, Skinny, Wgmma
from tuner._measure.bench import Fault

pytestmark = pytest.mark.gpu

TWO_SETS = Protocol(max_operand_sets=2)
ALIGNED = [(8, 8, 8), (24, 1000, 328), (328, 136, 72), (1000, 2312, 1032), (16, 128, 320), (1024, 8200, 520)]
RAGGED = [
    (1, 1, 1),
    (2, 4, 3),
    (1, 4097, 64),
    (129, 1, 72),
    (33, 47, 1),
    (130, 250, 66),
    (132, 260, 100),
    (257, 129, 515),
]


def faults(bench, kernels, problem):
    bench.prepare(problem, TWO_SETS, 20)
    found = []
    for kernel in kernels:
        try:
            bench.screen(kernel)
        except Fault as fault:
            found.append(f"{problem} {kernel.variant.config}: {fault.status} {fault.detail}")
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_one_kernel_is_right_on_every_shape_that_its_plan_admits(bench, gpu, family, layout, dtype):
    first = make_problem(ALIGNED[0], dtype, layout)
    kernels = build_all(sample_configs(family, first, gpu, 12), first, gpu)
    assert len(kernels) >= 6
    for shape in [*ALIGNED, *RAGGED, (4104, 4104, 2056)]:
        problem = make_problem(shape, dtype, layout)
        symbols = ideal_symbols(problem, gpu.sm_count)
        admitted = [kernel for kernel in kernels if kernel.plan.unmet(symbols) is None]
        assert admitted == kernels or shape not in ALIGNED
        assert faults(bench, admitted, problem) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_are_right_whatever_the_alignment(bench, gpu, family, layout):
    for index, shape in enumerate(RAGGED):
        problem = make_problem(shape, ["bf16", "fp16"][index % 2], layout)
        kernels = build_all(sample_configs(family, problem, gpu, 8 if family == "mma" else 4), problem, gpu)
        assert kernels
        assert faults(bench, kernels, problem) == []


@pytest.mark.parametrize("shape", [(1, 1, 8), (21, 1001, 328), (333, 50, 64), (1000, 8201, 200)])
def test_odd_m_and_n_need_no_alignment_when_k_is_contiguous(bench, gpu, family, shape):
    problem = make_problem(shape)
    kernels = build_all(sample_configs(family, problem, gpu, 6), problem, gpu)
    assert kernels
    assert faults(bench, kernels, problem) == []


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", [(1, 1, 8), (3, 1001, 328), (32, 4100, 4104), (17, 50, 20000)])
def test_gemv_is_right(bench, gpu, shape, dtype):
    problem = make_problem(shape, dtype)
    kernels = build_all(sample_configs("gemv", problem, gpu, 8), problem, gpu)
    assert kernels
    assert faults(bench, kernels, problem) == []


@pytest.mark.parametrize("shape", [(256, 256, 65536), (1800, 2440, 1096), (1408, 1536, 64), (8, 8, 8)])
def test_k_shared_between_clusters_is_right(bench, gpu, shape):
    """Among these: tiles fewer than SMs, a short last wave, a full one, and fewer slices than sharers."""
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    problem = make_problem(shape, layout="tn")
    configs = [
        Wgmma(128, 128, cluster_m=cluster, cluster_n=cluster, swap=swap, overlap=overlap, split_k=split)
        for split in ("even", "stream")
        for cluster, swap, overlap in ((1, 0, "none"), (2, 0, "defer"), (1, 1, "defer"))
    ]
    kernels = build_all(configs, problem, gpu)
    assert len(kernels) == len(configs)
    assert faults(bench, kernels, problem) == []


@pytest.mark.parametrize(
    ("option", "name"),
    [(x, name) for x, names in RARE_VARIETIES.items() for name in names]
    + [(x, None) for x in ("tail", "twin", "cluster_k")],
)
def test_wgmmas_rare_options_are_right(bench, gpu, option, name):
    """The Ms are under one tile, just over a multiple of 16, and many tiles."""
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    problems = [varied(name, (m, 1200, 1040)) if name else make_problem((m, 1200, 1040)) for m in (20, 196, 4148)]
    kernels = build_all(sample_configs("wgmma", problems[1], gpu, 4, **RARE_OPTIONS[option]), problems[1], gpu)
    assert kernels
    assert [fault for problem in problems for fault in faults(bench, kernels, problem)] == []


def test_a_split_of_k_with_an_empty_share_is_right(bench, gpu):
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    problem = make_problem((16, 128, 320))
    configs = [Skinny(16, 64, bk, 3, "128B", split, 1) for bk in (64, 128, 256) for split in (4, 8)]
    kernels = build_all(configs, problem, gpu)
    assert len(kernels) == len(configs)
    assert faults(bench, kernels, problem) == []


@pytest.mark.parametrize(
    ("shape", "layout"), [((16896, 128256, 64), "nt"), ((64, 270336, 8192), "nn"), ((270336, 64, 8192), "nt")]
)
def test_a_matrix_of_over_two_billion_elements_is_right_to_its_last_row(bench, gpu, shape, layout):
    problem = make_problem(shape, layout=layout)
    assert max(problem.operand_bytes) // 2 > 2**31
    configs = [Mma(128, 128, 32, 64, 64, 3, 1, "xor", 8, 255)]
    if gpu.arch == HOPPER:
        configs += [Wgmma(128, 128, 64, 4, 1, "128B", 8, 2, 1, buffers) for buffers in (0, 2)]
        configs += [Skinny(64, 128, 64, 3, "128B", 2, 0)]
    kernels = build_all(configs, problem, gpu)
    assert len(kernels) == len(configs)
    try:
        assert faults(bench, kernels, problem) == []
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_cublaslt_is_asked_for_the_same_product(bench, layout, dtype):
    picks = bench.prepare(make_problem((136, 264, 520), dtype, layout), TWO_SETS, 20).picks
    assert 1e-4 < bench.screen(picks[0]).error < 3e-3


def run_against_numpy(*wrapper, options=()):
    command = [*wrapper, sys.executable, "-m", "tests.gpu.against_numpy", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "agree with NumPy" in done.stdout
    return done.stdout


@pytest.mark.parametrize("options", [[], ["--varied"], ["--serving"]], ids=["plain", "varied", "serving"])
def test_kernels_and_the_reference_agree_with_numpy(options):
    run_against_numpy(options=options)


@pytest.mark.skipif(not which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("options", [[], ["--varied"], ["--serving"]], ids=["plain", "varied", "serving"])
def test_memcheck_is_clean(options):
    # The bindings probe for symbols that the driver may lack, which would count as API errors.
    output = run_against_numpy(
        "compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--padding", "64", options=options
    )
    assert "ERROR SUMMARY: 0 errors" in output


@pytest.mark.skipif(not which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_racecheck_is_clean():
    output = run_against_numpy(
        "compute-sanitizer", "--tool", "racecheck", "--report-api-errors", "no", options=["--few"]
    )
    assert "RACECHECK SUMMARY: 0 hazards" in output, output
