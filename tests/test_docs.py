"""The docs' commands, run as they are written. Those that need a GPU must get as far as asking for one."""

import re
import shlex
import shutil

import pytest

from tests.support import ROOT, tune
from tuner._kernels.own.reading import read_definition

PAGES = {
    page.name: commands
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (commands := re.findall(r"^(?:scripts/run )?tune ([^>\n]+)", page.read_text(), re.MULTILINE))
}


@pytest.fixture(scope="module")
def one_cards_database(tmp_path_factory):
    path = shutil.copy(ROOT / "tuning.db", tmp_path_factory.mktemp("docs"))
    assert tune("db", "prune", "--gpu", "H100", "--winners", "--yes", "--db", path).returncode == 0
    return path


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_work_in_order(tmp_path, one_cards_database, page):
    if page in ("fusing.md", "lossless.md", "programs.md", "workloads.md"):
        pytest.importorskip("transformers")
    (tmp_path / "app.py").write_text("import torch; torch.ones(4, 8) @ torch.ones(8, 8)")
    for name in ("tuning.db", "before.db", "my.db"):
        shutil.copy(one_cards_database, tmp_path / name)
    for name in ("benchmarks", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    for command in PAGES[page]:
        done = tune(*shlex.split(command), cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
        needs_a_gpu = "NVIDIA driver" in done.stderr or ("--kernel " in command and "no results for" in done.stderr)
        assert done.returncode == 0 or (done.returncode == 1 and needs_a_gpu), (command, done.stderr)


def test_the_example_of_a_kernels_file_is_valid(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/own-kernels.md").read_text(), re.DOTALL)
    assert tune("new", tmp_path).returncode == 0
    (tmp_path / "kernel.toml").write_text(text)
    assert list(read_definition(tmp_path).constraints) == ["not_too_tall"]
