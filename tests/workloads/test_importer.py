import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workloads.reading import CAPTURED, LLAMA, calls, read
from tests.workloads.test_models import EXTRAS, SMALL
from tuner._core.errors import InputError
from tuner._core.problem import MAX_DIMENSION
from tuner._core.text import MAX_CHARACTERS
from tuner._workloads.architectures import ARCHITECTURES
from tuner._workloads.document import MAX_NESTING
from tuner._workloads.huggingface import Deployment
from tuner._workloads.importer import read_workload
from tuner._workloads.workload import MAX_PROBLEMS

SEEDS = [
    *("".join(path.read_text().splitlines(True)[-2:]) for path in sorted(CAPTURED.iterdir())),
    json.dumps(LLAMA, indent=1),
    '[{"m": 1, "n": 2, "k": 3, "count": 4}, "4x5x6"]',
    "group;m;n;k;count\na;1;2;3;4\n",
    "m,n,k,a_t,b_t\n1,2,3,true,false\n",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def assert_sound_or_refused(folder, content):
    try:
        workload = read(folder, content)
    except InputError as error:
        assert str(error).startswith(str(folder / "input"))
        assert len(str(error)) < 700
    else:
        for demand in workload.demands:
            assert demand.calls >= 1
            assert all(1 <= getattr(demand.problem, size) <= MAX_DIMENSION for size in ("m", "n", "k", "batch"))


@settings(max_examples=600)
@given(st.sampled_from(SEEDS), st.data())
def test_a_damaged_file_gives_sound_problems_or_a_clear_error(tmp_path, text, data):
    content = text.encode()
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(st.binary(max_size=3) | st.text('09-_=,;"[]{} \n\\²٣', max_size=30).map(str.encode))
        content = content[:start] + patch + content[start + data.draw(st.integers(0, 12)) :]
    assert_sound_or_refused(tmp_path, content)


@settings(max_examples=400)
@given(st.sampled_from(sorted(ARCHITECTURES)), st.data())
def test_any_value_in_a_config_gives_sound_problems_or_a_clear_error(tmp_path, kind, data):
    config = SMALL | {"model_type": kind, "n_embd": 8, "n_head": 2, "n_layer": 1} | EXTRAS.get(kind, {})
    keys = st.sampled_from([*config, "dtype", "text_config", "quantization_config", "moe_layer_freq"])
    assert_sound_or_refused(tmp_path, config | data.draw(st.dictionaries(keys, JSON, max_size=2)))


@given(st.lists(st.dictionaries(st.sampled_from(["m", "N", "n", "k", "count", "shape", "dtype", "a_t"]), JSON) | JSON))
def test_any_list_gives_sound_problems_or_a_clear_error(tmp_path, items):
    assert_sound_or_refused(tmp_path, items)


@pytest.mark.parametrize("text", SEEDS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_format_is_known_by_its_content_however_it_was_saved(tmp_path, text, encoding):
    assert calls(read(tmp_path, ("\n" + text).replace("\n", "\r\n").encode(encoding))) == calls(read(tmp_path, text))


def test_json_may_be_on_one_line_of_any_length_within_its_limit(tmp_path):
    assert calls(read(tmp_path, [{"m": 16, "n": 4096, "k": 4096}] * 40_000)) == {"16x4096x4096 bf16 nt": 40_000}


@pytest.mark.parametrize("update", ["\x1b[32m 10%|██▏ | 1/10\r", "step 7: loss 0.1\n"])
def test_a_log_is_found_after_much_of_the_programs_own_output(tmp_path, update):
    log = (CAPTURED / "cublaslt.log").read_text()
    assert calls(read(tmp_path, (update * 30_000 + log).encode() + b"\xff\n")) == calls(read(tmp_path, log))


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, b"m,n,k\n1,2,3\n")
    os.close(writing)
    assert calls(read_workload(Path(f"/dev/fd/{reading}"))) == {"1x2x3 bf16 nt": 1}
    os.close(reading)


def test_duplicates_merge_across_rows_and_groups(tmp_path):
    workload = read(tmp_path, "group,m,n,k,count\na,1,2,3,5\nA,1,2,3,5\nb,1,2,3,\nb,2,2,3,3000000000\n")
    assert [dict(demand.groups) for demand in workload.demands] == [{"a": 10, "b": 1}, {"b": 3_000_000_000}]
    assert [(group, problem.m) for group, problem in workload.rows] == [("a", 1), ("b", 1), ("b", 2)]


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: {"problems": items}])
def test_our_json_takes_fields_or_shapes(tmp_path, wrap):
    items = [{"M": 1, "n": 2.0, "k": "3", "count": 2, "note": []}, {"shape": [1, 2, 3], "dtype": None}, "1x2x3"]
    assert calls(read(tmp_path, wrap(items))) == {"1x2x3 bf16 nt": 4}


def test_a_bucket_keeps_its_largest_m_and_all_its_calls(tmp_path):
    rows = "m,n,k\n" + "".join(f"{m},8,8\n" for m in (1, 2, 3, 4, 7, 5, 16, 9, 17)) + "6,9,8\n"
    found = read(tmp_path, rows, bucket=True).demands
    assert [(d.problem.m, d.calls) for d in found] == [(1, 1), (2, 1), (4, 2), (7, 2), (16, 2), (17, 1), (6, 1)]


def test_buckets_bring_too_many_problems_within_the_limit(tmp_path):
    rows = "m,n,k\n" + "".join(f"{m},8,8\n" for m in range(1, MAX_PROBLEMS + 2))
    with pytest.raises(InputError, match=r"more than 10,000 different problems.*--bucket"):
        read(tmp_path, rows)
    assert len(read(tmp_path, rows, bucket=True).demands) == 15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("m,n,k\n" + "1" * (MAX_CHARACTERS + 1), "line 2: It is over 8 MiB long", id="line"),
        pytest.param("[\n" * (MAX_NESTING + 1), "line 33: JSON may nest 32 deep", id="nesting"),
        pytest.param("[\n" + f'"{"x" * 10**6}",\n' * 9, "line 10: JSON may be up to 8 MiB", id="size"),
        pytest.param(f'[{{"m": {"9" * 5000}, "n": 1, "k": 1}}]', "Item 1: M is 'inf'", id="digits"),
        pytest.param(gzip.compress(b"m,n,k", mtime=0), "line 1: This is not a text file", id="packed"),
        ('{"model_type": "llama",\n"hidden_size": }', "line 2: It is not valid JSON at column 16"),
        ('{"m": 1, "m": 2, "n": 1, "k": 1}', "'m' appears twice"),
        ('[{"m": 1, "n": 1, "k": 1}, 7]', "Item 2: It is not a problem"),
        ('{"bos_token_id": 1}', 'no "model_type"'),
        ("[]", "no rows"),
    ],
)
def test_what_is_malformed_or_beyond_a_limit_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_a_models_options_are_not_ignored_for_another_file(tmp_path):
    with pytest.raises(InputError, match=r"a table. --tp, --for, --fuse, --unfused and a list of --tokens"):
        read(tmp_path, "m,n,k\n1,2,3", Deployment([8]))


def test_a_missing_file_or_config_is_named(tmp_path):
    for path, cause in ((tmp_path, "has no config.json"), (tmp_path / "absent", "Cannot read .*absent")):
        with pytest.raises(InputError, match=cause):
            read_workload(path)
