"""`Table.replay`, on the operands of the recorded cases."""

from dataclasses import replace

import numpy as np
import pytest

from tests.entries import CARD, SKINNY, VENDOR, make_bundle
from tests.replay.cases import CASES, RECORDING, SCALES, operands, sampled
from tests.replay.test_recorded import uncompiled
from tests.store.records import GPU
from tests.support import tune
from tuner._core.entry import Entry
from tuner._core.problem import make_problem
from tuner._kernels.families import Wgmma
from tuner._store.evidence import shipped_numerics
from tuner.runtime import load


@pytest.fixture
def table_of(tmp_path):
    def make(problem, config=SKINNY, **changes):
        made = uncompiled(problem, config)
        entry = Entry(CARD, GPU.arch, problem, "kernel", made, 10.0, VENDOR, "cold")
        entry = replace(entry, arithmetic=shipped_numerics()[GPU.arch, made.summation.instruction])
        return load(make_bundle(tmp_path / "bundle", [replace(entry, **changes)]))

    return make


def test_numpy_arrays_give_the_recorded_rows(table_of):
    problem, config = CASES["stream by 2"]
    (a, b), (rows, columns) = (x.view(np.float16) for x in operands(problem)), sampled(problem)
    found = table_of(problem, config).replay(a, b.T, rows=[row - problem.m for row in rows], out_dtype=np.float32)
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found.view(np.uint32)[:, columns], np.load(RECORDING)["stream by 2"])


def test_pytorch_tensors_give_the_recorded_bits_with_their_scales(table_of):
    torch = pytest.importorskip("torch")
    problem, config = CASES[name := "skinny split e4m3 nt"]
    a, b = (torch.from_numpy(x).view(torch.float8_e4m3fn) for x in operands(problem))
    found = table_of(problem, config).replay(a, b.t(), a_scale=torch.tensor(SCALES[0]), b_scale=SCALES[1])
    assert found.dtype == torch.bfloat16
    np.testing.assert_array_equal(found.view(torch.uint16).numpy()[np.ix_(*sampled(problem))], np.load(RECORDING)[name])


@pytest.mark.parametrize(
    ("changes", "call", "cause"),
    [
        ({"backend": "cublaslt"}, {}, "cuBLASLt"),
        ({"arch": "sm_80"}, {}, "the tensor cores of sm_80"),
        ({"arithmetic": None}, {}, "tune numerics"),
        ({"config": Wgmma(64, 64, cluster_m=4, split_k="even")}, {}, "clusters of 4"),
        ({}, {"rows": [16]}, "rows has 16"),
        ({}, {"out_dtype": "e4m3"}, "an output in e4m3"),
        ({}, {"out_dtype": "fp32"}, "no entry"),
        ({}, {"gpu": "A100"}, "Nothing was tuned on A100"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(table_of, changes, call, cause):
    table = table_of(make_problem((16, 256, 512), "fp16"), **changes)
    with pytest.raises(ValueError, match=cause):
        table.replay(np.ones((16, 512), np.float16), np.ones((256, 512), np.float16).T, **call)


@pytest.mark.parametrize("rows", [3, [True, False], np.ones(16, bool), [0.0], [[1]]], ids=str)
def test_rows_that_are_not_a_list_of_numbers_are_refused(table_of, rows):
    table = table_of(make_problem((16, 256, 512), "fp16"))
    with pytest.raises(TypeError, match="row numbers"):
        table.replay(np.ones((16, 512), np.float16), np.ones((256, 512), np.float16).T, rows=rows)


def test_a_bundle_of_the_shipped_results_can_be_replayed(tmp_path):
    torch = pytest.importorskip("torch")
    asked = "--shipped", "--gpu", "H200", "--shape", "16x256x7168", "--out", tmp_path / "bundle"
    assert tune("export", "--format", "bundle", *asked).returncode == 0
    a, b = (torch.randn(rows, 7168).bfloat16() for rows in (16, 256))
    found = load(tmp_path / "bundle").replay(a, b.t(), gpu="H200")
    torch.testing.assert_close(found, (a.double() @ b.double().t()).bfloat16(), rtol=2**-7, atol=0.01)
