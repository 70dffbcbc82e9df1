"""What the baseline does where cuBLASLt cannot do all of a problem: the library's part, and a pass for the rest."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.plan import Plan, Scalar
from tuner._core.problem import Problem
from tuner._kernels.compiler.cache import compile_cached
from tuner._kernels.compiler.nvrtc import options_for
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families.constants import problem_constants
from tuner._kernels.families.launch import OUTPUT, step

_THREADS = 256


def library_parts(problem: Problem) -> Iterator[Problem]:
    """What to ask of cuBLASLt, from the most to the least."""
    yield problem
    bare = replace(problem, epilogue="none", out_dtype=problem.side_dtype)
    if problem.dtype == "int8":
        yield replace(bare, out_dtype="int32", scaling="none")
        return
    yield bare
    if problem.scaling == "row":  # only Hopper's cuBLASLt has those
        yield replace(bare, out_dtype="fp32", scaling="none")
    if problem.element_bytes == 2:  # it does not turn one 16-bit type into the other
        yield replace(bare, out_dtype="fp32")


def compile_pass(problem: Problem, part: Problem, gpu: Gpu) -> tuple[bytes, Plan]:
    """A kernel that finishes the problem from the dense output of `part`, whose address it takes as `a`."""
    dtype = "int8" if part.out_dtype == "int32" else part.out_dtype
    rest = replace(problem, dtype=dtype, scaling=problem.scaling if part.scaling == "none" else "none")
    count = math.gcd(problem.out_n, 4 if 4 in (part.out_bytes, problem.out_bytes) else 8)
    constants = problem_constants(rest) | {"side_type": problem_constants(problem)["side_type"]}
    constants |= {"count": count, "threads": _THREADS}
    cubin = compile_cached(Templates().render("elementwise", constants), options_for(gpu.arch)).cubin

    runs = problem.out_n // count
    resident = gpu.sm_count * gpu.threads_per_sm // _THREADS
    blocks = min(ceil_div(problem.m * runs, _THREADS), ceil_div(resident, problem.batch))
    numbers = problem.m, problem.n, *divmod(blocks * _THREADS, runs)
    arguments = Scalar("pointer", "a"), *OUTPUT, *(Scalar("i32", number) for number in numbers)
    return cubin, Plan((step("elementwise", rest, gpu, blocks=blocks, threads=_THREADS, arguments=arguments),), ())
