from dataclasses import replace

import numpy as np
import pytest

from tests.entries import any_entry, make_bundle
from tests.gpu.bits import device_bits
from tests.replay.cases import sampled
from tests.replay.test_recorded import replayed
from tests.support import build_all, edited_templates, sample_configs
from tuner._core.hardware import HOPPER
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._gpu import context
from tuner._kernels.families import FAMILIES, Wgmma
from tuner._measure.bench import Fault
from tuner._replay.product import why_unmodelled
from tuner._store.evidence import shipped_numerics
from tuner.runtime import load

pytestmark = pytest.mark.gpu

# A slice is one step here, and TMA gives zeros for one that lies beyond K.
DROPPING = "const int k = slice == 300 ? work.schedule.K : (work.first + slice) * BK;"
KINDS = [
    {"dtype": "bf16"},
    {"dtype": "fp16", "layout": "tn", "out_dtype": "fp32"},
    {"dtype": "tf32"},
    {"dtype": "fp32"},
    {"dtype": "e4m3", "out_dtype": "fp32"},
    {"dtype": "e5m2", "out_dtype": "fp32", "fast_accum": True},
    {"dtype": "int8"},
]


@pytest.fixture(autouse=True)
def _on_hopper(gpu):
    if gpu.arch != HOPPER:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_replay_gives_the_bits_of_sampled_kernels_of_every_family(gpu, kind):
    problem = make_problem((24, 208, 1424), **kind)
    context.open_context(0)
    kernels = build_all([x for family in FAMILIES for x in sample_configs(family, problem, gpu, 4)], problem, gpu)
    modelled = [kernel for kernel in kernels if not why_unmodelled(problem, kernel, gpu.arch)]
    assert modelled
    for kernel in modelled:
        found = device_bits(kernel, problem, gpu, context.Stream())[np.ix_(*sampled(problem))]
        np.testing.assert_array_equal(replayed(problem, kernel, gpu.sm_count), found, str(kernel.variant))


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_a_table_replays_its_own_product(gpu, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    from tuner.runtime._request import TORCH_DTYPES

    made = any_entry(make_problem((16, 4096, 4096), dtype), gpu)
    made = replace(made, arithmetic=shipped_numerics()[gpu.arch, made.kernel.summation.instruction])
    table = load(make_bundle(tmp_path / "bundle", [made]))
    a, b = (torch.randn(rows, 4096, device="cuda").to(TORCH_DTYPES[dtype]) for rows in (16, 4096))
    assert torch.equal(table.replay(a, b.t(), rows=[3, 15]), table.gemm(a, b.t())[[3, 15]].cpu())


@pytest.mark.parametrize("kind", [{"dtype": "e4m3", "fast_accum": True}, {"layout": "tn"}], ids=str)
def test_a_dropped_step_is_caught_at_a_depth_where_the_tolerance_hides_it(gpu, bench, tmp_path, kind):
    problem = make_problem((128, 128, 65_536 if "dtype" in kind else 131_072), **kind)
    first = "const int k = (work.first + slice) * BK;"
    templates = edited_templates(tmp_path, first, DROPPING, "wgmma.cu.j2")
    config = Wgmma(64, 64, 32 // problem.element_bytes)
    bench.prepare(problem, Protocol(max_operand_sets=1), 20)
    bench.screen(*build_all([config], problem, gpu))
    with pytest.raises(Fault, match="differ from their replay" if "dtype" in kind else "wrong|replay"):
        bench.screen(*build_all([config], problem, gpu, templates))
