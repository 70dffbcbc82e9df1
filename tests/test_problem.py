import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner._errors import InputError, UnsupportedError
from tuner._problem import MAX_DIMENSION, make_problem, parse_dtype, parse_shape, require_supported

dimensions = st.integers(1, MAX_DIMENSION)


@given(
    st.tuples(dimensions, dimensions, dimensions), st.sampled_from(["x", "X", ",", "×", " ", " x ", ", ", "*", "\t"])
)
def test_a_shape_reads_the_same_however_it_is_separated(shape, separator):
    assert parse_shape(f" {separator.join(map(str, shape))} ") == shape


@given(st.text(alphabet="0123456789xX×,.-+e_ ()²٣", max_size=20) | st.text(max_size=20))
def test_any_text_is_a_valid_shape_or_a_clear_error(text):
    try:
        shape = parse_shape(text)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(shape) == 3
        assert all(1 <= size <= MAX_DIMENSION for size in shape)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0x4x4", "M is 0"),
        ("4x-4x4", "N is -4"),
        ("4x4x4.5", "K is '4.5'"),
        (f"4x4x{2**31}", "at most"),
        ("4x4x" + "9" * 5000, "whole number"),
        ("4x4", "three dimensions"),
        ("4xx4", "three dimensions"),
        ("4x4x4x4", "three dimensions"),
        ("4,096x4,096x4,096", "three dimensions"),
        ("", "three dimensions"),
    ],
)
def test_a_bad_shape_is_refused_by_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_shape(text)


@pytest.mark.parametrize(
    ("text", "name"),
    [("half", "fp16"), ("float16", "fp16"), ("torch.half", "fp16"), ("BF16", "bf16"), (" torch.bfloat16", "bf16")],
)
def test_dtypes_go_by_their_usual_names(text, name):
    assert parse_dtype(text) == name


@pytest.mark.parametrize(("layout", "lds"), [("nt", (5, 5)), ("NN", (5, 3)), ("tn", (2, 3)), ("tt", (2, 5))])
def test_leading_dimensions_follow_the_layout(layout, lds):
    problem = make_problem((2, 3, 5), layout=layout)
    assert (problem.lda, problem.ldb, problem.ldc) == (*lds, 3)
    assert problem.operand_bytes == (20, 30, 12)


@pytest.mark.parametrize("change", [{"dtype": "e4m3"}, {"out_dtype": "fp32"}, {"epilogue": "bias"}, {"batch": 2}])
def test_what_no_kernel_does_is_refused_by_name(change):
    with pytest.raises(UnsupportedError, match=str(*change.values())):
        require_supported(make_problem((8, 8, 8), **change))
