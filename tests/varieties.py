"""Problems that between them use every type, scaling, epilogue and output, without their shapes."""

from tuner._problem import make_problem

VARIETIES = {
    "fp8": {"dtype": "e4m3"},
    "fp8 fast": {"dtype": "e4m3", "fast_accum": True, "out_dtype": "fp32"},
    "fp8 rows": {"dtype": "e5m2", "scaling": "row", "out_dtype": "fp16", "epilogue": "bias+relu", "layout": "nn"},
    "fp8 blocks": {"dtype": "e4m3", "scaling": "block"},
    "fp8 blocks gated": {"dtype": "e4m3", "scaling": "block", "epilogue": "gated_silu", "out_dtype": "e4m3"},
    "int8": {"dtype": "int8"},
    "int8 rows": {"dtype": "int8", "scaling": "row", "epilogue": "bias", "layout": "tn"},
    "tf32": {"dtype": "tf32"},
    "tf32 batch": {"dtype": "tf32", "layout": "tt", "batch": 3, "epilogue": "alpha+beta"},
    "fp32": {"dtype": "fp32"},
    "fp32 batch": {"dtype": "fp32", "layout": "tn", "batch": 2, "epilogue": "beta+silu", "out_dtype": "fp16"},
    "fp32 gated": {"dtype": "fp32", "layout": "tt", "epilogue": "bias+gated_silu"},
    "everything": {"dtype": "bf16", "epilogue": "alpha+beta+bias+gelu"},
    "gated": {"dtype": "bf16", "epilogue": "bias+gated_silu", "batch": 2},
    "gated wide": {"dtype": "fp16", "epilogue": "gated_silu", "out_dtype": "fp32", "layout": "tt"},
    "to fp8": {"dtype": "bf16", "out_dtype": "e4m3"},
    "to e5m2": {"dtype": "fp16", "out_dtype": "e5m2", "epilogue": "silu", "layout": "tn", "batch": 2},
    "batch": {"dtype": "bf16", "layout": "nn", "batch": 5},
}


def varied(name, shape):
    """N is rounded up where a gate needs that."""
    problem, (m, n, k) = make_problem(shape, **VARIETIES[name]), shape
    return make_problem((m, n + -n % problem.gated_multiple, k), **VARIETIES[name]) if problem.is_gated else problem
