"""Real compiles. Each template also asserts that Python's figure for its shared memory is right."""

from dataclasses import replace

import pytest

from tests.support import RARE_OPTIONS, build_all, sample_configs
from tests.varieties import EVERY_KIND, RARE_VARIETIES, VARIETIES, varied
from tuner._core.formats import LAYOUTS
from tuner._core.hardware import ARCHITECTURES, typical_gpu
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported
from tuner._kernels.families import FAMILIES, Gemv, Mma, Qgemv, Simt, Skinny, Wgmma
from tuner._measure.elementwise import compile_pass, library_parts
from tuner._measure.harness import compile_harness

HOPPER = typical_gpu("sm_90a")
CHANGES = {
    Mma(64, 64, 32, 32, 32, 3, 1, "xor", 8, 255): {
        "bm": [128], "bn": [128], "bk": [64], "warp_m": [16], "warp_n": [16], "stages": [4], "unroll": [2],
        "swizzle": ["pad", "none"], "raster": [4], "max_registers": [96],
    },
    Wgmma(128, 64, 64, 4, 1, "128B", 8, 1, 1, 2): {
        "bm": [64], "bn": [48], "bk": [128], "stages": [3], "unroll": [2], "swizzle": ["64B", "32B"], "raster": [4],
        "cluster_m": [2], "cluster_n": [2], "store_buffers": [0, 4], "swap": [1],
        "overlap": ["defer", "twin", "pingpong"],
        "split_k": ["even", "stream"], "align": [64], "evict_first": ["a", "b"],
    },
    Skinny(16, 64, 64, 4, "128B", 1, 0): {
        "bm": [8], "bn": [40], "bk": [128], "stages": [3], "swizzle": ["64B"], "split": [2], "evict_first": [1],
        "swap": [0], "multicast": [2], "teams": [2],
    },
    Qgemv(8, 16, 128, 4, 0): {"bm": [16], "bn": [32], "bk": [256], "warps": [8], "evict_first": [1], "parts": [2]},
    Gemv(8, 16, 64, 4, 0): {"bm": [16], "bn": [8], "bk": [128], "warps": [8], "evict_first": [1]},
    Simt(64, 32, 8, 4, 8): {
        "bm": [32], "bn": [64], "bk": [16], "thread_m": [8], "thread_n": [4], "raster": [4], "max_registers": [96],
    },
}  # fmt: skip


@pytest.mark.parametrize("base", CHANGES, ids=lambda config: config.family)
def test_every_knob_changes_the_machine_code(base):
    assert set(CHANGES[base]) == set(base.domains) - {*RARE_OPTIONS, "norm_pass"}
    assert set(base.domains) == set(dict(base.knobs))
    configs = [base, *(replace(base, **{knob: value}) for knob, values in CHANGES[base].items() for value in values)]
    problem = varied("int4 by int8", (8, 512, 512)) if base.family == "qgemv" else make_problem((512, 512, 520))
    kernels = build_all(configs, problem, HOPPER)
    assert len({kernel.cubin for kernel in kernels}) == len(configs)


@pytest.mark.parametrize("name", ["normed", "normed int4"])
def test_skinny_can_leave_the_norm_to_a_pass(name):
    kernels = build_all([Skinny(16, 64, norm_pass=x) for x in (0, 1)], varied(name, (16, 512, 512)), HOPPER)
    assert [[step.entry for step in x.plan.steps] for x in kernels] == [["gemm"], ["normalise", "gemm"]]


@pytest.mark.parametrize(("option", "name"), [(x, name) for x, names in RARE_VARIETIES.items() for name in names])
def test_each_rare_option_compiles_for_the_varieties_that_it_takes(option, name):
    problem = varied(name, (200, 400, 1040))
    assert build_all(sample_configs("wgmma", problem, HOPPER, 2, **RARE_OPTIONS[option]), problem, HOPPER)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(520, 1000, 328), (521, 1001, 329)])
