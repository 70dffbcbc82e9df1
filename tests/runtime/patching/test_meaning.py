"""Whatever ran before patching runs after, and gives the same."""

import copy
import io
import pickle

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

from tests.runtime.patching.models import assert_close, mlp, outputs_and_gradients, products, randn  # noqa: E402
from tuner.runtime import _torch  # noqa: E402


@pytest.fixture
def patched(device, table_for):
    """A patched model whose every product is a hit, its plain twin, an input, and the table."""
    model, x = mlp(device), randn(device, 16, 64)
    twin, table = copy.deepcopy(model), table_for(products(model, lambda m: outputs_and_gradients(m, x)))
    table.patch(model)
    return model, twin, x, table


def _nested(layout):
    return lambda model, x: model(torch.nested.nested_tensor([x[:3], x[3:]], layout=layout)).unbind()[1]


def _autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model.float()(x.float())


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _second_derivative(model, x):
    (first,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def _parametrised(model, x):
    nn.utils.parametrizations.weight_norm(model[0])
    return model(x)


USES = {
    "autocast": _autocast,
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "script": lambda model, x: torch.jit.script(model)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(-x),
    "nested": _nested(torch.strided),
    "jagged": _nested(torch.jagged),
    "sparse input": lambda model, x: model.float()[2](x.float().repeat(1, 2).to_sparse()),
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "second derivative": _second_derivative,
    "deep copy": lambda model, x: copy.deepcopy(model)(x),
    "saved": lambda model, x: _saved(model)(x),
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "slice": lambda model, x: model[:2](x),
    "parametrised": _parametrised,
    "empty": lambda model, x: model(x[:0]),
    "one row": lambda model, x: model(x[0]),
    "meta": lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_gives_what_the_plain_model_gives(patched, use):
    model, twin, x, _ = patched
    assert_close([use(model, x)], [use(twin, x)])


def test_it_looks_the_same(patched):
    model, twin, *_ = patched
    assert (repr(model), list(model.state_dict()), list(vars(model))) == (
        repr(twin),
        list(twin.state_dict()),
        list(vars(twin)),
    )
    assert torch.fx.symbolic_trace(model).code == torch.fx.symbolic_trace(twin).code


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved])
def test_a_copy_is_patched_too_and_is_unpatched_by_itself(patched, duplicate):
    model, _, x, table = patched
    (other := duplicate(model))(x)
    table.unpatch(other)
    other(x), model(x)
    assert (table.report().hits, type(other)) == (4, nn.Sequential)


def test_a_layer_that_an_earlier_release_pickled_opens_as_a_plain_one():
    old = nn.Linear(4, 5)
    old.__class__, old.table_number = _torch.TunedLinear, 0
    opened = pickle.loads(pickle.dumps(old))
    assert (type(opened), torch.equal(opened.weight, old.weight)) == (nn.Linear, True)


def test_a_weight_that_is_a_tensor_subclass_keeps_its_own_product_and_is_not_counted(patched):
    model, twin, x, table = patched
    for subject in (model, twin):
        weight = subject[2].weight.detach()
        subject[2].weight = nn.Parameter(TwoTensor(weight, 2 * weight), requires_grad=False)
    assert table.patch(model) == 1
    assert_close([model(x).b], [twin(x).b])
    assert "TwoTensor" in table.report().layers_left_alone["2"] in str(table.report())


def test_a_scripted_model_is_not_counted(patched):
    _, twin, x, table = patched
    assert table.patch(scripted := torch.jit.script(twin)) == 0
    assert torch.equal(scripted(x), twin(x))


def test_it_trains_under_ddp(patched, tmp_path):
    model, twin, x, table = patched
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    twin(x).square().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert table.report().hits == 5


def test_layers_under_accelerates_hooks_are_reached(patched):
    hooks = pytest.importorskip("accelerate.hooks")
    model, twin, x, table = patched
    table.unpatch(model)
    hooks.attach_align_device_hook(model, execution_device=x.device, offload=True)
    assert table.patch(model) == 2
    assert_close([model(x)], [twin(x)])
    assert table.report().hits == 2


def test_a_lora_step_on_gpt2_is_reached_whole(device, table_for, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=128, bos_token_id=0, eos_token_id=0)
    base, ids = (
        transformers.GPT2LMHeadModel(config).to(device, torch.bfloat16),
        torch.arange(32, device=device).view(2, 16),
    )
    lora = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).eval()
    counts, expected = products(model, lambda m: m(ids, labels=ids).loss.backward()), model(ids).logits
    table = table_for(counts)
    assert table.patch(model) == 2 * 4 + 1 + 2 * 2
    (output := model(ids, labels=ids)).loss.backward()
    assert_close([output.logits], [expected])
    assert table.report().hits == counts.total() > 25
    model.merge_and_unload().save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["GPT2LMHeadModel"]
