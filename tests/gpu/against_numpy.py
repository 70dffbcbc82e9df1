"""Runs sampled kernels on operands made by NumPy, and judges them without the harness.

Allocations are exact, with no guard bytes, so that compute-sanitizer sees any access past an edge.
"""

import itertools
import sys

import numpy as np

from tests.support import build_all, sample_configs
from tuner._families import FAMILIES, Gemv, Mma, Skinny, Wgmma
from tuner._gpu import context, device
from tuner._gpu.driver import checked, cu
from tuner._gpu.executor import LoadedPlan
from tuner._kernel import dense_symbols
from tuner._measure.harness import Harness, compile_harness
from tuner._measure.tolerance import tolerance
from tuner._plan import ADDRESSES, evaluate
from tuner._problem import LAYOUTS, make_problem

SHAPES = [(200, 264, 328), (21, 75, 72), (67, 35, 51), (66, 132, 50), (1, 1, 1)]
NAN = 0x7FFF


def to_bits(values, dtype):
    if dtype == "fp16":
        return values.astype(np.float16).view(np.uint16)
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bits(bits, dtype):
    values = bits.view(np.float16) if dtype == "fp16" else (bits.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def upload(bits, padding):
    """Pads every row but the last with NaN, and returns the address and the size."""
    padded = np.pad(bits, ((0, 0), (0, padding)), constant_values=NAN).ravel()
    data = np.ascontiguousarray(padded[: padded.size - padding])
    address = context.allocate(data.nbytes)
    checked(cu.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))
    checked(cu.cuCtxSynchronize())
    return address, data.nbytes


def check(problem, padded_kernels, gpu, stream, harness):
    rng = np.random.default_rng(0)
    a, b = (
        to_bits(rng.normal(size=shape), problem.dtype) for shape in ((problem.m, problem.k), (problem.k, problem.n))
    )
    exact = from_bits(a, problem.dtype) @ from_bits(b, problem.dtype)
    stored = [x.T if letter == "t" else x for x, letter in zip((a, b), problem.layout, strict=True)]

    expected = context.allocate(4 * exact.size)
    harness.reference(problem, upload(stored[0], 0)[0], upload(stored[1], 0)[0], expected)
    reference = np.frombuffer(stream.read(expected, 4 * exact.size), np.float32).reshape(exact.shape)
    np.testing.assert_allclose(reference, exact, rtol=1e-6, atol=1e-9)

    for kernel, padding in padded_kernels:
        c, c_bytes = upload(np.full(exact.shape, NAN, np.uint16), padding)
        symbols = dense_symbols(problem, gpu.sm_count)
        symbols |= {ld: symbols[ld] + padding for ld in ("lda", "ldb", "ldc")}
        symbols |= {"a": upload(stored[0], padding)[0], "b": upload(stored[1], padding)[0], "c": c}
        workspace_bytes = evaluate(kernel.plan.workspace_bytes, symbols)
        symbols["workspace"] = context.allocate(workspace_bytes) if workspace_bytes else 0
        bound = LoadedPlan(kernel.cubin, kernel.plan).bind(symbols)
        outputs = set()
        for _ in range(2):
            bound.enqueue([symbols[name] for name in ADDRESSES], stream.handle)
            outputs.add(stream.read(c, c_bytes))
        label = f"{problem} {kernel.variant.config} padded by {padding}"
        print(label, flush=True)
        assert len(outputs) == 1, f"{label} is not deterministic"
        flat = np.pad(np.frombuffer(outputs.pop(), np.uint16), (0, padding), constant_values=NAN)
        rows = flat.reshape(problem.m, problem.n + padding)
        assert (rows[:, problem.n :] == NAN).all(), f"{label} wrote between the rows"
        np.testing.assert_allclose(
            from_bits(rows[:, : problem.n], problem.dtype), exact, *tolerance(problem), err_msg=label
        )


def sampled(gpu):
    for index, (layout, shape) in enumerate(itertools.product(LAYOUTS, SHAPES)):
        problem = make_problem(shape, ["bf16", "fp16"][index % 2], layout)
        yield problem, [c for name in FAMILIES for c in sample_configs(name, problem, gpu, 1 if name == "mma" else 3)]


def each_protocol(gpu):
    """One kernel for each way of sharing shared memory, with rings and buffers that are reused. racecheck is slow."""
    cases = {
        (24, 72, 200): [
            Mma(16, 32, 32, 16, 16, 3),
            Gemv(8, 24, 32, 4),
            Skinny(24, 40, 32, 2, split=3),
            Skinny(16, 64, 32, 2, split=2, multicast=2, swap=0),
            Wgmma(64, 32, 32, 2, cluster_m=2, cluster_n=2, split_k="stream"),
            Wgmma(24, 64, 32, 2, swap=1),
        ],
        (8, 16 * gpu.sm_count * 2 + 16, 40): [
            Wgmma(64, 16, 16, 2, store_buffers=1, overlap=overlap) for overlap in ("defer", "pingpong")
        ],
        (8, 201, 35): [Wgmma(64, 208, 16, 2, store_buffers=buffers) for buffers in (1, 2)],
    }
    for shape, configs in cases.items():
        problem = make_problem(shape)
        yield problem, [config for config in configs if config.unsuited(problem, gpu) is None]


def main(cases, paddings):
    gpu = device.describe(0)
    context.open_context(0)
    stream = context.Stream()
    harness = Harness(compile_harness(gpu), gpu, stream)
    count = 0
    for problem, configs in cases(gpu):
        kernels = build_all(configs, problem, gpu)
        check(problem, itertools.product(kernels, paddings), gpu, stream, harness)
        count += len(kernels)
    print(f"{count} kernels agree with NumPy")


if __name__ == "__main__":
    main(*((each_protocol, [0]) if "--few" in sys.argv else (sampled, [0, 8])))
