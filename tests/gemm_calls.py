"""A NumPy case as the arguments of `Table.gemm`, and the judging of what comes back."""

import numpy as np
import torch

from tests.gpu.numpy_gemm import Case
from tuner._measure.tolerance import make_data, tolerance
from tuner.runtime import PackedWeight
from tuner.runtime._request import TORCH_DTYPES


def tensor(bits, dtype, device):
    data = torch.from_numpy(np.ascontiguousarray(bits).view(np.uint8))
    return data.view(TORCH_DTYPES["fp32" if dtype == "tf32" else dtype]).to(device)


def call_of(problem, device, sizes=None):
    """The case, and the keywords that ask for it."""
    case, data, batch = Case(problem, sizes), make_data(problem), slice(None) if problem.batch > 1 else 0
    inputs, call = (
        case.inputs,
        {"out_dtype": TORCH_DTYPES[problem.out_dtype], "fast_accum": problem.acc_dtype == "fast"},
    )
    each = slice(None) if problem.experts else 0
    for name, letter in zip("ab", problem.layout, strict=True):
        if name == "b" and problem.is_packed:
            call[name] = PackedWeight(torch.from_numpy(inputs[name].ravel())).to(device)
            continue
        stored = tensor(inputs[name], problem.dtype, device)[each if name == "b" and problem.experts else batch]
        call[name] = stored.mT if letter == "t" else stored
    call |= {name: tensor(bits, "fp32", device).mT for name, bits in inputs.items() if name.endswith("_scale")}
    if "b_scale" in call:
        call["b_scale"] = call["b_scale"][each]
    if problem.experts:
        call["expert_rows"] = tensor(inputs["expert_rows"], "int32", device)
    call |= {term: getattr(data, term) for term in problem.terms & {"alpha", "beta"}}
    call["activation"] = problem.activation
    if "bias" in inputs:
        call["bias"] = tensor(inputs["bias"], problem.side_dtype, device)[each]
    if "addend" in inputs:
        call["addend"] = tensor(inputs["addend"], problem.side_dtype, device)[batch]
    if problem.has_prologue:
        call |= {"norm_weight": tensor(inputs["norm_weight"], problem.dtype, device), "norm_epsilon": data.norm_epsilon}
    if "out_scale" in inputs:
        call["amax"] = torch.zeros((), device=device)
    return case, call


def assert_right(result, problem, case, call, slack=0.0):
    """`slack` allows for an algorithm of cuBLASLt's that rounds its partial sums."""
    assert result.dtype == call["out_dtype"]
    assert result.shape == case.exact.shape[problem.batch == 1 :]
    relative, _, floor = tolerance(problem)
    slack += 0.01 * (problem.dtype == "tf32" and result.is_cpu)  # a CPU does not round the operands
    allowed = case.slack + slack * abs(case.exact).max(initial=0)
    error = abs(result.cpu().double().numpy() - case.exact)
    assert (error <= allowed + relative * (abs(case.exact) + allowed) + floor).all()
    if "amax" in call:
        assert abs(call["amax"].item() - case.amax) <= 0.02 * case.amax
