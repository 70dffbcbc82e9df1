import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner._core.errors import InputError
from tuner._kernels.families import FAMILIES
from tuner._kernels.space import load_space

DOMAINS = {name: family.domains for name, family in FAMILIES.items()}


def load(tmp_path, text, families=(), name="space.toml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return load_space(DOMAINS, families, tmp_path / name)


def test_built_in_grids_give_every_knob():
    grids = load_space(DOMAINS, [])
    assert {grid.family for grid in grids} == set(FAMILIES)
    assert all(set(grid.for_width(2).values) == set(DOMAINS[grid.family]) for grid in grids)


@pytest.mark.parametrize(("line", "depths"), [("bk_bytes = [128]", [128, 64, 32]), ("bk = [64]", [64, 64, 64])])
def test_a_depth_in_bytes_suits_every_width_and_one_in_elements_stays(tmp_path, line, depths):
    (grid,) = load(tmp_path, f"[wgmma]\n{line}")
    assert [grid.for_width(width).values["bk"] for width in (1, 2, 4)] == [(depth,) for depth in depths]


@pytest.mark.parametrize(("lines", "cause"), [("bk_bytes = [6]", "steps of 4"), ("bk = 8\nbk_bytes = 8", "Keep one")])
def test_a_depth_that_cannot_be_meant_is_refused(tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, f"[mma]\n{lines}")


def test_a_knob_left_out_takes_the_built_in_values(tmp_path):
    (grid,) = load(tmp_path, '[mma]\nbm = [64, 64, 32]\nswizzle = "XOR"')
    assert (grid.values["bm"], grid.values["swizzle"]) == ((64, 32), ("xor",))
    assert grid.values["stages"] == load_space(DOMAINS, ["mma"])[0].values["stages"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_files_read_the_same(tmp_path, encoding):
    assert load(tmp_path, "# 64×64\r\n[mma]\r\nbm = [64]\r\n", encoding=encoding) == load(tmp_path, "[mma]\nbm = [64]")


def test_bare_knobs_belong_to_the_family_that_the_option_or_the_file_name_gives(tmp_path):
    expected = load(tmp_path, "[skinny]\nevict_first = [1]")
    assert load(tmp_path, "evict_first = [true]", ["skinny"]) == expected
    assert load(tmp_path, "evict_first = 1", name="skinny.toml") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("[mma]", "lists no knobs"),
        ("[mma]\nbm = []", "bm is an empty list"),
        ("[mma]\nstage = [2]", "Did you mean 'stages'"),
        ("[wgma]\nbm = [64]", "Did you mean 'wgmma'"),
        ("bm = [64]", r"Put knobs under one of \[mma\]"),
        ('[mma]\nbm = ["64"]', "whole numbers from 1 to 512"),
        ("[mma]\nbm = [64.0]", "cannot be '64.0'"),
        ("[mma]\nbm = [0]", "cannot be '0'"),
        ("[mma]\nbm = [[64]]", "cannot be"),
        ("[mma]\nunroll = [true]", "cannot be 'True'"),
        ('[mma]\nswizzle = ["128B"]', "'none', 'pad', 'xor'"),
        ("[mma]\nbm = [64", "not valid TOML"),
        ("[mma]\nbm = " + "[" * 5000, "not valid TOML"),
        (
            "[mma]\n" + "".join(f"{knob} = {list(range(1, 500))}\n" for knob in ("bm", "bn", "bk")),
            "the limit is 5,000,000",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_space_is_refused_by_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, text)


def test_a_space_must_have_the_family_asked_for(tmp_path):
    with pytest.raises(InputError, match="nothing for --family wgmma"):
        load(tmp_path, "[mma]\nbm = [64]", ["wgmma"])


@given(
    st.lists(
        st.sampled_from(
            [
                "[mma]",
                "[[skinny]]",
                "mma = 3",
                "bm = [64]",
                "bk = {a = 1}",
                "bn = 1979-05-27",
                "split = [2, -1]",
                "stages = nan",
                "[mma.bm]",
            ]
        ),
        max_size=4,
    )
)
def test_any_toml_is_a_space_or_a_clear_error(tmp_path, lines):
    try:
        grids = load(tmp_path, "\n".join(lines))
    except InputError as error:
        assert "space.toml" in str(error)
    else:
        assert all(
            FAMILIES[grid.family](**next(grid.for_width(2).points())).bm in DOMAINS[grid.family]["bm"] for grid in grids
        )
