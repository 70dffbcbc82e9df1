"""The launch of the mma.sync kernels, which move operands of every type as 16-bit words."""

from collections.abc import Iterable

from tuner._core.hardware import Gpu
from tuner._core.plan import Expr, Plan, Precondition, Scalar
from tuner._core.problem import MAX_DIMENSION
from tuner._kernels.families.launch import CHUNK_BYTES, make_plan, step
from tuner._kernels.families.repack import Repack


def words_plan(
    repack: Repack, gpu: Gpu, *, blocks: Expr, threads: int, shared_bytes: int, rules: Iterable[Precondition]
) -> Plan:
    """`rules` are those of A and B."""
    problem, width = repack.problem, repack.problem.element_bytes
    a, b = repack.source("a"), repack.source("b")

    def words(elements: Expr) -> Expr:
        """Other types come in whole chunks, which a copy fills up with zeros."""
        return elements if width == 2 else ("mul", ("ceil_div", elements, CHUNK_BYTES // width), CHUNK_BYTES // 2)

    arguments = (
        *(Scalar("pointer", address) for address in (a.address, b.address, "c")),
        *(Scalar("i32", size) for size in ("m", "n", words("k"))),
        *(Scalar("i64", ld) for ld in (words(a.ld), words(b.ld), "ldc")),
    )
    gemm = step(
        "gemm",
        problem,
        gpu,
        blocks=blocks,
        threads=threads,
        shared_bytes=shared_bytes,
        arguments=arguments,
        strides=(a.stride, b.stride, "stride_c"),
    )
    fits = Precondition(words("k"), maximum=MAX_DIMENSION)
    return make_plan(problem, [*repack.steps(gpu), gemm], (*rules, fits), repack.workspace_bytes)
