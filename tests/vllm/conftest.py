"""These need vLLM, which scripts/test-vllm installs."""

import importlib.util
from dataclasses import replace

import pytest

from tests.entries import VENDOR, any_entry, entry, make_bundle
from tuner._gpu.device import describe
from tuner._vllm import BUNDLE_VARIABLE, logger
from tuner._workloads.huggingface import Deployment
from tuner._workloads.importer import read_workload

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def log(monkeypatch):
    """The plugin's lines. vLLM drops a logger's handlers when it sets up its own."""
    lines = []
    monkeypatch.setattr(logger, "info", lambda text, *values: lines.append(text % values))
    return lines


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Switches the plugin on, with a winner for each layer that `tune workload --for vllm` lists.

    Returns a function that gives the table's report.
    """
    from tests.pretend_gpu import pretend_gpu
    from tests.vllm.stand_ins import DEVICE
    from tuner._vllm.loading import install

    def one(problem):
        if DEVICE == "cuda":
            return any_entry(problem, describe(0))
        made = entry()
        plan = replace(made.kernel.plan, preconditions=())
        return replace(made, problem=problem, kernel=replace(made.kernel, plan=plan))

    def switch_on(folder, tokens=(1, 4096), ranks=1, **changes):
        workload = read_workload(folder, Deployment(ranks=ranks, spans=[tokens], framework="vllm"))
        times = {"time_us": 10.0, "vendor": replace(VENDOR, time_us=20.0), "forced": False} | changes
        entries = [replace(one(x.problem), span=(x.first_m, x.problem.m), **times) for x in workload.demands]
        monkeypatch.setenv(BUNDLE_VARIABLE, bundle := str(make_bundle(tmp_path / "bundle", entries)))
        return lambda: install(bundle).report()

    if DEVICE == "cpu":
        pretend_gpu(monkeypatch)
    return switch_on
