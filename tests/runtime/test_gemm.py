"""`Table.gemm` on the CPU, where PyTorch serves every call."""

import pytest

from tests.varieties import VARIETIES, varied

torch = pytest.importorskip("torch")
from tests.gemm_calls import assert_right, call_of  # noqa: E402
from tuner.runtime._request import Request, describe, other_readings  # noqa: E402


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


FP8 = {"a": zeros(4, 256, dtype=torch.float8_e4m3fn), "b": zeros(256, 384, dtype=torch.float8_e4m3fn)}


@pytest.mark.parametrize("name", VARIETIES)
def test_the_fallback_gives_what_numpy_does(table, name):
    problem = varied(name, (9, 150, 140))
    case, call = call_of(problem, "cpu")
    assert_right(table.gemm(**call), problem, case, call)


@pytest.mark.parametrize("name", VARIETIES)
def test_the_arguments_select_the_problem_that_was_tuned(name, allow_tf32):
    problem = varied(name, (9, 150, 140))
    allow_tf32(problem.dtype == "tf32")
    assert vars(describe(Request(**call_of(problem, "cpu")[1]))) == vars(problem) | {"layout": "nt"}


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "scaling"),
    [((), (1, 1), "tensor"), ((4,), (384,), "row"), ((), (1, 384), "row"), ((4, 2), (2, 3), "block")],
)
def test_the_shapes_of_the_scales_say_what_they_are(a_shape, b_shape, scaling):
    assert describe(Request(**FP8, a_scale=zeros(*a_shape), b_scale=zeros(*b_shape))).scaling == scaling


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            {"a_scale": zeros(4, 2), "b_scale": zeros(3, 2)},
            ValueError,
            r"\[4, 1\] and \[1, 384\].*\[4, 2\] and \[2, 3\]",
        ),
        ({"a_scale": zeros(1, dtype=torch.float16)}, TypeError, "Scales are torch.float32"),
        ({"a_scale": 0.5}, TypeError, "a_scale is a float"),
        ({"a_scale": zeros(4, 2), "b_scale": zeros(2, 3), "fast_accum": True}, ValueError, "Leave out fast"),
        ({"a": zeros(4, 8), "b": zeros(8, 8), "a_scale": zeros(1)}, ValueError, "Scales are for 8-bit"),
        ({"b": zeros(256, 384)}, TypeError, "one dtype"),
        ({"b": FP8["b"][:9]}, ValueError, r"\[4, 256\] and b is \[9, 384\]"),
        ({"b": FP8["b"][:, :9], "activation": "gated_silu"}, ValueError, "as many gate columns"),
        ({"activation": "tanh"}, ValueError, "relu, gelu"),
        ({"bias": zeros(384)}, TypeError, "must be torch.bfloat16"),
        ({"addend": zeros(384, dtype=torch.bfloat16)}, ValueError, r"must be \[4, 384\]"),
        ({"beta": 2}, ValueError, "Pass addend"),
        ({"amax": zeros(1)}, ValueError, "goes with an fp8 output"),
        ({"out_scale": zeros(2), "out_dtype": "e5m2"}, ValueError, "one torch.float32"),
        ({"out_dtype": "int4"}, TypeError, "out_dtype"),
        ({"out_dtype": torch.int32}, ValueError, "Only int8"),
        ({"out": zeros(4, 384)}, TypeError, "must be torch.bfloat16"),
        ({"out": zeros(4, 8, dtype=torch.bfloat16)}, ValueError, r"must be \[4, 384\]"),
    ],
)
def test_what_does_not_agree_is_named(table, call, error, words):
    with pytest.raises(error, match=words):
        table.gemm(**FP8 | call)


def test_matmul_and_linear_take_8_bit_operands_and_batches(table):
    a, b = torch.full((2, 3, 200), 100, dtype=torch.int8), torch.full((2, 200, 5), -128, dtype=torch.int8)
    expected = torch.full((2, 3, 5), -2_560_000, dtype=torch.int32)
    torch.testing.assert_close(table.matmul(a, b), expected)
    torch.testing.assert_close(table.linear(a, b[0].t()), expected)


@pytest.mark.parametrize("name", ["fp8 blocks gated", "int8 rows", "to fp8"])
def test_no_rows_give_an_empty_result(table, name):
    problem = varied(name, (2, 128, 256))
    _, call = call_of(problem, "cpu")
    call |= {name: call[name][:0] for name in ("a", "a_scale") if name in call}
    assert table.gemm(**call).shape == (0, problem.out_n)


def test_gradients_pass_through_an_epilogue(table):
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 8), (8, 6), (6,)))
    ours = torch.autograd.grad(table.gemm(a, b, bias=bias, alpha=2, activation="silu").sum(), (a, b, bias))
    torch.testing.assert_close(
        ours, torch.autograd.grad(torch.nn.functional.silu(2 * a @ b + bias).sum(), (a, b, bias))
    )


@pytest.mark.parametrize(
    ("m", "k", "n", "shapes", "scalings"),
    [
        (1, 256, 384, ((1, 1), (1, 1)), ["tensor", "row"]),
        (4, 128, 128, ((4, 1), (1, 1)), ["row", "block"]),
        (1, 64, 64, ((1, 1), (1, 1)), ["tensor", "row", "block"]),
        (4, 256, 384, ((), ()), ["tensor"]),
    ],
)
def test_scales_that_fit_several_scalings_are_looked_up_under_each(m, k, n, shapes, scalings):
    request = Request(FP8["a"][:m, :k], FP8["b"][:k, :n], a_scale=zeros(*shapes[0]), b_scale=zeros(*shapes[1]))
    first = describe(request)
    assert [problem.scaling for problem in (first, *other_readings(request, first))] == scalings


NORMED = {"a": zeros(4, 16).half(), "b": zeros(16, 8).half(), "norm_weight": zeros(16).half(), "norm_epsilon": 1e-5}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"norm_epsilon": None}, ValueError, "Give both"),
        ({"norm_weight": None}, ValueError, "Give both"),
        ({"norm_weight": zeros(16)}, TypeError, "must be torch.float16, as a is"),
        ({"norm_weight": zeros(1, 16).half()}, ValueError, r"must be \[16\]"),
        ({"a": zeros(4, 16), "b": zeros(16, 8), "norm_weight": zeros(16)}, ValueError, "takes bf16 or fp16"),
    ],
)
def test_a_norm_that_does_not_agree_is_named(table, change, error, words):
    with pytest.raises(error, match=words):
        table.gemm(**NORMED | change)


def test_a_norm_does_not_overflow_fp16_on_its_way(table):
    a, weight = torch.full((1, 16), 60_000.0).half(), torch.full((16,), 4.0).half()
    assert table.gemm(a, torch.ones(16, 8).half(), norm_weight=weight, norm_epsilon=0).tolist() == [[64] * 8]


def test_a_graph_that_was_saved_before_there_were_norms_still_calls_the_op(table):
    a, b = torch.randn(3, 8), torch.randn(8, 5)
    table.gemm(a, b)
    result = torch.ops.gemm_tuner.gemm(a, b, *[None] * 7, 2.0, None, None, None, False, None, table._number)
    torch.testing.assert_close(result, 2 * a @ b)
