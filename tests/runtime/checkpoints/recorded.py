"""The checkpoints that scripts/checkpoints/record.py had each format's own library write."""

import hashlib
import json
import os
import re
from pathlib import Path

from tests.support import ROOT

FOLDER = Path(os.environ.get("RECORDED_CHECKPOINTS") or ROOT / "tests/runtime/recorded/checkpoints")
NAMES = sorted(path.name for path in FOLDER.iterdir())


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def weight_of(model, key):
    """`key` is the weight's name in the plain model. GPTQModel gives each expert layers of its own."""
    if expert := re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight", key):
        if expert[3] == "down":
            return weight_of(model, f"{expert[1]}.down_proj")[int(expert[2])]
        return weight_of(model, f"{expert[1]}.gate_up_proj")[int(expert[2])].chunk(2)[expert[3] == "up"]
    owner, _, last = key.rpartition(".")
    module = model.get_submodule(owner)
    weight = getattr(module, last)
    if hasattr(weight, "experts"):
        return weight.weight.mT if module.is_transposed else weight.weight
    return weight


def weight_hash(model, key):
    return hashlib.sha256((weight_of(model, key).float() + 0).contiguous().cpu().numpy().tobytes()).hexdigest()[:16]


def logits(model, name):
    import torch

    return model(torch.tensor(expected(name)["tokens"], device=model.device)).logits[0, :, :32].float().cpu()


def assert_has_the_recorded_weights(model, name):
    wanted = expected(name)["weights"]
    assert wanted and {key: weight_hash(model, key) for key in wanted} == wanted


def assert_is_the_recorded_model(model, name):
    """The logits were recorded in fp32, with no activation quantised. The bounds are for a model of one layer."""
    import torch

    assert_has_the_recorded_weights(model, name)
    reference = torch.tensor(expected(name)["logits"])
    errors = ((logits(model, name) - reference).norm(dim=1) / reference.norm(dim=1)).sort().values
    # In 16 bits a router's near tie may go the other way, so one token is excused.
    assert errors[-2 if "experts" in name else -1] < (0.12 if "fp8" in name or "a8" in name else 0.015)
