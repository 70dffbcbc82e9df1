"""Compares sampled elements of a kernel's output, bit for bit, with their replay on the CPU."""

import random
import struct

import numpy as np

from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Status
from tuner._gpu.context import Stream
from tuner._measure.bench import Fault
from tuner._measure.harness import Operands
from tuner._replay.floats import Bits, bits_type
from tuner._replay.product import Replay, why_unmodelled
from tuner._store.evidence import shipped_numerics

_SAMPLED_LINES = 8


def require_replayed_bits(kernel: Kernel, problem: Problem, gpu: Gpu, operands: Operands, stream: Stream) -> None:
    """Call it once the kernel has run on these operands. One that replay cannot model passes."""
    found = shipped_numerics().get((gpu.arch, kernel.summation.instruction)) if kernel.summation else None
    if found is None or why_unmodelled(problem, kernel, gpu.arch):
        return
    rng = random.Random(kernel.digest)
    rows, columns = ([*rng.sample(range(x), min(x, _SAMPLED_LINES) - 1), x - 1] for x in (problem.m, problem.n))

    def lines(name: str, chosen: list[int], length: int, ld: int, is_across: bool, dtype: str) -> Bits:
        size = bits_type(dtype).itemsize
        between, along = (size, ld * size) if is_across else (ld * size, size)
        data = b"".join(stream.gather(operands[name] + line * between, length, size, along) for line in chosen)
        return np.frombuffer(data, bits_type(dtype)).reshape(len(chosen), length)

    a = lines("a", rows, problem.k, problem.lda, problem.a_mn_major, problem.dtype)
    b = lines("b", columns, problem.k, problem.ldb, problem.b_mn_major, problem.dtype)
    c = lines("c", rows, problem.n, problem.ldc, False, problem.out_dtype)[:, columns]
    scales = [struct.unpack("f", stream.read(operands[x], 4))[0] for x in ("a_scale", "b_scale") if x in operands]
    scale = float(np.prod(scales, dtype=np.float32))
    if len(wrong := np.argwhere(c != Replay(problem, kernel, gpu.sm_count, found).bits(a, b, rows, columns, scale))):
        place = f"C[{rows[wrong[-1][0]]},{columns[wrong[-1][1]]}]"
        raise Fault(Status.WRONG_RESULT, f"{len(wrong)} of {c.size} sampled elements differ from their replay; {place}")
