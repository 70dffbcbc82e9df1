"""A problem's operands on the device: one guarded set that is verified, and more to keep L2 cold."""

from typing import NamedTuple

from tuner._errors import UnsupportedError
from tuner._gpu import context
from tuner._hardware import ceil_div
from tuner._measure.bench import Fault
from tuner._measure.harness import POISON, Harness
from tuner._problem import Problem
from tuner._results import Protocol, Status

_GUARD_BYTES = 256 << 10
_ALIGNMENT = 1024
_HEADROOM_BYTES = 512 << 20  # for workspace, modules and graphs


class Operands(NamedTuple):
    a: int
    b: int
    c: int


def require_room(problem: Problem, available_bytes: int, where: str) -> int:
    """Returns the bytes to spare once one set of operands and the fp32 reference are in place."""
    needed = sum(problem.operand_bytes) + 4 * problem.m * problem.n + _HEADROOM_BYTES
    if needed > available_bytes:
        raise UnsupportedError(
            f"{problem} is too large: with its reference it needs {needed / 2**30:,.1f} GiB of GPU memory, "
            f"and {available_bytes / 2**30:.1f} GiB is {where}. Split it along M or N, or use a card with more."
        )
    return available_bytes - needed


class Guarded:
    """An allocation that is poisoned, with a poisoned margin on both sides."""

    def __init__(self, stream: context.Stream, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.whole = context.allocate(size_bytes + 2 * _GUARD_BYTES), size_bytes + 2 * _GUARD_BYTES
        self.address = self.whole[0] + _GUARD_BYTES
        self.margins = (self.whole[0], _GUARD_BYTES), (self.address + size_bytes, _GUARD_BYTES)
        stream.fill(*self.whole, POISON)

    def close(self) -> None:
        context.release(self.whole[0])


class Arena:
    def __init__(self, problem: Problem, protocol: Protocol, harness: Harness, stream: context.Stream) -> None:
        self._problem, self._harness, self._stream = problem, harness, stream
        spare_bytes = require_room(problem, context.free_bytes(), "free")
        a_bytes, b_bytes, c_bytes = (ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in problem.operand_bytes)
        self.set_bytes = a_bytes + b_bytes + c_bytes
        wanted = min(protocol.max_operand_sets, ceil_div(protocol.rotation_bytes, self.set_bytes))
        extra = min(wanted - 1, spare_bytes // self.set_bytes) if protocol.l2 == "cold" else 0

        self._a, self._b, self._c = (Guarded(stream, size) for size in problem.operand_bytes)
        self._expected = context.allocate(4 * problem.m * problem.n)
        self._rotation = context.allocate(max(1, extra * self.set_bytes))
        starts = range(self._rotation, self._rotation + extra * self.set_bytes, self.set_bytes)
        self.sets = [Operands(self._a.address, self._b.address, self._c.address)]
        self.sets += [Operands(start, start + a_bytes, start + a_bytes + b_bytes) for start in starts]
        for index, operands in enumerate(self.sets):
            harness.fill_normal(problem, operands.a, self._a.size_bytes, seed=2 * index)
            harness.fill_normal(problem, operands.b, self._b.size_bytes, seed=2 * index + 1)
        self._compute_reference()
        self._untouchable = self._a.whole, self._b.whole, *self._c.margins
        self._checksum = harness.checksum(self._untouchable)

    def poison_output(self) -> None:
        self._stream.fill(self._c.address, self._c.size_bytes, POISON)

    def verify(self, max_error: float | None = None) -> float:
        """Judges the first set's output, and returns its relative error.

        Every element must be within tolerance, unless `max_error` asks for the norm alone.
        """
        problem = self._problem
        if self._harness.checksum(self._untouchable) != self._checksum:
            raise Fault(Status.OUT_OF_BOUNDS, "it wrote to an input, or beside the output")
        tally, count = self._harness.compare(problem, self._c.address, self._expected), problem.m * problem.n
        if tally.wrong == 0 or (max_error is not None and tally.error <= max_error):
            return tally.error
        self._compute_reference()  # in case a stray write reached it
        if tally.unwritten == count:
            raise Fault(Status.NO_OUTPUT, "it left the output untouched")
        row, column = divmod(tally.last_wrong, problem.n)
        unwritten = f", {tally.unwritten} of them unwritten" if tally.unwritten else ""
        raise Fault(
            Status.WRONG_RESULT, f"{tally.wrong} of {count} elements are wrong{unwritten}; last C[{row},{column}]"
        )

    def close(self) -> None:
        for buffer in (self._a, self._b, self._c):
            buffer.close()
        context.release(self._expected)
        context.release(self._rotation)

    def _compute_reference(self) -> None:
        self._harness.reference(self._problem, self._a.address, self._b.address, self._expected)
