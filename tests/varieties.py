"""Problems that between them use every type, scaling, epilogue, output and kind of weight, without their shapes."""

from tuner._core.problem import make_problem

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
    "gated gelu": {"dtype": "bf16", "epilogue": "bias+gated_gelu"},
    "gelu erf": {"dtype": "fp16", "epilogue": "bias+gelu_erf", "out_dtype": "fp32"},
    "fp32 gelu erf": {"dtype": "fp32", "epilogue": "gelu_erf"},
    "to fp8": {"dtype": "bf16", "out_dtype": "e4m3"},
    "to e5m2": {"dtype": "fp16", "out_dtype": "e5m2", "epilogue": "silu", "layout": "tn", "batch": 2},
    "batch": {"dtype": "bf16", "layout": "nn", "batch": 5},
}
SERVING = {
    "int4": {"weights": "int4", "group_size": 128},
    "int4 zeros": {"dtype": "fp16", "weights": "int4", "group_size": 32, "zero_points": True, "epilogue": "beta+bias"},
    "int4 gated": {"weights": "int4", "group_size": 64, "zero_points": True, "epilogue": "gated_gelu"},
    "int8 weights": {"weights": "int8", "group_size": 128, "out_dtype": "fp32"},
    "int8 weights zeros": {"weights": "int8", "group_size": 32, "zero_points": True},
    "int8 weights fp16": {"dtype": "fp16", "weights": "int8", "group_size": 64, "out_dtype": "e4m3"},
    "fp8 weights": {"weights": "e4m3", "group_size": 128},
    "fp8 weights fp16": {"dtype": "fp16", "weights": "e4m3", "group_size": 32, "epilogue": "alpha+gelu"},
    "int4 by int8": {"dtype": "int8", "weights": "int4", "group_size": 128, "scaling": "row"},
    "int4 by int8 zeros": {"dtype": "int8", "weights": "int4", "group_size": 64, "zero_points": True},
    "int4 by fp8": {"dtype": "e4m3", "weights": "int4", "group_size": 128, "zero_points": True, "scaling": "row"},
    "int4 by fp8 gated": {"dtype": "e4m3", "weights": "int4", "group_size": 32, "epilogue": "bias+gated_silu"},
    "mxfp4": {"weights": "mxfp4"},
    "mxfp4 fp16": {"dtype": "fp16", "weights": "mxfp4", "epilogue": "bias+gated_silu"},
    "nvfp4": {"weights": "nvfp4", "epilogue": "gated_silu"},
    "nvfp4 fp16": {"dtype": "fp16", "weights": "nvfp4"},
    "bf12": {"weights": "bf12"},
    "bf12 gated": {"weights": "bf12", "epilogue": "bias+gated_silu", "out_dtype": "fp32"},
    "normed": {"prologue": "rms_norm"},
    "normed fp16": {"dtype": "fp16", "prologue": "rms_norm", "epilogue": "beta+bias", "out_dtype": "fp32"},
    "normed int4": {"weights": "int4", "group_size": 128, "prologue": "rms_norm", "epilogue": "gated_silu"},
    "normed bf12": {"weights": "bf12", "prologue": "rms_norm", "epilogue": "bias"},
    "sparse": {"weights": "2:4"},
    "sparse gated": {"dtype": "fp16", "weights": "2:4", "epilogue": "bias+gated_silu"},
    "experts": {"experts": 5},
    "experts nn": {"dtype": "fp16", "layout": "nn", "experts": 70, "epilogue": "beta+bias", "out_dtype": "fp32"},
    "experts gated": {"experts": 33, "epilogue": "bias+gated_silu"},
    "experts fp8": {"dtype": "e4m3", "experts": 3, "out_dtype": "e4m3"},
    "experts fp8 rows": {"dtype": "e4m3", "experts": 8, "scaling": "row", "fast_accum": True},
    "experts fp8 blocks": {"dtype": "e4m3", "experts": 4, "scaling": "block"},
    "experts int4": {"experts": 5, "weights": "int4", "group_size": 128, "epilogue": "gated_silu"},
    "experts int8": {"dtype": "fp16", "experts": 3, "weights": "int8", "group_size": 32, "zero_points": True},
    "experts mxfp4": {"experts": 4, "weights": "mxfp4", "epilogue": "bias"},
    "experts nvfp4": {"experts": 6, "weights": "nvfp4"},
    "experts bf12": {"experts": 5, "weights": "bf12"},
    "experts bf12 gated": {"experts": 3, "weights": "bf12", "epilogue": "bias+gated_silu"},
}
EVERY_KIND = VARIETIES | SERVING


def varied(name, shape):
    """N and K are rounded up where a gate, a packed weight, experts or a prologue need that."""
    problem, (m, n, k) = make_problem(shape, **EVERY_KIND[name]), shape
    whole_eights = problem.experts and (problem.b_mn_major or problem.is_packed)
    n_unit = problem.gated_multiple if problem.is_gated else 8 if whole_eights else 1
    k_unit = problem.packing.span if problem.is_packed else 16 if problem.experts else 8 if problem.has_prologue else 1
    return make_problem((m, n + -n % n_unit, k + -k % k_unit), **EVERY_KIND[name])


# The varieties on which each of wgmma's rare options is tried.
_DENSE_A = ["fp8 blocks", "fp8 blocks gated", "to fp8", "normed"]
_EXPERTS = ["experts", "experts nn", "experts gated", "experts fp8", "experts fp8 rows", "experts fp8 blocks"]
RARE_VARIETIES = {
    "tail": [*_DENSE_A, *_EXPERTS],
    "twin": [*_DENSE_A, "int4", "experts"],
    "cluster_k": [*_DENSE_A, "int4", "bf12"],
    "staged_scales": ["fp8 blocks", "fp8 blocks gated"],
}