@pytest.mark.parametrize("family", ["mma", "wgmma", "skinny"])
def test_sampled_configs_compile_in_every_layout(family, shape, layout):
    problem = make_problem(shape, "fp16" if layout[0] == "t" else "bf16", layout)
    assert build_all(sample_configs(family, problem, HOPPER, 3), problem, HOPPER)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_every_variety_compiles_in_each_family_that_takes_it(name):
    problem = varied(name, (24, 400, 400))
    configs = [config for family in FAMILIES for config in sample_configs(family, problem, HOPPER, 1)]
    assert build_all(configs, problem, HOPPER)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_has_a_kernel_for_each_type_that_it_supports(arch):
    gpu, built = typical_gpu(arch), 0
    for name in ("fp8 blocks gated", "int8 rows", "tf32", "fp32 batch", "everything"):
        if not why_unsupported(problem := varied(name, (40, 128, 256)), gpu):
            small = (
                Mma(32, 32, 128 // problem.element_bytes, 16, 16)
                if not Mma.reject_family(problem, gpu)
                else Simt(32, 16, 8, 4, 4)
            )
            assert small.reject_family(problem, gpu) is None
            built += len(build_all([small], problem, gpu))
    assert built == {"sm_75": 2, "sm_80": 4, "sm_86": 4, "sm_87": 4}.get(arch, 5)
    assert compile_harness(gpu)


@pytest.mark.parametrize("name", VARIETIES)
def test_the_baselines_pass_compiles_for_whatever_cublaslt_leaves(name):
    problem = varied(name, (24, 400, 400))
    parts = [part for part in library_parts(problem) if part != problem]
    assert all(compile_pass(problem, part, HOPPER)[0].startswith(b"\x7fELF") for part in parts)
    assert parts or not problem.epilogue.endswith(("silu", "gated_gelu", "gelu_erf"))


@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
@pytest.mark.parametrize("shape", [(64, 68, 72), (33, 47, 66)])
def test_mma_compiles_for_every_architecture_and_load_width(arch, shape):
    config = Mma(32, 32, 32, 16, 16, 3, 1, "xor", 8, 128)
    (kernel,) = build_all([config], make_problem(shape, layout="nn"), typical_gpu(arch))
    assert kernel.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
def test_gemv_compiles_for_every_architecture(arch):
    (kernel,) = build_all([Gemv(16, 24, 64, 4)], make_problem((9, 47, 72), "fp16"), typical_gpu(arch))
    assert kernel.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
def test_quantised_weights_compile_for_every_architecture_in_each_mapping(arch):
    gpu, direct = typical_gpu(arch), Qgemv(8, 16, 128, 4)
    names = "int4", "int8 weights fp16", "fp8 weights", "mxfp4 fp16", "nvfp4"
    mappings = {name: [direct, Mma(32, 32, 64, 16, 16)] for name in names}
    mappings |= {"int4 by int8": [direct, replace(direct, parts=2)], "int4 by fp8": [direct]}
    for name, configs in mappings.items():
        problem = varied(name, (8, 40, 256))
        assert why_unsupported(problem, gpu) or len(build_all(configs, problem, gpu)) == len(configs)


@pytest.mark.parametrize(("bm", "bn"), [(128, 256), (256, 192), (192, 192), (384, 112)])
def test_a_block_starts_with_the_registers_that_its_warpgroups_will_claim(bm, bn):
    """ptxas accepts budgets that add up to more, and such a kernel waits for ever."""
    config, problem = Wgmma(bm, bn, 64, 3, 1, "128B", 8, 1, 1, 1), make_problem((4096, 4096, 4096))
    (kernel,) = build_all([config], problem, HOPPER)
    constants = config.constants(problem)
    claimed = constants["producer_registers"] + constants["consumers"] * constants["consumer_registers"]
    assert 0 < claimed <= kernel.resources.registers * (constants["consumers"] + 1)
