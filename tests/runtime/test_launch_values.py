"""What `Table.gemm` hands a kernel, on a first call and on later ones."""

import ctypes
from types import SimpleNamespace

import pytest

from tests.entries import entry, make_bundle
from tuner._core.arguments import CALL_VALUES
from tuner._core.plan import float_bits
from tuner.runtime import load

torch = pytest.importorskip("torch")


@pytest.fixture
def table_with(tmp_path, monkeypatch):
    def make(enqueue):
        route = SimpleNamespace(bound=True, missed=None, workspace_bytes=0, enqueue=lambda values, _: enqueue(values))
        monkeypatch.setattr("tuner.runtime._fused._route", lambda *_: route)
        monkeypatch.setattr("tuner.runtime._tensors._current_stream", lambda _: 0)
        return load(make_bundle(tmp_path, [entry()]))

    return make


def test_each_call_brings_its_own_addresses_and_numbers(table_with):
    table = table_with((launches := []).append)
    a, b, biases = torch.ones(4, 16).bfloat16(), torch.ones(16, 128).bfloat16(), torch.ones(2, 128).bfloat16()
    for alpha, bias in zip((2.0, 3.0), biases, strict=True):
        c = table.gemm(a, b, bias=bias, alpha=alpha)
        given = {name: x.data_ptr() for name, x in {"a": a, "b": b, "c": c, "bias": bias}.items()}
        numbers = {"alpha": float_bits(alpha), "beta": float_bits(1), "norm_epsilon": float_bits(1)}
        assert launches[-1] == dict.fromkeys(CALL_VALUES, 0) | given | numbers
    assert len(table._dispatcher.routes.by_key) == 1


def test_a_scale_that_must_be_spread_is_spread_on_every_call(table_with):
    seen = []
    table = table_with(lambda x: seen.append([[*(ctypes.c_float * 4).from_address(x[f"{y}_scale"])] for y in "ab"]))
    a, b, scale = torch.ones(4, 16, dtype=torch.int8), torch.ones(16, 16, dtype=torch.int8), torch.ones(1)
    for value in (2.0, 3.0):
        table.gemm(a, b, a_scale=scale.fill_(value), b_scale=torch.arange(16.0))
        assert seen[-1] == [[value] * 4, [0, 1, 2, 3]]
