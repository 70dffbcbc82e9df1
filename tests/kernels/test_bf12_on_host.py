"""The arithmetic of bf12's kernels and of its verifier, compiled by g++ from their own source. It needs no GPU."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tuner._core.problem import make_problem
from tuner._measure import harness
from tuner.runtime import PackedWeight, pack_lossless

torch = pytest.importorskip("torch")
from tests.runtime.test_lossless import corrections, is_same, normal, with_every_value  # noqa: E402
from tuner.runtime._codes import blank  # noqa: E402

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

PRELUDE = """
using u32 = unsigned;
#define DEVICE inline
struct Extras { const float* b_scale; };
"""
# Each lane of a warpgroup with two slabs walks a share of K, and writes its operands where the PTX manual says that
# wgmma takes them to be. What ldmatrix would bring is read straight from the codes.
WALK = """
extern "C" void walk(const u32* codes, const float* table, int N, int K, int first_k, u32* pairs) {
  for (int tile = 0; tile < N; tile += 128)
    for (threadIdx.x = 0; threadIdx.x < 128; ++threadIdx.x) {
      const int n = tile + threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
      const auto row = [&](int slab, int half) { return n + 64 * slab + 8 * half + lane / 4; };
      Bf12Rows<2> rows({table}, 0, N, K, 0, n, first_k, K);
      for (; (int)rows.k < K; rows.k += 128)
        for (int turn = 0; turn < 128 / (16 * STEPS) * 2; ++turn) {
          const int slab = turn % 2, offset = turn / 2 * 16 * STEPS, k = rows.k + offset;
          u32 pieces[STEPS / 2 * 3][2], fragments[STEPS][4];
          for (int i = 0; i < STEPS * 3; ++i) {
            const int from = weight_row(min(row(slab, i % 2), N - 1), N);
            pieces[i / 2][i % 2] = codes[from * (K / 8 * 3) + (k / 32 * 3 + i / 2) * 4 + lane % 4];
          }
          rows.expand(fragments, pieces, slab, offset);
          for (int i = 0; i < 4 * STEPS; ++i)
            if (row(slab, i % 2) < N)
              pairs[weight_row(row(slab, i % 2), N) * (K / 2) + k / 2 + i / 2 * 4 + lane % 4] = fragments[i / 4][i % 4];
        }
    }
}
"""
READ_ALL = """
extern "C" void read_all(const void* b, u64 N, u64 K, float* values) {
  Case p = {};
  p.b = b, p.N = N, p.K = K, p.weights = WEIGHTS_BF12;
  for (u64 i = 0; i < N * K; ++i) values[i] = unpack(p, i / K, i % K);
}
"""


def library(folder, source):
    source = re.sub(r'asm\("mul.rn.bf16x2.*', "codes = multiply_exactly(codes, scale);", source)
    (folder / "host.cpp").write_text(re.sub(r"asm( volatile)?\(.*?\)\);", ";", source))
    options = "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"
    prelude = Path(__file__).with_name("on_host.h")
    subprocess.run(["g++", *options, "-include", prelude, "host.cpp", "-o", "host.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "host.so"))


def address(tensor, offset=0):
    return ctypes.c_void_p(tensor.data_ptr() + offset)


@pytest.mark.parametrize(("steps", "gated", "first_k", "experts"), [(2, 0, 0, 1), (4, 1, 384, 2), (4, 0, 896, 1)])
def test_each_lane_gets_the_bits_that_were_packed(tmp_path, steps, gated, first_k, experts):
    common = ROOT / "templates/common"
    epilogue, own = (common / "epilogue/epilogue.cuh").read_text(), (common / "weights/bf12.cuh").read_text()
    weight_row = re.search(r"template <int GROUP.*?\n}\n", epilogue, re.DOTALL)[0]
    code = library(tmp_path, f"constexpr int STEPS = {steps}, GATED = {gated};{PRELUDE}{weight_row}{own}{WALK}")
    dense = torch.cat([with_every_value(), normal(96, 1024)])
    dense[5], dense[9, 500:510] = normal(1024) * 1e30, torch.nan
    weight, found, n = pack_lossless(dense), torch.zeros_like(dense), len(dense) // experts
    for first in range(0, len(dense), n):
        parts = address(weight.data, 256 + first * 1536), address(weight.data, weight._packing.side_at + 16 * first)
        code.walk(*parts, n, 1024, first_k, address(found[first]))
    assert is_same(found[:, first_k:], dense[:, first_k:])


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    source = harness._declarations() + Path(harness.__file__).with_suffix(".cu").read_text()
    return library(tmp_path_factory.mktemp("verifier"), source + READ_ALL)


def read_all(verifier, weight):
    values = torch.zeros(weight.shape)
    verifier.read_all(address(weight.data), *map(ctypes.c_uint64, weight.shape), address(values))
    return values


def test_the_verifier_reads_the_weight_that_was_packed(verifier):
    dense = with_every_value()
    torch.testing.assert_close(read_all(verifier, pack_lossless(dense)), dense.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1, 32), (1, 300, 96), (1, 7, 40_000), (1, 512, 1024)])
def test_the_weight_that_kernels_are_tuned_on_is_sound_and_normal(verifier, shape):
    problem, filler = make_problem(shape, weights="bf12"), object.__new__(harness.Harness)
    filler._sweep = lambda name, _, *arguments: getattr(verifier, name)(*arguments)
    data = blank(problem.packing, "cpu")
    filler.fill(problem, "b", data.data_ptr(), len(data), seed=3)
    weight = PackedWeight(data)
    assert corrections(weight) == -(-problem.n * problem.k // 10_000)
    assert torch.equal(values := read_all(verifier, weight), weight.unpack().float())
    assert 0.4 < values.std() < 1.3
