"""Runs sampled kernels on operands made by NumPy, and judges them without the harness.

Allocations are exact, with no guard bytes, so that compute-sanitizer sees any access past an edge.
"""

import itertools
import sys
from functools import partial

import numpy as np
import pytest

from tests.gpu.numpy_formats import decode
from tests.gpu.numpy_gemm import Case
from tests.support import build_all, sample_configs
from tests.varieties import SERVING, VARIETIES, varied
from tuner._core.arguments import CALL_VALUES
from tuner._core.formats import LAYOUTS
from tuner._core.kernel import dense_symbols
from tuner._core.plan import evaluate
from tuner._core.problem import make_problem
from tuner._core.support import why_unsupported
from tuner._gpu import context, device
from tuner._gpu.driver import checked, cu
from tuner._gpu.executor import LoadedPlan
from tuner._kernels.families import FAMILIES, Gemv, Mma, Simt, Skinny, Wgmma
from tuner._measure.harness import POISON, Harness, compile_harness
from tuner._measure.tolerance import make_data, tolerance

SHAPES = [(200, 264, 328), (21, 75, 72), (67, 35, 51), (66, 132, 50), (1, 1, 1)]


def upload(bits, padding=0):
    """Pads every row but the last with poison, and returns the address and the size."""
    rows = np.ascontiguousarray(bits).reshape(-1, bits.shape[-1]).view(np.uint8)
    padded = np.pad(rows, ((0, 0), (0, padding * bits.itemsize)), constant_values=POISON).ravel()
    data = np.ascontiguousarray(padded[: padded.size - padding * bits.itemsize])
    address = context.allocate(data.nbytes)
    checked(cu.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))
    checked(cu.cuCtxSynchronize())
    return address, data.nbytes


def place(problem, case, padding):
    """The symbols of the inputs on the device."""
    data, padded = make_data(problem), {"a": padding, "b": padding * (not problem.is_packed), "addend": padding}
    symbols = {name: upload(bits, padded.get(name, 0))[0] for name, bits in case.inputs.items()}
    for name, (_, rows, columns) in (
        ("a", case.inputs["a"].shape),
        ("b", case.inputs["b"].shape),
        ("c", case.exact.shape),
    ):
        symbols |= {f"ld{name}": columns + padding, f"stride_{name}": rows * (columns + padding)}
    return symbols | data.numbers


def check(problem, padded_kernels, gpu, stream, harness):
    case, bits = Case(problem), np.dtype(f"u{problem.out_bytes}")
    product = context.allocate(4 * case.product.size)
    harness.reference(problem, place(problem, case, 0), product)
    reference = np.frombuffer(
        stream.read(product, 4 * case.product.size), np.int32 if problem.out_dtype == "int32" else np.float32
    )
    np.testing.assert_allclose(reference, case.product.ravel(), rtol=1e-6, atol=1e-9)

    for kernel, padding in padded_kernels:
        c, c_bytes = upload(np.full(case.exact.shape, np.iinfo(bits).max, bits), padding)
        symbols = dense_symbols(problem, gpu.sm_count) | place(problem, case, padding) | {"c": c}
        workspace_bytes = evaluate(kernel.plan.workspace_bytes, symbols)
        symbols["workspace"] = context.allocate(workspace_bytes) if workspace_bytes else 0
        symbols["amax"] = upload(np.float32([0]))[0]
        bound = LoadedPlan(kernel.cubin, kernel.plan).bind(symbols)
        outputs = set()
        for _ in range(2):
            bound.enqueue({name: symbols[name] for name in CALL_VALUES}, stream.handle)
            outputs.add(stream.read(c, c_bytes))
        label = f"{problem} {kernel.variant.family} {kernel.variant.config} padded by {padding}"
        print(label, flush=True)
        assert len(outputs) == 1, f"{label} is not deterministic"
        flat = np.pad(np.frombuffer(outputs.pop(), bits), (0, padding), constant_values=np.iinfo(bits).max)
        rows = flat.reshape(problem.batch, problem.m, problem.out_n + padding)
        assert (rows[..., problem.out_n :] == np.iinfo(bits).max).all(), f"{label} wrote between the rows"
        error = abs(decode(np.ascontiguousarray(rows[..., : problem.out_n]), problem.out_dtype) - case.exact)
        relative, _, floor = tolerance(problem)
        assert (error <= case.slack + relative * (abs(case.exact) + case.slack) + floor).all(), f"{label} is wrong"
        if "amax" in problem.extra_bytes:
            assert np.frombuffer(stream.read(symbols["amax"], 4), np.float32)[0] == pytest.approx(
                case.amax, 0.01, 0.02
            ), label


