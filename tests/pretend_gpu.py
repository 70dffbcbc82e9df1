"""Lets a table serve CPU tensors. Its "kernel" sees only what a real one does: addresses, sizes and strides."""

import ctypes
from types import SimpleNamespace

import torch

from tests.entries import CARD
from tuner.runtime._dispatch import Dispatcher, Route
from tuner.runtime._patching import serving
from tuner.runtime._patching.patches import TablePatch
from tuner.runtime._usage import HIT


def _read(address, dtype, shape, strides):
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (elements * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides).double().numpy()


def _launch(route, c, a, b, bias=None):
    (p, operands), sides = route.bound, {"n": 1, "t": -1}
    route.tally.calls += 1
    a = _read(
        a, c.dtype, (p.batch, p.m, p.k), (operands.get("stride_a", 0), *(operands["lda"], 1)[:: sides[p.layout[0]]])
    )
    b = _read(
        b, c.dtype, (p.batch, p.k, p.n), (operands.get("stride_b", 0), *(operands["ldb"], 1)[:: sides[p.layout[1]]])
    )
    assert (bias is not None) == (p.epilogue == "bias")
    c.copy_(torch.from_numpy(a @ b + (_read(bias, c.dtype, (p.n,), (1,)) if bias else 0)).view(c.shape))


def _route_of(self, device, entry, problem, operands):
    route = self._counted(Route(), problem, HIT)
    route.bound = problem, operands
    return route


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(serving, "gpu_of", lambda device: 0)
    monkeypatch.setattr(serving, "launch", _launch)
    monkeypatch.setattr(TablePatch, "is_idle", False)
    monkeypatch.setattr(Dispatcher, "_device", lambda *_: SimpleNamespace(card=CARD))
    monkeypatch.setattr(Dispatcher, "route_of", _route_of)
    monkeypatch.setattr("tuner._gpu.device.why_too_old", lambda *_: None)
