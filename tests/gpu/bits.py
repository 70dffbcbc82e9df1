"""Runs a kernel on given bits. As a program, it records the outputs that replay is tested against without a GPU.

python -m tests.gpu.bits
"""

import numpy as np

from tests.gpu.against_numpy import upload
from tests.replay.cases import CASES, RECORDING, SCALES, operands, sampled
from tests.support import build_all
from tuner._core.arguments import CALL_VALUES
from tuner._core.kernel import dense_symbols
from tuner._core.plan import evaluate
from tuner._gpu import context, device
from tuner._gpu.executor import LoadedPlan
from tuner._kernels.builder import compile_threads
from tuner._replay.floats import bits_type


def device_bits(kernel, problem, gpu, stream):
    a, b = operands(problem)
    inputs = {"a": a.T if problem.a_mn_major else a, "b": b.T if problem.b_mn_major else b}
    inputs |= {"a_scale": SCALES[0][None], "b_scale": SCALES[1][None]}
    symbols = dense_symbols(problem, gpu.sm_count) | {name: upload(bits)[0] for name, bits in inputs.items()}
    symbols["c"] = context.allocate(problem.operand_bytes[2])
    symbols["workspace"] = context.allocate(max(1, evaluate(kernel.plan.workspace_bytes, symbols)))
    LoadedPlan(kernel.cubin, kernel.plan).bind(symbols).enqueue({x: symbols[x] for x in CALL_VALUES}, stream.handle)
    output = stream.read(symbols["c"], problem.operand_bytes[2])
    return np.frombuffer(output, bits_type(problem.out_dtype)).reshape(problem.m, problem.n)


def main():
    gpu = device.describe(0)
    context.open_context(0)
    stream = context.Stream()
    with compile_threads() as threads:
        built = list(threads.map(lambda case: build_all([case[1]], case[0], gpu), CASES.values()))
    outputs = {
        name: device_bits(kernel, problem, gpu, stream)[np.ix_(*sampled(problem))]
        for (name, (problem, _)), (kernel,) in zip(CASES.items(), built, strict=True)
    }
    np.savez_compressed(RECORDING, gpu=gpu.name, sm_count=gpu.sm_count, **outputs)


if __name__ == "__main__":
    main()