def sampled(gpu):
    for index, (layout, shape) in enumerate(itertools.product(LAYOUTS, SHAPES)):
        problem = make_problem(shape, ["bf16", "fp16"][index % 2], layout)
        yield problem, [c for name in FAMILIES for c in sample_configs(name, problem, gpu, 1 if name == "mma" else 3)]


def each_variety(gpu, names=VARIETIES):
    for name, shape in itertools.product(names, [(24, 144, 400), (67, 35, 151)]):
        if not why_unsupported(problem := varied(name, shape), gpu):
            yield problem, [config for family in FAMILIES for config in sample_configs(family, problem, gpu, 1)]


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
            Wgmma(64, 32, 32, 2, store_buffers=0, cluster_k=2),
            Wgmma(48, 64, 32, 2, swap=1, tail=16),
        ],
        (8, 16 * gpu.sm_count * 2 + 16, 40): [
            Wgmma(64, 16, 16, 2, store_buffers=1, overlap=overlap) for overlap in ("defer", "pingpong", "twin")
        ],
        (8, 201, 35): [Wgmma(64, 208, 16, 2, store_buffers=buffers) for buffers in (1, 2)],
    }
    varied_cases = {
        varied("fp8 blocks", (24, 80, 400)): [
            Wgmma(64, 32, 128, 2),
            Wgmma(64, 32, 128, 2, staged_scales=1),
            Skinny(24, 40, 128, 2),
        ],
        varied("to fp8", (8, 304, 40)): [Wgmma(64, 160, 16, 2, store_buffers=1)],
        varied("int4", (24, 72, 384)): [
            Skinny(24, 40, 64, 2),
            Skinny(8, 40, 64, 1, teams=2),
            Skinny(8, 80, 64, 1, split=2, teams=2),
            Wgmma(24, 64, 64, 2, cluster_n=2, swap=1),
        ],
        varied("int4 by int8", (8, 40, 384)): [Skinny(8, 40, 128, 2)],
        varied("bf12", (8, 40, 384)): [Skinny(8, 40, 64, 2, split=2), Wgmma(8, 64, 64, 2, swap=1)],
        varied("normed", (12, 40, 192)): [Skinny(16, 40, 32, 2), Skinny(16, 72, 32, 2, split=2)],
        varied("normed int4", (8, 48, 384)): [Skinny(8, 48, 64, 1, teams=2)],
        varied("sparse", (8, 40, 192)): [Skinny(8, 40, 64, 2)],
        varied("experts", (24, 32, 96)): [Wgmma(128, 32, 32, 2)],
        varied("fp32", (24, 40, 30)): [Simt(32, 32, 8, 4, 4)],
    }
    for problem, configs in ({make_problem(shape): configs for shape, configs in cases.items()} | varied_cases).items():
        if why_unsupported(problem, gpu):
            continue
        yield problem, [config for config in configs if config.reject_family(problem, gpu) is None]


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
    choices = {"--few": (each_protocol, [0]), "--varied": (each_variety, [0, 16])}
    choices["--serving"] = partial(each_variety, names=SERVING), [0, 16]
    main(*(choices[sys.argv[1]] if sys.argv[1:] else (sampled, [0, 8])))
