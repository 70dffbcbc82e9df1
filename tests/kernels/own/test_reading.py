import json
import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.own.copies import SPLIT, copy_of
from tuner._core.errors import InputError
from tuner._core.hardware import Target, typical_gpu
from tuner._core.problem import make_problem
from tuner._kernels.own.reading import read_definition
from tuner._kernels.pruning import survey

TARGET, PROBLEM = Target(typical_gpu("sm_90a")), make_problem((64, 64, 64))
MANY = "".join(f"K{index} = {list(range(200))}\n" for index in range(200))
MISTAKES = [
    ("layouts =", "layout =", "no key 'layout'. Did you mean 'layouts'?"),
    ("grid =", "gird =", "[launch] has no key 'gird'. Did you mean 'grid'?"),
    ("[launch]", "[launch]\nworkspace_bytes = 4", "Move it above the first table"),
    ('dtypes = ["bf16", "fp16"]', "", "lacks dtypes"),
    ('"fp16"', '"fp17"', "dtypes: Unknown dtype 'fp17'"),
    ("preconditions = []", 'architectures = ["sm_9"]', "Unknown architecture"),
    ("preconditions = []", 'epilogues = ["bais"]', "bais"),
    ("preconditions = []", 'name = "wgmma"', "cannot be named"),
    ("preconditions = []", "batched = 1", "true or false"),
    ('"kernel.cu"', '"kernal.cu"', "is not a file"),
    ("ceil_div(m, TILE)", "ceil_div(M, TILE)", "unknown name 'M'. Did you mean 'm'?"),
    ('block = ["TILE"', 'block = ["m"', "unknown name 'm'"),
    ('block = ["TILE"', 'block = [1, 1, "TILE"', "has 4 values. Give from 1 to 3"),
    ("[knobs]", "[knobs]\nUNROLL = [1, 2]", "uses the knob UNROLL"),
    ("[knobs]", "[knobs]\nblock = [1, 2]", "uses the knob block"),  # it is only in a comment
    ("[knobs]", "[knobs]\nk = [1, 2]", "k already has a meaning"),
    ("[knobs]", '[knobs]\n"A B" = [1]', "cannot be a name"),
    ("[knobs]", f"[knobs]\n{MANY}", "the limit is 200,000"),
    ("DEPTH = [16, 32, 64]", "DEPTH = []", "has 0 values"),
    ("DEPTH = [16, 32, 64]", "DEPTH = [1.5]", "List whole numbers"),
    ("DEPTH = [16, 32, 64]", 'DEPTH = ["16; int x"]', "single words"),
    ('"TILE // ROWS_EACH"', "TILE // ROWS_EACH", "not valid TOML"),
    ("[launch]", '[launch]\nentry = "main"', "no launch has the entry gemm"),
    ('"a", "b"', '"a + b", "b"', "must be one address"),
    ('"a", "b"', '"2 * a", "b"', "must be one address"),
]


@pytest.mark.parametrize(("old", "new", "cause"), MISTAKES, ids=[cause for _, _, cause in MISTAKES])
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, cause):
    path = copy_of(tmp_path / "k", (old, new))
    with pytest.raises(InputError, match=re.escape(cause)) as raised:
        survey(read_definition(path), PROBLEM, TARGET)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_the_same_kernel(tmp_path, encoding):
    clean, saved = (copy_of(tmp_path / name / "k") for name in "ab")
    for path in saved.parent.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_definition(saved).scope == read_definition(clean.parent).scope


def test_a_kernel_is_named_after_its_folder_but_never_as_one_of_ours(tmp_path):
    assert [read_definition(copy_of(tmp_path / name)).name for name in ("My tile", "mma")] == ["my_tile", "own-mma"]


def test_every_config_is_a_candidate_or_is_pruned_by_name(tmp_path):
    edits = ("[constraints]", '[constraints]\nshallow = "DEPTH < k"'), ("ions = []", 'ions = ["m % (2 * TILE) == 0"]')
    found = survey(read_definition(copy_of(tmp_path / "k", *edits)), PROBLEM, TARGET)
    assert (len(found.candidates), found.pruned) == (16, {"shallow": 12, "precondition m % (2 * TILE) == 0": 8})


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ({"dtype": "fp32"}, "takes the dtype bf16 or fp16, and this is fp32"),
        ({"layout": "nn"}, "Pass --layout"),
        ({"out_dtype": "fp16"}, "out_dtype"),
        ({"epilogue": "bias"}, "epilogue"),
        ({"batch": 2}, "batched = true"),
        ({"weights": "int4"}, "dense weights"),
    ],
)
def test_a_problem_that_it_does_not_take_is_refused(tmp_path, kind, cause):
    with pytest.raises(InputError, match=cause):
        survey(read_definition(copy_of(tmp_path / "k")), make_problem((64, 64, 128), **kind), TARGET)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


WORDS = st.sampled_from(["", "m", "a", "tile", "a_map", "extras", "alpha", "k // (m - 64)", "dtype", "..", "fp32"])
VALUES = st.recursive(
    WORDS | st.integers(-2, 2**63 - 1) | st.booleans() | st.just(0.5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return copy_of(tmp_path_factory.mktemp("own") / "k", original=SPLIT)


@settings(max_examples=500)
@given(st.data())
def test_any_value_in_any_place_gives_configs_or_a_message(scratch, data):
    document = tomllib.loads((SPLIT / "kernel.toml").read_text())
    every = list(places(document))
    holder, key = every[data.draw(st.integers(0, len(every) - 1))]
    if (value := data.draw(st.none() | VALUES)) is None:
        del holder[key]
    else:
        holder[key] = value
    scratch.write_text("".join(f"{key} = {toml(item)}\n" for key, item in document.items()))
    try:
        found = survey(read_definition(scratch), PROBLEM, TARGET)
    except InputError as error:
        assert str(scratch) in str(error)
    else:
        assert len(found.candidates) + found.pruned.total() > 0
