"""A problem's operands on the device: one guarded set that is verified, and more to keep L2 cold."""

import contextlib
import struct
from itertools import accumulate, product

from tuner._core.errors import UnsupportedError
from tuner._core.hardware import ceil_div
from tuner._core.problem import Problem
from tuner._core.results import Protocol, Status
from tuner._gpu import context
from tuner._measure.bench import Fault
from tuner._measure.harness import POISON, Harness, Operands, Tally
from tuner._measure.tolerance import make_data

_GUARD_BYTES = 256 << 10
_ALIGNMENT = 1024
_HEADROOM_BYTES = 512 << 20  # for workspace, modules and graphs
_MAX_MARKS = 128 << 20  # the most elements in which the wrong ones' pattern is looked for
_OUTPUTS = {"c": POISON, "amax": 0}  # with what each holds before a call


def _buffer_bytes(problem: Problem) -> dict[str, int]:
    return dict(zip("abc", problem.operand_bytes, strict=True)) | problem.extra_bytes


def _reference_bytes(problem: Problem) -> int:
    return 4 * problem.batch * problem.m * problem.n


def require_room(problem: Problem, available_bytes: int, where: str) -> int:
    """Returns the bytes to spare once one set of operands and the fp32 reference are in place."""
    # The baseline may need as much as the reference between its two kernels, and an fp8 output that again.
    copies = 1 + (problem.is_fused or problem.out_dtype != problem.dtype) + ("amax" in problem.extra_bytes)
    needed = sum(_buffer_bytes(problem).values()) + copies * _reference_bytes(problem) + _HEADROOM_BYTES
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
        sizes = _buffer_bytes(problem)
        *offsets, self.set_bytes = 0, *accumulate(ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes.values())
        wanted = min(protocol.max_operand_sets, ceil_div(protocol.rotation_bytes, self.set_bytes))
        extra = min(wanted - 1, spare_bytes // self.set_bytes) if protocol.l2 == "cold" else 0

        self._guarded = {name: Guarded(stream, size) for name, size in sizes.items()}
        self._product = context.allocate(_reference_bytes(problem))
        self._rotation = context.allocate(max(1, extra * self.set_bytes))
        places = [{name: buffer.address for name, buffer in self._guarded.items()}]
        for start in range(self._rotation, self._rotation + extra * self.set_bytes, self.set_bytes):
            places.append({name: start + offset for name, offset in zip(sizes, offsets, strict=True)})
        self.sets: list[Operands] = [make_data(problem).numbers | place for place in places]
        self.fill(0)
        for operands in self.sets if "amax" in sizes else ():
            stream.fill(operands["amax"], sizes["amax"], 0)
        self._compute_reference()
        self._untouchable = [
            region
            for name, buffer in self._guarded.items()
            for region in (buffer.margins if name in _OUTPUTS else [buffer.whole])
        ]
        self._checksum = harness.checksum(self._untouchable)

    def fill(self, edition: int) -> None:
        """Gives every set other values for each edition. Only the first can be verified."""
        sizes = _buffer_bytes(self._problem)
        inputs = list(product(self.sets, [name for name in sizes if name not in _OUTPUTS]))
        for seed, (operands, name) in enumerate(inputs, edition * len(inputs)):
            self._harness.fill(self._problem, name, operands[name], sizes[name], seed)

    def poison_output(self) -> None:
        for name, byte in _OUTPUTS.items():
            if buffer := self._guarded.get(name):
                self._stream.fill(buffer.address, buffer.size_bytes, byte)

    def verify(self, max_error: float | None = None) -> float:
        """Judges the first set's output, and returns its relative error.

        Every element must be within tolerance, unless `max_error` asks for the norm alone.
        """
        problem = self._problem
        if self._harness.checksum(self._untouchable) != self._checksum:
            raise Fault(Status.OUT_OF_BOUNDS, "it wrote to an input, or beside the output")
        tally = self._harness.compare(problem, self.sets[0], self._product)
        if max_error is not None and (tally.wrong == 0 or tally.error <= max_error):
            return tally.error
        if tally.wrong == 0:
            self._verify_amax(tally)
            return tally.error
        self._compute_reference()  # in case a stray write reached it
        count = problem.batch * problem.m * problem.out_n
        if tally.unwritten == count:
            raise Fault(Status.NO_OUTPUT, "it left the output untouched")
        row, column = divmod(tally.last_wrong, problem.out_n)
        place = (*divmod(row, problem.m), column) if problem.batch > 1 else (row, column)
        unwritten = f", {tally.unwritten} of them unwritten" if tally.unwritten else ""
        where = "; ".join(filter(None, [self._pattern(count), f"last C[{','.join(map(str, place))}]"]))
        raise Fault(Status.WRONG_RESULT, f"{tally.wrong} of {count} elements are wrong{unwritten}; {where}")

    def output_checksum(self) -> bytes:
        return self._harness.checksum([(self._guarded["c"].address, self._guarded["c"].size_bytes)])

    def close(self) -> None:
        for buffer in self._guarded.values():
            buffer.close()
        context.release(self._product)
        context.release(self._rotation)

    def _pattern(self, count: int) -> str | None:
        from tuner._measure.patterns import describe_pattern  # NumPy is slow to import

        if count > _MAX_MARKS:
            return None
        with contextlib.closing(Guarded(self._stream, count)) as marks:
            self._harness.compare(self._problem, self.sets[0], self._product, marks.address)
            return describe_pattern(self._stream.read(marks.address, count), self._problem.m, self._problem.out_n)

    def _verify_amax(self, tally: Tally) -> None:
        if buffer := self._guarded.get("amax"):
            (amax,) = struct.unpack("f", self._stream.read(buffer.address, buffer.size_bytes))
            if not tally.least_amax <= amax <= tally.most_amax:
                raise Fault(Status.WRONG_RESULT, f"the absolute maximum is {amax:g}, not about {tally.most_amax:g}")

    def _compute_reference(self) -> None:
        self._harness.reference(self._problem, self.sets[0], self._product)
