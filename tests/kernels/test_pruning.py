from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import KNOBS, edited_templates
from tests.varieties import SERVING, varied
from tuner._core.formats import LAYOUTS
from tuner._core.hardware import ARCHITECTURES, Target, typical_gpu
from tuner._core.problem import make_problem
from tuner._core.results import Status
from tuner._kernels.builder import Builder
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import FAMILIES, Mma, Skinny, Wgmma
from tuner._kernels.pruning import reject_config, survey
from tuner._kernels.space import Grid
from tuner._tuning.options import Options, Recipe

HOPPER = Target(typical_gpu("sm_90a"))
SQUARE = make_problem((512, 512, 512))
MMA = Mma(128, 128, 32, 64, 64, 3, 1, "xor", 8, 255)
WGMMA = Wgmma(128, 128, 64, 4, 1, "128B", 8, 1, 1, 2)

sizes = st.integers(1, 40) | st.integers(1, 5000).map(lambda x: 8 * x) | st.integers(1, 10**6)
problems = st.builds(make_problem, st.tuples(sizes, sizes, sizes), st.just("bf16"), st.sampled_from(list(LAYOUTS)))
gpus = st.sampled_from(ARCHITECTURES).map(typical_gpu)


@st.composite
def grids(draw):
    family = draw(st.sampled_from(list(FAMILIES)))
    values = {
        knob: draw(
            st.lists(
                st.sampled_from(KNOBS[family].get(knob, domain[:1])) | st.sampled_from(domain),
                min_size=1,
                max_size=2,
                unique=True,
            )
        )
        for knob, domain in FAMILIES[family].domains.items()
    }
    return Grid(family, values)


@given(grids(), problems, gpus, st.none() | st.integers(1, 300), st.none() | st.integers(1, 300_000))
def test_every_point_is_kept_within_the_limits_or_counted_under_a_reason(grid, problem, gpu, registers, shared_bytes):
    found = survey([grid], problem, Target(gpu, registers, shared_bytes))
    assert len(found.candidates) + found.pruned.total() == grid.size
    for config, estimate_us in found.candidates:
        footprint = config.footprint(problem)
        assert footprint.threads <= 1024
        assert footprint.registers <= (registers or 255)
        assert footprint.shared_bytes <= min(shared_bytes or 10**9, gpu.shared_bytes_per_block)
        assert estimate_us > 0


@settings(max_examples=20)
@given(problems, gpus)
def test_the_built_in_space_has_a_kernel_for_any_problem(problem, gpu):
    assert survey(Recipe(Options(families=["mma", "simt"])).space, problem, Target(gpu)).candidates


@pytest.mark.parametrize("name", SERVING)
def test_the_built_in_space_has_a_kernel_for_each_kind_of_weight(name):
    problem = varied(name, (2000, 1, 1))
    assert survey(Recipe(Options()).space, problem, Target(typical_gpu("90"))).candidates


@pytest.mark.parametrize(
    ("config", "problem", "target", "reason"),
    [
        (replace(MMA, bk=256, stages=4), SQUARE, HOPPER, "shared_memory"),
        (MMA, SQUARE, replace(HOPPER, max_shared_bytes=49151), "shared_memory"),
        (MMA, SQUARE, replace(HOPPER, max_shared_bytes=49152), None),
        (replace(MMA, warp_m=16, warp_n=16), SQUARE, HOPPER, "threads"),
        (replace(MMA, max_registers=128), SQUARE, HOPPER, "estimated_registers"),
        (replace(WGMMA, bm=256, bn=256), SQUARE, HOPPER, "estimated_registers"),
        (replace(WGMMA, bm=192, bn=208), SQUARE, HOPPER, "estimated_registers"),
        (replace(WGMMA, bn=256), SQUARE, replace(HOPPER, max_registers=200), "estimated_registers"),
        (replace(MMA, bm=96), SQUARE, HOPPER, "divisibility"),
        (replace(WGMMA, bn=96), make_problem((512, 512, 512), layout="nn"), HOPPER, None),
        (replace(WGMMA, bm=40, swap=1), make_problem((512, 512, 512), layout="tn"), HOPPER, "divisibility"),
        (replace(WGMMA, bm=40, swap=1), SQUARE, HOPPER, None),
        (replace(WGMMA, cluster_m=4, cluster_n=4), SQUARE, HOPPER, "divisibility"),
        (replace(WGMMA, overlap="pingpong", split_k="even"), SQUARE, HOPPER, "divisibility"),
        (replace(WGMMA, bm=256, bn=192, stages=3, overlap="defer"), SQUARE, HOPPER, "estimated_registers"),
        (Skinny(8, 64, 64, 3, "128B", 1, 0), make_problem((8, 512, 512), layout="tt"), HOPPER, "divisibility"),
        (replace(WGMMA, bn=256, overlap="defer"), SQUARE, HOPPER, None),
        (replace(WGMMA, bn=256, overlap="defer"), make_problem((512, 511, 512)), HOPPER, "estimated_registers"),
        (WGMMA, make_problem((511, 511, 511)), HOPPER, None),
        (WGMMA, make_problem((65536, 512, 65535)), HOPPER, "workspace"),
        (WGMMA, make_problem((65536, 512, 65536)), HOPPER, None),
        (replace(WGMMA, store_buffers=0), make_problem((511, 511, 512)), HOPPER, None),
    ],
)
def test_reasons_before_compiling(config, problem, target, reason):
    assert reject_config(config, problem, target) == reason


