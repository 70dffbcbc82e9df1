"""Each format's checkpoint, as its own library wrote it."""

import sys

import pytest

from tests.entries import any_entry, make_bundle
from tests.runtime.checkpoints.recorded import (
    FOLDER,
    NAMES,
    assert_has_the_recorded_weights,
    assert_is_the_recorded_model,
    expected,
    logits,
)
from tuner._gpu.device import describe
from tuner._workloads.huggingface import Deployment
from tuner._workloads.importer import read_workload
from tuner.runtime import load

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tuner.runtime import _fused  # noqa: E402
from tuner.runtime._request import other_readings  # noqa: E402

each_format = pytest.mark.parametrize("name", NAMES)


def listed(name):
    """Returns the quantised products that `tune workload` lists."""
    deployment = Deployment([len(expected(name)["tokens"][0])], fused=False, framework="transformers")
    problems = (demand.problem for demand in read_workload(FOLDER / name, deployment).demands)
    return {problem for problem in problems if problem.is_packed or problem.element_bytes == 1}


@each_format
def test_the_weights_are_the_librarys(table, name):
    assert_has_the_recorded_weights(table.from_pretrained(FOLDER / name, device="cpu"), name)
    assert table.report().layers_left_alone == {}


@each_format
def test_the_model_runs_as_recorded_with_no_quantisation_library(table, name):
    assert_is_the_recorded_model(table.from_pretrained(FOLDER / name, device="cpu"), name)
    assert not {"gptqmodel", "awq", "compressed_tensors", "modelopt"} & sys.modules.keys()


@each_format
def test_the_model_asks_for_what_is_listed_and_nothing_is_copied_for_a_kernel(table, name, monkeypatch):
    asked, find = [], _fused._problem_and_route

    def watch(dispatcher, request):
        first = _fused.describe(request)
        asked.append(dict.fromkeys((first, *other_readings(request, first)), request))
        return find(dispatcher, request)

    monkeypatch.setattr(_fused, "_problem_and_route", watch)
    logits(table.from_pretrained(FOLDER / name, device="cpu"), name)
    wanted = listed(name)
    if name == "fp8-experts":  # its writer left k and v plain, and the config does not say so
        wanted = {problem for problem in wanted if problem.n != 64}
    matched = {problem: request for readings in asked for problem, request in readings.items() if problem in wanted}
    assert matched.keys() == wanted
    assert all(readings.keys() & wanted for readings in asked)
    for problem, request in matched.items():
        pairs = zip(request.tensors, _fused._as_kernels_take(request, problem).tensors, strict=True)
        assert all(given is ready or given.data_ptr() == ready.data_ptr() for given, ready in pairs)


@each_format
def test_a_saved_model_loads_as_it_was(table, name, tmp_path):
    model = table.from_pretrained(FOLDER / name, device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(table.from_pretrained(tmp_path / "saved", device="cpu"), name), logits(model, name))
    kinds = [{d.problem for d in read_workload(x).demands} for x in (tmp_path / "saved", FOLDER / name)]
    assert kinds[0] == kinds[1] or name == "fp8-experts"


@pytest.mark.gpu
@each_format
def test_on_a_gpu_every_quantised_product_is_a_hit_eager_compiled_and_in_a_graph(name, tmp_path):
    torch.compiler.reset()
    entries = [any_entry(problem, describe(0)) for problem in listed(name)]
    table = load(make_bundle(tmp_path / "bundle", entries))
    model = table.from_pretrained(FOLDER / name)
    assert_is_the_recorded_model(model, name)
    hit = {row.product for row in table.report().rows if row.outcome == "hit"}
    assert hit >= {str(x.problem) for x in entries if name != "fp8-experts" or x.problem.n != 64}
    assert_is_the_recorded_model(torch.compile(model), name)

    mlp, x = model.model.layers[0].mlp, torch.randn(1, 8, model.config.hidden_size, device="cuda", dtype=model.dtype)
    mlp(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mlp(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, mlp(x))
