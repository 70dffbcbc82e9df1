import itertools
import shutil

import pytest

from tests.entries import make_bundle
from tests.support import build_all, small_space, tune_json
from tuner._core.card import Card
from tuner._core.entry import Entry
from tuner._core.hardware import HOPPER
from tuner._core.problem import make_problem
from tuner._inspect.explain.bits import Summed, agreement
from tuner._kernels.families import Gemv, Mma, Skinny, Wgmma
from tuner.runtime import load

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_a_profile_shows_the_bank_conflicts_that_xor_removes(tmp_path):
    shares = {}
    for swizzle in ("none", "xor"):
        space = small_space(tmp_path / "space.toml", bm=64, bn=64, bk=64, warp_m=32, warp_n=32, swizzle=swizzle)
        problem = "--shape", "1024x1024x1024", "--db", tmp_path / swizzle
        tune_json("gemm", *problem, "--space", space)
        (found,) = tune_json("explain", *problem, "--profile")
        print(swizzle, found["profile"])
        assert None not in found["profile"].values()
        assert tune_json("explain", *problem) == [found]
        shares[swizzle] = found["profile"]["bank_conflicts"] / found["profile"]["shared_wavefronts"]
    assert (shares["none"] > 0.5, shares["xor"] < 0.05) == (True, True)


def test_the_probes_tell_the_short_fp8_accumulator_from_bf16s(database, gpu):
    found = tune_json("numerics", "--db", database)
    assert tune_json("numerics", "--gpu", gpu.name, "--db", database) == found
    bits = {row["instruction"]: (row["accumulator_bits"], row["rounding"]) for row in found}
    assert bits["fma fp32"] == (24, "to nearest")
    if gpu.arch == HOPPER:
        assert (bits["wgmma bf16"], bits["wgmma e4m3"]) == ((24, "toward zero"), (14, "toward zero"))


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_kernels_that_are_said_to_match_give_the_same_bits(tmp_path, gpu, dtype):
    torch = pytest.importorskip("torch")
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    problem = make_problem((16, 256, 2048), dtype, out_dtype="fp32")
    configs = [
        *(Wgmma(128, 64, 128, store_buffers=0), Wgmma(32, 128, 128, swap=1, store_buffers=0), Skinny(16, 64)),
        *(Skinny(16, 64, 128, split=2), Skinny(8, 32, 256, split=2), Skinny(16, 64, split=4)),
        *(Mma(64, 64), Mma(32, 64, 128), Gemv(16, 16), Gemv(8, 32)),
    ]
    a, b = (torch.randn(rows, 2048).cuda() for rows in (16, 256))
    a, b = (x.to(torch.bfloat16 if dtype == "bf16" else torch.float8_e4m3fn) for x in (a, b))
    outputs = []
    for index, kernel in enumerate(build_all(configs, problem, gpu)):
        entry = Entry(Card.of(gpu), gpu.arch, problem, "kernel", kernel, 1, None, "cold")
        table = load(make_bundle(tmp_path / str(index), [entry]))
        outputs.append((Summed(gpu, problem, kernel.summation, None), table.gemm(a, b.t(), out_dtype="fp32")))
        assert not table.misses
    pairs = [(agreement(s, t).matches, torch.equal(x, y)) for (s, x), (t, y) in itertools.combinations(outputs, 2)]
    assert [equal for said, equal in pairs if said] == [True] * 6
    assert (False, False) in pairs
