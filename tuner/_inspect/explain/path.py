"""Whether a problem reaches the tensor cores as it is stored, and if not, what would."""

from dataclasses import replace
from typing import NamedTuple

from tuner._core.hardware import HOPPER, TENSOR_CORE_CAPABILITY, Gpu
from tuner._core.problem import Problem
from tuner._core.support import why_unsupported
from tuner._kernels.families.launch import CHUNK_BYTES
from tuner._kernels.families.repack import as_multiplied


class Path(NamedTuple):
    """`nearest` is the closest problem with none of the `obstacles`, if there is one."""

    tensor_cores: bool
    obstacles: list[str]
    nearest: Problem | None = None


def find_path(problem: Problem, gpu: Gpu) -> Path:
    if reason := why_unsupported(problem, gpu):
        return Path(False, [reason])
    if gpu.capability < TENSOR_CORE_CAPABILITY:
        return Path(False, [f"Our tensor-core kernels need sm_{TENSOR_CORE_CAPABILITY}, so the CUDA cores run it."])
    if problem.dtype == "fp32":
        obstacle = "No tensor core multiplies fp32 without rounding it, so the CUDA cores run it."
        return Path(False, [obstacle], _padded(as_multiplied(replace(problem, dtype="tf32"))))
    obstacles = []
    turned = as_multiplied(problem)
    for name, letter, needed in zip("AB", problem.layout, turned.layout, strict=True):
        row_bytes = getattr(problem, f"ld{name.lower()}") * problem.element_bytes
        if letter != needed:
            obstacles.append(
                f"They read {problem.dtype} only with K contiguous, so {name} is transposed on every call."
            )
        elif row_bytes % CHUNK_BYTES:
            narrow = problem.element_bytes == 2 and gpu.arch != HOPPER
            cost = "read with narrow loads" if narrow else "copied on every call"
            obstacles.append(f"{name}'s rows are {row_bytes:,} bytes, not a multiple of 16, so it is {cost}.")
    if (row_bytes := problem.out_n * problem.out_bytes) % CHUNK_BYTES:
        obstacles.append(
            f"C's rows are {row_bytes:,} bytes, not a multiple of 16, so it is written with narrow stores."
        )
    return Path(True, obstacles, _padded(turned) if obstacles else None)


def _padded(problem: Problem) -> Problem:
    chunk = CHUNK_BYTES // problem.element_bytes
    out_chunk = CHUNK_BYTES // problem.out_bytes * (2 if problem.is_gated else 1)
    m_unit, n_unit = chunk if problem.a_mn_major else 1, max(out_chunk, chunk if problem.b_mn_major else 1)
    k_unit = 1 if problem.a_mn_major and problem.b_mn_major else chunk
    m, n, k = (size + -size % unit for size, unit in ((problem.m, m_unit), (problem.n, n_unit), (problem.k, k_unit)))
    return replace(problem, m=m, n=n, k=k)
