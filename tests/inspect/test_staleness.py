from dataclasses import replace

import pytest

from tests.support import edited_templates, small_space
from tests.tuning.timetable import Timetable
from tuner._core.hardware import typical_gpu
from tuner._core.problem import make_problem
from tuner._core.results import Status
from tuner._inspect.staleness import is_stale
from tuner._kernels.compiler import nvrtc
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families.mma import Mma
from tuner._kernels.generated import code_digest
from tuner._measure.bench import Fault
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner

PROBLEM, GPU = make_problem((128, 64, 64)), typical_gpu("sm_90a")
COMMENT = "// GEMM on", "// A GEMM on"
UNUSED_BRANCH = "widen_side(extras.bias", "-widen_side(extras.bias", "common/epilogue/epilogue.cuh"
CODE = "  feed.load_fragments(0);", "  feed.load_fragments(1 - 1);"


@pytest.fixture
def tune(tmp_path, database):
    def run(times, templates=None):
        recipe = Recipe(
            Options(space=small_space(tmp_path / "space.toml", raster=[1, 2]), trials=2, templates=templates)
        )
        return Tuner(GPU, Timetable(times), database, recipe, lambda _: None).tune(PROBLEM, retune=True).result

    return run


@pytest.mark.parametrize(("edit", "differs"), [(COMMENT, False), (UNUSED_BRANCH, False), (CODE, True)])
def test_a_winner_goes_stale_and_a_ban_ends_only_if_the_code_differs(tune, database, tmp_path, edit, differs):
    result, edited = tune({1: Fault(Status.WRONG_RESULT, ""), 2: 20}), edited_templates(tmp_path / "mine", *edit)
    assert is_stale(database, result, Templates(edited)) is differs
    assert tune({1: 10, 2: 20}, edited).best.timing.time_us == (10 if differs else 20)


@pytest.mark.parametrize("part", ["constants", "plan", "options"])
def test_so_does_a_change_in_python(tune, database, monkeypatch, part):
    result = tune({1: Fault(Status.WRONG_RESULT, ""), 2: 20})
    assert is_stale(database, result, Templates()) is False
    owner, name, change = {
        "constants": (Mma, "derived_constants", lambda old: old | {"a_vector": 4}),
        "plan": (Mma, "plan", lambda old: replace(old, workspace_bytes=256)),
        "options": (nvrtc, "options_for", lambda old: (*old, "--fmad=false")),
    }[part]
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments)))
    assert is_stale(database, result, Templates()) is True
    assert tune({1: 10, 2: 20}).best.timing.time_us == 10


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("int a, // one\n  b;", "int a, /* two */ b;", True),
        ("#define A 1 \\\n + 2\nint b;", "#define A 1 + 2 // three\n\nint b;", True),
        ("#define A 1\nint b;", "#define A 1 int b;", False),
        ('asm("a // b");', 'asm("a // c");', False),
    ],
)
def test_only_comments_and_spacing_are_ignored(first, second, same):
    assert (code_digest(first) == code_digest(second)) is same
