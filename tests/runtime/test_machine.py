"""What a table says on a machine that it was not tuned for. The driver's answers are put in by the tests."""

import sys
import warnings
from dataclasses import replace

import pytest

from tests.entries import CARD, entry, make_bundle
from tuner._deploy import machine
from tuner._gpu import cublaslt, device
from tuner._gpu.driver import cu
from tuner.runtime import load


@pytest.fixture
def put_in(monkeypatch):
    def answer(cuda_version=13000, card=CARD, library="13.1.1", bindings=13):
        monkeypatch.setattr(device, "CUDA_MAJOR", bindings)
        monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (cu.CUresult.CUDA_SUCCESS, cuda_version))
        monkeypatch.setattr(cu, "cuCtxGetCurrent", lambda: (cu.CUresult.CUDA_ERROR_NOT_INITIALIZED, None))
        monkeypatch.setattr(cu, "cuInit", lambda _: pytest.fail("CUDA was started"))
        monkeypatch.setattr(machine, "_first_card", lambda *_: card)
        monkeypatch.setattr(cublaslt, "version", lambda: library)

    return answer


@pytest.fixture
def table(tmp_path):
    older = replace(made := entry(64), kernel=replace(made.kernel, nvrtc_version="12.6"))
    return load(make_bundle(tmp_path / "bundle", [entry(16), older, entry(1000, backend="cublaslt")]))


@pytest.mark.parametrize(
    ("state", "m", "match", "cause"),
    [
        ({}, 16, "exact", None),
        ({}, 1000, "exact", None),
        ({"cuda_version": 12040}, 64, "miss", "supports CUDA 12.4, and CUDA 13 is needed for the installed cuda-bind"),
        ({"cuda_version": 12060, "bindings": 12}, 16, "miss", "CUDA 13 is needed for the table's kernels"),
        ({"cuda_version": 12060, "bindings": 12}, 64, "exact", None),
        ({"cuda_version": 11080, "bindings": 12}, 64, "miss", "Install driver 525 or later."),
        ({"card": CARD._replace(name="NVIDIA H20")}, 16, "miss", "Nothing was tuned on NVIDIA H20"),
        ({"library": "12.8.4"}, 1000, "exact", "cuBLASLt 13.1.1, and this process has 12.8.4"),
        ({"library": None}, 16, "exact", None),
    ],
    ids=str,
)
def test_a_fallback_is_warned_of_once_with_its_cause(table, put_in, state, m, match, cause):
    put_in(**state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, _ = (table.lookup(m, 256, 512) for _ in range(2))
    assert found.match == match
    assert [cause in str(warning.message) and cause in found.reason for warning in caught] == [True] * bool(cause)


def test_tuning_names_an_nvrtc_that_is_too_new_for_the_driver(put_in):
    put_in(12080, bindings=12)
    device.require_driver_for("12.9")
    with pytest.raises(device.NoGpuError, match=r"(?s)CUDA 12\.8.*NVRTC.*driver 580.*cu12.*--dry-run"):
        device.require_driver_for("13.0")


def test_the_second_process_finds_the_card_that_this_one_does(monkeypatch):
    assert machine._first_card("a test") == device.local_card(0)
    monkeypatch.setattr(sys, "executable", "/absent/python")
    with pytest.raises(machine.InputError, match="Name the GPU"):
        machine._first_card("another test")
