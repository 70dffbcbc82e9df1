"""A loaded model is an ordinary one."""

import copy
import io
import subprocess
import sys

import pytest

from tests.runtime.checkpoints.recorded import FOLDER, assert_is_the_recorded_model, expected, logits, weight_of
from tests.support import ROOT

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

each_kind = pytest.mark.parametrize(
    "name", ["gptq-reordered", "modelopt-fp8", "compressed-w4a8", "fp8-experts", "mxfp4-experts"]
)


@pytest.fixture
def model(table, name):
    return table.from_pretrained(FOLDER / name, device="cpu")


@each_kind
def test_it_compiles_whole(model, name):
    torch.compiler.reset()
    assert_is_the_recorded_model(torch.compile(model, fullgraph=True), name)


@each_kind
def test_copies_pickles_and_state_dicts_keep_it(model, table, name):
    torch.save(model, file := io.BytesIO())
    blank = table.from_pretrained(FOLDER / name, device="cpu")
    for tensor in blank.state_dict().values():
        tensor.zero_()
    blank.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), blank):
        assert torch.equal(logits(twin, name), logits(model, name))


@pytest.mark.parametrize("name", ["gptq-experts"])
def test_a_pickle_runs_in_another_process(model, name, tmp_path):
    torch.save(model, tmp_path / "model.pt")
    program = (
        "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)(torch.tensor([[5]])).logits.argmax())"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], cwd=ROOT, capture_output=True)
    assert done.stdout.decode().strip() == str(model(torch.tensor([[5]])).logits.argmax()), done.stderr


@each_kind
def test_a_change_of_type_or_an_unpatch_leaves_the_codes_alone(model, table, name):
    table.unpatch(model)
    assert_is_the_recorded_model(model.float(), name)
    assert model.to("meta").model.layers[0].mlp.state_dict().popitem()[1].is_meta


@each_kind
def test_gradients_reach_the_input(model, table, name):
    plain = transformers.AutoModelForCausalLM.from_config(model.config, dtype=model.dtype)
    plain.load_state_dict({key: weight_of(model, key) for key in plain.state_dict()})
    x = model.get_input_embeddings()(torch.tensor(expected(name)["tokens"])).requires_grad_()
    ours, theirs = (torch.autograd.grad(m(inputs_embeds=x).logits.float().sum(), x)[0].float() for m in (model, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("name", ["gptq-experts", "awq"])
def test_it_generates_with_a_static_cache(model, name):
    tokens = torch.tensor(expected(name)["tokens"])
    model.set_experts_implementation("eager")
    made = [model.generate(tokens, max_new_tokens=4, cache_implementation=cache) for cache in ("static", None)]
    assert torch.equal(*made)
    assert made[0][0, tokens.shape[1]] == torch.tensor(expected(name)["logits"])[-1].argmax()


@pytest.mark.parametrize("name", ["awq"])
def test_a_state_packed_for_another_type_is_refused(model, table, name, tmp_path):
    other = table.from_pretrained(FOLDER / name, device="cpu", dtype="bf16")
    with pytest.raises(RuntimeError, match=r"q_proj.packed is not packed as this layer is"):
        model.load_state_dict(other.state_dict())
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"packed is not packed for .* bf16"):
        table.from_pretrained(tmp_path / "saved", device="cpu", dtype=torch.bfloat16)


@pytest.mark.parametrize("name", ["awq"])
def test_transformers_alone_refuses_a_saved_model(model, name, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_a_plain_model_is_transformers_own_and_patched(table, tmp_path):
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
    (plain := transformers.BertForMaskedLM(config).eval()).save_pretrained(tmp_path / "bert")
    model, tokens = table.from_pretrained(tmp_path / "bert", device="cpu"), torch.tensor([[3, 4]])
    assert type(model).__mro__[1] is transformers.BertForMaskedLM
    assert torch.equal(model(tokens).logits, plain(tokens).logits)
