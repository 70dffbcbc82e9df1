"""Copies of A and B in workspace, for when the tensor cores' loads cannot read them as they are."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.kernel import Knob, dense_symbols
from tuner._core.plan import Expr, Precondition, Scalar, Step, evaluate
from tuner._core.problem import Problem
from tuner._kernels.families.launch import CHUNK_BYTES, MAX_COUNT, aligned, step, stored_shape

LINE_BYTES = 128
_THREADS = 256
_CHUNKS = 2  # for each thread
_ALIGNMENT_BYTES = 256
_MEMORY_SHARE = 1 / 32


class Source(NamedTuple):
    """Where a kernel finds a matrix."""

    address: Expr
    ld: Expr
    # A copy counts its padding of zeros, since TMA reads those faster than it makes its own.
    columns: Expr
    stride: Expr


class Repack(NamedTuple):
    problem: Problem
    # Which of "a" and "b" are copied, in the order in which they lie in workspace.
    operands: str

    @property
    def seen(self) -> Problem:
        """The problem as the kernel after the copy has it."""
        return as_multiplied(self.problem)

    @property
    def copied_bytes(self) -> int:
        return _copied_bytes(self)

    @property
    def workspace_bytes(self) -> Expr:
        total: Expr = 0
        for operand in self.operands:
            total = "add", total, self._bytes(operand)
        return total

    @property
    def constants(self) -> dict[str, Knob]:
        constants: dict[str, Knob] = {"repack_threads": _THREADS, "repack_chunks": _CHUNKS}
        for operand in "ab":
            constants[f"{operand}_mn_major"] = int(getattr(self.seen, f"{operand}_mn_major"))
            constants[f"transposes_{operand}"] = int(_is_transposed(self.problem, operand))
        return constants | {"repacks": len(self.operands)}

    @property
    def preconditions(self) -> list[Precondition]:
        chunk = CHUNK_BYTES // self.problem.element_bytes
        rules = [rule for x in "ab" for rule in aligned(self.problem, x, 1 if x in self.operands else chunk)]
        return rules + [Precondition(self._chunks(operand), maximum=MAX_COUNT) for operand in self.operands]

    def is_too_large(self, gpu: Gpu) -> bool:
        return self.copied_bytes > gpu.memory_bytes * _MEMORY_SHARE

    def source(self, operand: str) -> Source:
        columns, rows = stored_shape(self.seen, operand)
        if operand not in self.operands:
            return Source(operand, f"ld{operand}", columns, f"stride_{operand}")
        before = self._replace(operands=self.operands.partition(operand)[0])
        ld: Expr = "mul", self._pitch(operand), CHUNK_BYTES // self.problem.element_bytes
        return Source(("add", "workspace", before.workspace_bytes), ld, ld, ("mul", ld, rows))

    def steps(self, gpu: Gpu) -> list[Step]:
        if not self.operands:
            return []
        arguments: list[Scalar] = []
        blocks: list[Expr] = []
        for operand in "ab":
            columns, rows = stored_shape(self.seen, operand)
            arguments += Scalar("pointer", operand), Scalar("i64", f"ld{operand}")
            arguments += Scalar("i32", columns), Scalar("i32", rows)
            arguments += Scalar("pointer", self.source(operand).address), Scalar("i32", self._pitch(operand))
            blocks.append(("ceil_div", self._chunks(operand), _THREADS * _CHUNKS) if operand in self.operands else 0)
        arguments.append(Scalar("i32", blocks[0]))
        total: Expr = "add", blocks[0], blocks[1]
        return [step("repack", self.problem, gpu, blocks=total, threads=_THREADS, arguments=arguments)]

    def _pitch(self, operand: str) -> Expr:
        """Returns the copy's row length in chunks.

        Rows fill whole cache lines, or the least of TMA's narrower panels that holds them.
        """
        columns, width = stored_shape(self.seen, operand)[0], self.problem.element_bytes
        row_bytes = getattr(self.seen, f"ld{operand}") * width
        unit_bytes = next((unit for unit in (32, 64) if row_bytes <= unit), LINE_BYTES)
        return "mul", ("ceil_div", columns, unit_bytes // width), unit_bytes // CHUNK_BYTES

    def _chunks(self, operand: str) -> Expr:
        """Counts the chunks in the copy of one product of a batch."""
        return "mul", self._pitch(operand), stored_shape(self.seen, operand)[1]

    def _bytes(self, operand: str) -> Expr:
        chunks: Expr = ("mul", self._chunks(operand), "batch") if self.problem.batch > 1 else self._chunks(operand)
        return "mul", ("ceil_div", chunks, _ALIGNMENT_BYTES // CHUNK_BYTES), _ALIGNMENT_BYTES


@lru_cache(maxsize=16)
def as_multiplied(problem: Problem) -> Problem:
    """The tensor cores take only 16-bit operands with M or N contiguous."""
    return problem if problem.element_bytes == 2 else replace(problem, layout="nt")


def _is_transposed(problem: Problem, operand: str) -> bool:
    return stored_shape(problem, operand) != stored_shape(as_multiplied(problem), operand)


@lru_cache(maxsize=16)
def _copied_bytes(repack: Repack) -> int:
    return evaluate(repack.workspace_bytes, dense_symbols(repack.problem, 1))


@lru_cache(maxsize=16)
def repack_for(problem: Problem, alignment_bytes: int = CHUNK_BYTES) -> Repack:
    """Copies each operand that is the wrong way round, or whose rows are not a multiple of `alignment_bytes` apart."""
    if problem.is_packed or problem.experts:  # those have aligned rows
        return Repack(problem, "")
    unaligned = {x: getattr(problem, f"ld{x}") * problem.element_bytes % alignment_bytes for x in "ab"}
    return Repack(problem, "".join(x for x in "ab" if unaligned[x] or _is_transposed(problem, x)))
