"""Copies of A and B in workspace, for when their own rows are too unaligned for TMA."""

from functools import lru_cache
from typing import NamedTuple

from tuner._families.launch import CHUNK, MAX_COUNT, aligned, step, stored_shape
from tuner._hardware import Gpu
from tuner._kernel import Knob
from tuner._plan import Expr, Precondition, Scalar, Step, evaluate
from tuner._problem import Problem

LINE = 64  # elements in a 128-byte cache line
_THREADS = 256
_CHUNKS = 2  # for each thread
_ALIGNMENT_BYTES = 256


class Source(NamedTuple):
    """Where TMA finds a matrix."""

    address: Expr
    ld: Expr
    # A copy counts its padding of zeros, since TMA reads those faster than it makes its own.
    columns: Expr


class Repack(NamedTuple):
    problem: Problem
    # Which of "a" and "b" are copied, in the order in which they lie in workspace.
    operands: str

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
        return {"repacks": len(self.operands), "repack_threads": _THREADS, "repack_chunks": _CHUNKS}

    @property
    def preconditions(self) -> list[Precondition]:
        rules = [rule for x in "ab" for rule in aligned(self.problem, x, 1 if x in self.operands else CHUNK)]
        return rules + [Precondition(self._chunks(operand), maximum=MAX_COUNT) for operand in self.operands]

    def source(self, operand: str) -> Source:
        if operand not in self.operands:
            return Source(operand, f"ld{operand}", stored_shape(self.problem, operand)[0])
        before = self._replace(operands=self.operands.partition(operand)[0])
        ld: Expr = "mul", self._pitch(operand), CHUNK
        return Source(("add", "workspace", before.workspace_bytes), ld, ld)

    def steps(self, gpu: Gpu) -> list[Step]:
        if not self.operands:
            return []
        arguments: list[Scalar] = []
        blocks: list[Expr] = []
        for operand in "ab":
            columns, rows = stored_shape(self.problem, operand)
            arguments += Scalar("pointer", operand), Scalar("i64", f"ld{operand}")
            arguments += Scalar("i32", columns), Scalar("i32", rows)
            arguments += Scalar("pointer", self.source(operand).address), Scalar("i32", self._pitch(operand))
            blocks.append(("ceil_div", self._chunks(operand), _THREADS * _CHUNKS) if operand in self.operands else 0)
        arguments.append(Scalar("i32", blocks[0]))
        return [step("repack", gpu, blocks=("add", blocks[0], blocks[1]), threads=_THREADS, arguments=arguments)]

    def _pitch(self, operand: str) -> Expr:
        """In chunks. Rows fill whole cache lines, or the least of TMA's narrower panels that holds them."""
        columns = stored_shape(self.problem, operand)[0]
        unit = next((width for width in (16, 32) if getattr(self.problem, columns) <= width), LINE)
        return "mul", ("ceil_div", columns, unit), unit // CHUNK

    def _chunks(self, operand: str) -> Expr:
        return "mul", self._pitch(operand), stored_shape(self.problem, operand)[1]

    def _bytes(self, operand: str) -> Expr:
        return "mul", ("ceil_div", self._chunks(operand), _ALIGNMENT_BYTES // 16), _ALIGNMENT_BYTES


@lru_cache(maxsize=16)
def _copied_bytes(repack: Repack) -> int:
    return evaluate(repack.workspace_bytes, {size: getattr(repack.problem, size) for size in "mnk"})


@lru_cache(maxsize=16)
def repack_for(problem: Problem, alignment: int = CHUNK) -> Repack:
    """Copies each operand whose leading dimension is not a multiple of `alignment`."""
    return Repack(problem, "a" * bool(problem.lda % alignment) + "b" * bool(problem.ldb % alignment))
