"""Any supported problem, with values that only the documented fp32 arithmetic gets right."""

import torch
from hypothesis import strategies as st

from tests.gemm_calls import assert_right, call_of
from tuner._core.activations import ACTIVATIONS
from tuner._core.formats import OPERAND_DTYPES
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported


@st.composite
def _any_problem(draw):
    dtype = draw(st.sampled_from(["fp16", "fp16", *OPERAND_DTYPES]))
    terms = [term for term in ("alpha", "beta", "bias") if draw(st.booleans())]
    forms = [{}, {"batch": 2}, {"experts": 3}, *({"weights": name} for name in ("int4", "int8", "e4m3", "2:4"))]
    return make_problem(
        (draw(st.sampled_from([1, 5, 24])), 256, 256),
        dtype,
        out_dtype=draw(st.sampled_from([None, None, "bf16", "fp16", "fp32", "e4m3", "e5m2"])),
        epilogue="+".join([*terms, draw(st.sampled_from(["none", *ACTIVATIONS]))]),
        scaling=draw(st.sampled_from([None, "row", "block"])) if dtype in ("e4m3", "e5m2", "int8") else None,
        **draw(st.just({}) | st.sampled_from(forms)),
    )


def problems():
    return _any_problem().filter(lambda problem: not why_unsupported(problem))


def assert_follows_the_arithmetic(table, problem, device, reduced):
    """Powers of two that cancel leave the exact result as it was, and take the sums far past fp16's range.

    With `reduced` the program has let PyTorch round its fp32 products, which must not reach into narrower ones.
    """
    case, call = call_of(problem, device)
    if "alpha" in problem.terms and problem.element_bytes > 1:
        gains = {"a": 2**15} if problem.is_packed else {"a": 2**11, "b": 2**11}
        for name, gain in gains.items():
            call[name], call["alpha"] = call[name] * gain, call["alpha"] / gain
    if "b_scale" in call and problem.scaling != "block":
        call["a_scale"], call["b_scale"] = call["a_scale"] * 2.0**100, call["b_scale"] * 2.0**-100
    is_reduced = problem.dtype == "tf32" if problem.element_bytes == 4 else reduced
    torch.set_float32_matmul_precision("high" if is_reduced else "highest")
    try:
        assert_right(table.gemm(**call), problem, case, call)
    finally:
        torch.set_float32_matmul_precision("highest")
