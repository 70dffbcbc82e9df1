from dataclasses import replace

import pytest

from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._core.summation import Arithmetic
from tuner._inspect.explain.bits import Summed, agreement
from tuner._kernels.families import Gemv, Mma, Skinny, Wgmma

PROBED = Arithmetic("mma.sync bf16", 24, 26, "toward zero", 16, True, True)


def summed(config, arch="90", arithmetic=None, **kind):
    problem = make_problem((16, 256, 4096), **kind)
    return Summed(typical_gpu(arch), problem, config.summation(problem), arithmetic)


@pytest.mark.parametrize(
    ("first", "second", "kind", "matches"),
    [
        (Wgmma(128, 256), Skinny(16, 64), {}, True),
        (Skinny(16, 64, 128, split=2), Skinny(8, 32, 256, split=2), {}, True),
        (Skinny(16, 64, 128, split=3), Skinny(16, 64, 256, split=3), {}, False),
        (Wgmma(128, 256), Skinny(16, 64, split=2), {}, False),
        (Wgmma(128, 256), Mma(64, 64), {}, False),
        (Wgmma(128, 256, split_k="even"), Wgmma(128, 256, split_k="even"), {}, False),
        (Gemv(16, 16), Mma(64, 64), {}, False),
        (Gemv(16, 16), Gemv(8, 32), {}, True),
        (Wgmma(128, 128, 128), Wgmma(128, 128, 256), {"dtype": "e4m3"}, True),
        (Wgmma(128, 128, 128), Wgmma(128, 128, 64), {"dtype": "e4m3"}, False),
        (Wgmma(128, 128, 128), Wgmma(128, 128, 192), {"dtype": "e4m3"}, False),
        (Wgmma(128, 128, 128, split_k="stream"), Gemv(16, 16), {"dtype": "int8"}, True),
    ],
)
def test_bits_match_only_where_the_sums_are_made_alike(first, second, kind, matches):
    assert agreement(summed(first, **kind), summed(second, **kind)).matches is matches


@pytest.mark.parametrize(
    ("theirs", "matches"), [(None, None), (PROBED, True), (replace(PROBED, aligned_bits=25), False)]
)
def test_two_architectures_are_judged_by_their_probes(theirs, matches):
    assert agreement(summed(Mma(64, 64), "90", PROBED), summed(Mma(64, 64), "80", theirs)).matches is matches
