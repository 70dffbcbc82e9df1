from dataclasses import replace

import pytest

from tests.entries import VENDOR, any_entry, entry, make_bundle
from tuner._gpu.device import describe
from tuner.runtime import load


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch = pytest.importorskip("torch")
    from tests.pretend_gpu import pretend_gpu
    from tuner.runtime._patching.interception import interceptor

    torch.compiler.reset()
    torch.manual_seed(0)
    if request.param == "cpu":
        pretend_gpu(monkeypatch)
    yield request.param
    interceptor.withdraw()


@pytest.fixture
def table_for(device, tmp_path):
    """Makes a table in which each problem has a kernel that is `gain_us` quicker than cuBLASLt."""

    def one(problem):
        if device == "cuda":
            return any_entry(problem, describe(0))
        made = entry()
        return replace(
            made, problem=problem, kernel=replace(made.kernel, plan=replace(made.kernel.plan, preconditions=()))
        )

    def make(problems, gain_us=100, **changes):
        times = {"time_us": 10.0, "vendor": replace(VENDOR, time_us=10.0 + gain_us), "forced": False}
        return load(make_bundle(tmp_path / "bundle", [replace(one(x), **times | changes) for x in problems]))

    return make


@pytest.fixture
def calls(monkeypatch):
    """The activation of each product that goes through `gemm`."""
    from tuner.runtime import _fused

    made, run = [], _fused._run
    monkeypatch.setattr(
        _fused, "_run", lambda table, asked, *out: made.append(asked.activation) or run(table, asked, *out)
    )
    return made
