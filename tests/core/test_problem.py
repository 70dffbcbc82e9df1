import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner._core.errors import InputError, UnsupportedError
from tuner._core.formats import parse_dtype
from tuner._core.hardware import typical_gpu
from tuner._core.problem import MAX_DIMENSION, make_problem, parse_shape
from tuner._core.support import require_supported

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


@pytest.mark.parametrize(
    ("spelled", "key"),
    [
        ({"dtype": "fp8"}, ("bf16", "fp32", "tensor")),
        ({"dtype": "e5m2", "scaling": "Per-Row", "fast_accum": True}, ("bf16", "fast", "row")),
        ({"dtype": "int8"}, ("int32", "int32", "none")),
        ({"dtype": "int8", "out_dtype": "half"}, ("fp16", "int32", "tensor")),
        ({"dtype": "int8", "epilogue": "bias"}, ("bf16", "int32", "tensor")),
        ({"dtype": "tf32", "out_dtype": "tf32"}, ("fp32", "fp32", "none")),
    ],
)
def test_the_output_type_and_scales_follow_from_the_rest(spelled, key):
    require_supported(problem := make_problem((8, 8, 8), **spelled))
    assert (problem.out_dtype, problem.acc_dtype, problem.scaling) == key


@pytest.mark.parametrize(
    ("text", "name"),
    [("GELU_BIAS", "bias+gelu"), ("relu, beta alpha", "alpha+beta+relu"), ("bias+SwiGLU", "bias+gated_silu"),
     ("gated-silu", "gated_silu"), ("bias_gelu_erf", "bias+gelu_erf"), ("GeGLU", "gated_gelu"), ("gelu_tanh", "gelu"),
     ("gated gelu, bias", "bias+gated_gelu"), ("gated_gelu_erf", "gated_gelu_erf"), ("", "none"), ("None", "none")],
)  # fmt: skip
def test_an_epilogue_has_one_name_however_it_is_written(text, name):
    assert make_problem((8, 16, 8), epilogue=text).epilogue == name


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "fp64"}, "No kernel takes fp64 operands. Use fp32"),
        ({"out_dtype": "int8"}, "No kernel stores int8"),
        ({"out_dtype": "int32"}, "Only int8 operands"),
        ({"dtype": "int8", "out_dtype": "int32", "epilogue": "relu"}, "exact sum.*Store fp32"),
        ({"fast_accum": True}, "for fp8 operands"),
        ({"batch": 65536}, "at most 65,535"),
        ({"epilogue": "bias+tanh"}, "tanh.*from: alpha"),
        ({"epilogue": "relu+gelu"}, "one activation"),
        ({"epilogue": "gated_silu", "layout": "tn"}, "Use the layout tt"),
        ({"epilogue": "gated_silu"}, "so that N is 32"),
        ({"epilogue": "gated_silu", "dtype": "fp8", "scaling": "block"}, "so that N is 128"),
        ({"scaling": "row"}, "for 8-bit operands.*alpha"),
        ({"dtype": "fp8", "scaling": "none"}, "Use tensor scaling"),
        ({"dtype": "int8", "scaling": "block"}, "Use row scaling"),
        ({"dtype": "fp8", "scaling": "block", "fast_accum": True}, "Leave out fast"),
        ({"dtype": "fp8", "scaling": "row", "batch": 2}, "Use tensor scaling, or no batch"),
        ({"dtype": "fp8"}, "e4m3 needs sm_89.*sm_80. Use int8 or bf16"),
        ({"out_dtype": "e5m2"}, "Storing fp8 needs sm_89.*Store bf16"),
        ({"group_size": 32}, "for quantised weights"),
        ({"weights": "int4", "group_size": 64}, "group size 64 does not divide K, which is 8"),
        ({"weights": "int4", "group_size": 96}, "No kernel has groups of 96"),
        ({"weights": "int8", "dtype": "int8"}, "take no int8 activations. Use bf16 or fp16"),
        ({"weights": "2:4"}, "Pad K to 16"),
        ({"experts": 2000}, "up to 1,024 experts"),
        ({"experts": 2, "dtype": "int8"}, "Experts take bf16"),
        ({"experts": 2, "layout": "tn"}, "Experts take the layout nt"),
        ({"experts": 2, "dtype": "fp8"}, "multiple of 16"),
        ({"experts": 2}, "experts need sm_90.*Make a call for each"),
    ],
)
def test_what_no_kernel_does_is_refused_with_the_nearest_thing_that_works(change, words):
    with pytest.raises(UnsupportedError, match=words):
        require_supported(make_problem((8, 24, 8), **change), typical_gpu("sm_80"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layout": "nn"}, "the layout nt"),
        ({"batch": 4}, "with no batch"),
        ({"experts": 4, "dtype": "fp8"}, "Packed experts are quantised or bf12, with 16-bit activations"),
        ({"weights": "mxfp4", "group_size": 128}, "mxfp4 has groups of 32"),
        ({"weights": "fp8", "zero_points": True}, "for integer weights"),
        ({"dtype": "fp8", "scaling": "block"}, "Use tensor or row scaling"),
        ({"dtype": "int8", "group_size": 64}, "On sm_80, 8-bit activations need groups of 128"),
        ({"weights": "sparse"}, "2:4 need sm_90"),
    ],
)
def test_what_no_packed_weight_does_is_refused(change, words):
    with pytest.raises(UnsupportedError, match=words):
        require_supported(make_problem((8, 24, 256), **{"weights": "int4"} | change), typical_gpu("sm_80"))


def test_experts_are_tuned_on_one_fixed_draw_and_only_the_busy_ones_count():
    problem = make_problem((6, 32, 64), experts=8)
    assert problem.expert_rows == (1, 1, 1, 1, 0, 1, 0, 1)
    assert problem.stand_in == make_problem((1, 32, 64), batch=6)
    assert problem.moved_bytes == sum(problem.stand_in.operand_bytes) + 4 * 8


@pytest.mark.parametrize(("dtype", "dense"), [("fp16", "fp16"), ("int8", "bf16"), ("e4m3", "bf16")])
def test_a_packed_weights_stand_in_is_dense_and_16_bits_wide(dtype, dense):
    assert make_problem((4, 8, 192), dtype, weights="int4").stand_in == make_problem((4, 8, 192), dense)
