"""`from_pretrained(fuse=True)`, on checkpoints that each format's own library wrote."""

import copy
import io
from dataclasses import replace

import pytest

import tuner

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.runtime.checkpoints.recorded import FOLDER, assert_is_the_recorded_model, expected, logits  # noqa: E402
from tuner._core.errors import InputError  # noqa: E402
from tuner._workloads.huggingface import Deployment  # noqa: E402
from tuner._workloads.importer import read_workload  # noqa: E402

FUSED = [None, None, "gated_silu", None]


def listed(name):
    deployment = Deployment([len(expected(name)["tokens"][0])], framework="transformers", fuses_blocks=True)
    return [x.problem for x in read_workload(FOLDER / name, deployment).demands if x.problem.is_packed]


def state(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_same(first, second):
    assert list(first) == list(second)
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture
def load(device, table_for):
    def load(name, problems=None, fuse=True):
        table = table_for(problems or listed(name))
        return table, table.from_pretrained(FOLDER / name, device=device, fuse=fuse)

    return load


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed-int8", "compressed-mxfp4", "compressed-nvfp4"])
def test_a_block_is_the_four_listed_products_and_keeps_its_state_dict(load, calls, name):
    table, model = load(name)
    assert_is_the_recorded_model(model, name)
    assert calls == FUSED
    assert {call.problem for call in table._dispatcher.routes.by_key.values()} == set(listed(name))
    fused, size = state(model), sum(x.nbytes for x in model.buffers())
    table.unpatch(model)
    assert_same(fused, state(model))
    assert_same(fused, state(load(name, fuse=False)[1]))
    assert size <= sum(x.nbytes for x in model.buffers())
    assert_is_the_recorded_model(model, name)


def test_it_compiles_whole_with_and_without_a_hook(load, calls):
    _, model = load("gptq")
    assert_is_the_recorded_model(torch.compile(model, fullgraph=True), "gptq")
    assert calls == FUSED
    torch.compiler.reset()
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    calls.clear()
    assert_is_the_recorded_model(torch.compile(model, fullgraph=True), "gptq")
    assert calls == [None] * 7


def test_it_is_copied_pickled_saved_and_loaded(load, device, tmp_path):
    table, model = load("awq")
    before, saved = logits(model, "awq"), state(model)
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path / "saved")
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    twins.append(table.from_pretrained(tmp_path / "saved", device=device, fuse=True))
    assert all(torch.equal(logits(twin, "awq"), before) for twin in twins)

    key = "model.layers.0.self_attn.v_proj.packed"
    model.load_state_dict(saved | {key: saved[key.replace("v_proj", "k_proj")]})
    assert not torch.equal(logits(model, "awq"), before)
    model.load_state_dict(saved)
    assert torch.equal(logits(model, "awq"), before)
    with pytest.raises(RuntimeError, match=f"{key} is not packed as this layer is"):
        model.load_state_dict(saved | {key: saved[key][:-1]})
    assert model.load_state_dict({x: saved[x] for x in saved if x != key}, strict=False) == ([key], [])


def test_autotune_leaves_it_fused(load, calls, database):
    _, model = load("gptq")
    assert "its quantised blocks are fused" in str(tuner.autotune(model, lambda m: logits(m, "gptq"), db=database))
    logits(model, "gptq")
    assert calls == FUSED


def test_in_another_type_it_runs_its_own_forward(load, calls):
    assert_is_the_recorded_model(load("gptq")[1].float(), "gptq")
    assert calls == [None] * 7


@pytest.mark.parametrize(
    ("name", "tuned", "reason"),
    [
        ("gptq-reordered", "gptq-reordered", "reorders or pads its input"),
        ("compressed-w4a8", "gptq", "activations are quantised"),
        ("gptq", "compressed-int8", "were not all tuned"),
    ],
)
def test_a_block_that_cannot_be_joined_is_named_and_still_right(load, calls, name, tuned, reason):
    """The dense products are in the table too, and must not be taken for this block's."""
    dense = [replace(x, weights="dense", group_size=0, zero_points=False) for x in listed(tuned)]
    table, model = load(name, listed(tuned) + dense)
    assert reason in table.report().layers_left_alone["model.layers.0"]
    assert_is_the_recorded_model(model, name)
    assert calls == [None] * 7


def test_quantised_activations_are_not_listed_as_fused():
    with pytest.raises(InputError, match="activations are quantised are not fused"):
        listed("compressed-w8a8")
