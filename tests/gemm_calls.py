"""A NumPy case as the arguments of `Table.gemm`, and the judging of what comes back."""

import numpy as np
import torch

from tests.gpu.numpy_gemm import Case
from tuner._measure.tolerance import make_data, tolerance
from tuner.runtime._request import TORCH_DTYPES


def tensor(bits, dtype, device):
    data = torch.from_numpy(np.ascontiguousarray(bits).view(np.uint8))
    return data.view(TORCH_DTYPES["fp32" if dtype == "tf32" else dtype]).to(device)


def call_of(problem, device):
    """The case, and the keywords that ask for it."""
    case, data, batch = Case(problem), make_data(problem), slice(None) if problem.batch > 1 else 0
    inputs, call = (
        case.inputs,
        {"out_dtype": TORCH_DTYPES[problem.out_dtype], "fast_accum": problem.acc_dtype == "fast"},
    )
    for name, letter in zip("ab", problem.layout, strict=True):
        stored = tensor(inputs[name], problem.dtype, device)[batch]
        call[name] = stored.mT if letter == "t" else stored
    call |= {name: tensor(bits, "fp32", device).t() for name, bits in inputs.items() if name.endswith("_scale")}
    call |= {term: getattr(data, term) for term in problem.terms & {"alpha", "beta"}}
    call["activation"] = problem.activation
    if "bias" in inputs:
        call["bias"] = tensor(inputs["bias"], problem.side_dtype, device)[0]
    if "addend" in inputs:
        call["addend"] = tensor(inputs["addend"], problem.side_dtype, device)[batch]
    if "out_scale" in inputs:
        call["amax"] = torch.zeros((), device=device)
    return case, call


def assert_right(result, problem, case, call, slack=0.0):
    """`slack` allows for PyTorch rounding the product before the epilogue."""
    assert result.dtype == call["out_dtype"]
    assert result.shape == case.exact.shape[problem.batch == 1 :]
    relative, _, floor = tolerance(problem)
    allowed = case.slack + slack * abs(case.exact).max()
    error = abs(result.cpu().double().numpy() - case.exact)
    assert (error <= allowed + relative * (abs(case.exact) + allowed) + floor).all()
    if "amax" in call:
        assert abs(call["amax"].item() / case.amax - 1) < 0.02