@pytest.mark.parametrize(
    ("family", "shape", "arch", "reason"),
    [
        ("wgmma", (8, 8, 8), "100", "architecture"),
        ("gemv", (8, 8, 9), "90", "alignment"),
        ("gemv", (33, 8, 8), "80", "problem_shape"),
        ("skinny", (4096, 4096, 8), "90", "problem_shape"),
    ],
)
def test_a_whole_family_can_be_unsuited(family, shape, arch, reason):
    grid = Grid(family, KNOBS[family])
    assert survey([grid], make_problem(shape), Target(typical_gpu(arch))) == ([], {reason: grid.size})


def test_a_large_space_keeps_the_tilings_that_fill_the_sms():
    """132 tiles of 128 x 208 make one full wave, where a smaller tile needs a second."""
    space = Recipe(Options(families=["wgmma"])).space
    found = survey(space, make_problem((12 * 128, 11 * 208, 8192)), HOPPER)
    assert len(found.candidates) + found.pruned.total() == sum(grid.size for grid in space)
    assert found.pruned["wave_efficiency"] > len(found.candidates)
    tiles = {(config.bm, config.bn) for config, _ in found.candidates if config.split_k == "none"}
    assert (128, 208) in tiles
    assert (128, 192) not in tiles


@pytest.mark.parametrize(
    ("m", "dtype", "arch", "mappings"),
    [
        (4096, "bf16", "90", {"wgmma", "wgmma after dequantising", "mma"}),
        (16, "int8", "90", {"wgmma", "skinny", "qgemv", "qgemv in parts"}),
        (16, "fp16", "80", {"mma", "qgemv"}),
        (4096, "int8", "80", {"qgemv", "qgemv in parts"}),
    ],
)
def test_every_mapping_of_a_quantised_weight_is_offered(m, dtype, arch, mappings):
    problem = make_problem((m, 4096, 4096), dtype, weights="int4")
    found = survey(Recipe(Options()).space, problem, Target(typical_gpu(arch)))
    assert {candidate.config.mapping(problem) for candidate in found.candidates} == mappings


def test_tile_orders_that_come_to_the_same_thing_are_tried_once():
    grid = Grid("mma", {knob: [value] for knob, value in MMA.knobs} | {"raster": [2, 4, 8]})
    found = survey([grid], SQUARE, HOPPER)
    assert [candidate.config.raster for candidate in found.candidates] == [2, 4]
    assert found.pruned == {"duplicate": 1}


@pytest.mark.parametrize(
    ("config", "target", "reason"),
    [
        (MMA, replace(HOPPER, max_registers=210), "registers"),
        (Mma(32, 32, 256, 16, 16, 4, 1, "xor", 8, 40), HOPPER, "spills"),
        (Mma(256, 128, 64, 64, 32, 3, 2, "xor", 8, 255), HOPPER, "occupancy"),
    ],
)
def test_reasons_from_a_real_compile(config, target, reason):
    assert reject_config(config, SQUARE, target) is None
    trial = Builder(Templates(), target).build(config, SQUARE)
    assert (trial.status, trial.detail) == (Status.PRUNED, reason)


def test_wgmma_that_ptxas_has_to_mend_is_pruned(tmp_path):
    templates = Templates(edited_templates(tmp_path, "  wgmma_wait<0>();\n", "", "wgmma.cu.j2"))
    assert Builder(templates, HOPPER).build(WGMMA, SQUARE).detail == "serialised_wgmma"
