"""What the shared pieces of the templates know about a problem.

The sizes are not among them: compiling N and K in gains nothing, and without them one kernel serves many shapes.
"""

from tuner._core.activations import ACTIVATIONS
from tuner._core.checksums import CHECKSUM, REPORT_BYTES
from tuner._core.formats import DTYPES, WEIGHTS
from tuner._core.kernel import Knob
from tuner._core.packing import BF16_SHORTFALL, HEADER_BYTES, USUAL_POSITIONS
from tuner._core.problem import Problem
from tuner._kernels.families import normalising
from tuner._kernels.families.launch import vector


def problem_constants(problem: Problem) -> dict[str, Knob]:
    types = {"in_type": problem.dtype, "out_type": problem.out_dtype, "side_type": problem.side_dtype}
    types["sum_type"] = "int32" if (problem.dtype, problem.is_packed) == ("int8", False) else "fp32"
    flags = {
        **{term: term in problem.terms for term in ("alpha", "beta", "bias", CHECKSUM)},
        "fused": problem.is_fused,
        "takes_extras": problem.takes_extras,
        "is_bf12": problem.is_bf12,
        "gated": problem.is_gated,
        "batched": problem.batch > 1,
        "packed": problem.is_packed,
        "widens": False,
        "triggers_late": False,
        "row_factors": problem.has_row_factors,
        "promotes": problem.promotes,
        "a_mn_major": problem.a_mn_major,
        "b_mn_major": problem.b_mn_major,
    }
    return {
        **{name: DTYPES[dtype].ptx_name for name, dtype in types.items()},
        **{name: int(flag) for name, flag in flags.items()},
        "element_bytes": problem.element_bytes,
        "out_bytes": problem.out_bytes,
        "c_vector": vector(problem.out_n, problem.out_bytes),
        "scaling": problem.scaling,
        "activation": problem.activation or "none",
        "activation_function": ACTIVATIONS[problem.activation].function if problem.activation else "identity",
        "experts": problem.experts,
        "report_bytes": REPORT_BYTES,
        # What only some configs of `wgmma` change.
        **{"tail_columns": 0, "reads_scales": 0, "cluster_shares": 1, "sums_beside": 0},
        "norm_threads": normalising.THREADS * problem.has_prologue,
        **(_packing_constants(problem) if problem.is_packed else {}),
    }


def _packing_constants(problem: Problem) -> dict[str, Knob]:
    return {
        "weights": problem.weights,
        "code_bits": problem.packing.code_bits,
        "span": problem.packing.span,
        "is_fp4": int(problem.is_fp4),
        "scale_fraction_bits": WEIGHTS[problem.weights].scale_fraction_bits,
        "zero_points": int(problem.zero_points),
        "shortfall": BF16_SHORTFALL if problem.is_quantised and problem.dtype == "bf16" else 0,
        "header_bytes": HEADER_BYTES,
        "usual_positions": USUAL_POSITIONS,
    }
