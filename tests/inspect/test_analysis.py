import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store.records import kernel, trial
from tests.support import build_all
from tests.varieties import VARIETIES, varied
from tuner._core.hardware import typical_gpu
from tuner._core.kernel import Resources, Variant
from tuner._core.problem import make_problem
from tuner._inspect.explain.knobs import knob_effects
from tuner._inspect.explain.machine_code import count_instructions, disassemble
from tuner._inspect.explain.occupancy import occupancy
from tuner._inspect.explain.path import find_path
from tuner._inspect.explain.roofline import roofline
from tuner._kernels.families import Mma, Simt, Wgmma
from tuner._kernels.families.repack import repack_for

HOPPER = typical_gpu("sm_90a")


@pytest.mark.parametrize(
    ("kind", "arch", "tensor_cores", "words", "nearest"),
    [
        ({}, "90", True, "A's rows are 202 bytes.*copied", "33x48x104 bf16 nt"),
        ({"layout": "tn"}, "80", True, "A's rows are 66 bytes.*narrow loads", "40x48x101 bf16 tn"),
        ({"dtype": "int8", "layout": "nn"}, "80", True, "B is transposed", "33x48x112 int8 nt"),
        ({"dtype": "fp32"}, "90", False, "CUDA cores", "33x48x104 tf32 nt"),
        ({"dtype": "e4m3"}, "80", False, "needs sm_89", "None"),
    ],
)
def test_the_path_names_what_is_in_the_way_and_the_padded_shape(kind, arch, tensor_cores, words, nearest):
    path = find_path(make_problem((33, 47, 101), **kind), typical_gpu(arch))
    assert (path.tensor_cores, str(path.nearest)) == (tensor_cores, nearest)
    assert re.search(words, " ".join(path.obstacles))


@given(st.sampled_from(list(VARIETIES)), st.tuples(*[st.integers(1, 300)] * 3))
def test_the_nearest_problem_has_nothing_in_its_way(name, shape):
    problem = varied(name, shape)
    nearest = find_path(problem, HOPPER).nearest or problem
    assert (find_path(nearest, HOPPER), repack_for(nearest).operands) == ((True, [], None), "")


@pytest.mark.parametrize(
    ("arch", "dtype", "published"),
    [("80", "bf16", 312), ("80", "int8", 624), ("80", "tf32", 156), ("80", "fp32", 19.5)],
)
def test_peaks_match_the_datasheet(arch, dtype, published):
    roof = roofline(make_problem((4096,) * 3, dtype), typical_gpu(arch))
    assert (roof.peak_tflops, roof.bound) == (pytest.approx(published, rel=0.01), "arithmetic")


@pytest.mark.parametrize(
    ("name", "arch", "sms", "mhz", "dtype", "published"),
    [
        ("NVIDIA H20", "sm_90a", 78, 1830, "bf16", 148),
        ("NVIDIA H200", "sm_90a", 132, 1830, "e4m3", 1979),
        ("NVIDIA GeForce RTX 4090", "sm_89", 128, 2520, "bf16", 165.2),
        ("NVIDIA GeForce RTX 4090", "sm_89", 128, 2520, "int8", 660.6),
        ("NVIDIA GeForce RTX 4090", "sm_89", 128, 2520, "e4m3", 330.3),
        ("NVIDIA GeForce RTX 3090", "sm_86", 82, 1695, "bf16", 71.2),
        ("NVIDIA GeForce RTX 5090", "sm_120", 170, 2407, "int8", 838),
        ("NVIDIA L40", "sm_89", 142, 2490, "bf16", None),
        ("NVIDIA A10G", "sm_86", 80, 1710, "bf16", None),
        ("NVIDIA H20 Next", "sm_100", 78, 1830, "bf16", None),
    ],
)
def test_a_peak_is_that_models_own_or_is_not_shown(name, arch, sms, mhz, dtype, published):
    roof = roofline(
        make_problem((4096,) * 3, dtype), replace(HOPPER, name=name, arch=arch, sm_count=sms, clock_mhz=mhz)
    )
    assert (roof and roof.peak_tflops) == (published and pytest.approx(published, rel=0.015))


def test_decoding_is_bound_by_its_bytes():
    roof = roofline(make_problem((1, 1000, 1000)), HOPPER)
    assert (roof.bound, roof.least_us) == ("memory", pytest.approx(2_004_000 / 3352e3))
    assert roofline(make_problem((1, 1, 1)), replace(HOPPER, arch="sm_130")) is None


@pytest.mark.parametrize(
    ("resources", "resident", "limiter"),
    [
        (Resources(128, 1024, 0), 4, "registers"),
        (Resources(32, 100_000, 0), 2, "shared memory"),
        (Resources(24, 0, 0), 16, "threads"),
    ],
)
def test_occupancy_names_its_limiter(resources, resident, limiter):
    fit = occupancy(replace(kernel(), resources=resources), make_problem((48, 64, 64)), HOPPER)
    assert (fit.resident_blocks, fit.limiters, fit.tiles, fit.wasted_area) == (resident, [limiter], 4, 0.25)


@pytest.mark.parametrize(
    ("config", "dtype", "present"),
    [
        (Wgmma(64, 64, split_k="even"), "bf16", {"HGMMA", "TMA loads", "TMA stores"}),
        (Wgmma(64, 64, 128, store_buffers=0), "int8", {"HGMMA", "TMA loads"}),
        (Mma(32, 32, 32, 16, 16), "bf16", {"HMMA", "128-bit global loads"}),
        (Simt(32, 16, 8, 4, 4), "fp32", {"FFMA", "128-bit global loads"}),
    ],
)
def test_the_machine_code_shows_what_each_family_uses(config, dtype, present):
    (built,) = build_all([config], make_problem((256, 256, 256), dtype), HOPPER)
    counts = count_instructions(disassemble(built.cubin))
    assert {kind for kind, count in counts.items() if count} == present | {"all"}


def test_a_knobs_effect_is_taken_from_the_trials():
    def variant(stages, raster):
        return Variant("mma", (("stages", stages), ("raster", raster), ("bm", 64)), "")

    times = {(4, 8): 10, (2, 8): 15, (3, 8): 12, (4, 16): 10.1, (2, 1): 11.5}
    trials = [replace(trial(), variant=variant(*knobs), time_us=time_us) for knobs, time_us in times.items()]
    assert knob_effects(variant(4, 8), trials) == [
        ("stages", 4, 2, pytest.approx(1.15), pytest.approx(1.35), 2),
        ("raster", 8, 16, pytest.approx(1.01), pytest.approx((1.01 + 11.5 / 15) / 2), 2),
    ]
