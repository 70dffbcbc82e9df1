import json
import shutil

import pytest

from tests.runtime.checkpoints.recorded import FOLDER


@pytest.fixture
def edited(tmp_path):
    """Copies a recorded checkpoint. `tensors` and `config` each change a dict in place."""
    from safetensors.torch import load_file, save_file

    def edit(name, tensors=lambda _: None, config=lambda _: None):
        folder = shutil.copytree(FOLDER / name, tmp_path / name)
        found, settings = (
            load_file(FOLDER / name / "model.safetensors"),
            json.loads((folder / "config.json").read_text()),
        )
        tensors(found), config(settings)
        save_file({key: x.contiguous() for key, x in found.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return edit
