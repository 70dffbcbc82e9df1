"""Replays chosen elements of a kernel's product."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner._core.formats import FP8
from tuner._core.hardware import HOPPER
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.summation import Arithmetic, Cuts, Summation
from tuner._replay import order
from tuner._replay.floats import Bits, Values, bits_type, decode, encode, exponents, to_tf32
from tuner._replay.instructions import Factors, fma_step, tensor_core_step

# A block of the product is worked out at once. These keep its operands, and each step's products, to a few MB.
_BLOCK_ELEMENTS = 4096
_BLOCK_OPERAND = 1 << 22
# How many larger clusters fit at once differs even between two cards of one model.
_STEADY_CLUSTER = 2


def why_unmodelled(problem: Problem, kernel: Kernel, arch: str) -> str | None:
    """Names what replay cannot model, if anything."""
    summation, cluster = kernel.summation, math.prod(kernel.plan.main_step.cluster)
    is_unsteady = summation and summation.k_split == "schedule" and cluster > _STEADY_CLUSTER
    faults = {
        f"the tensor cores of {arch}": arch != HOPPER,
        f"{problem.weights} weights": problem.is_packed,
        "experts": problem.experts,
        "a batch": problem.batch > 1,
        f"the prologue {problem.prologue}": problem.has_prologue,
        f"the epilogue {problem.epilogue}": problem.terms,
        f"{problem.scaling} scales": problem.scaling not in ("none", "tensor"),
        f"an output in {problem.out_dtype}": problem.out_dtype in FP8,
        "a kernel with no recorded summation, such as a user's own or one from an old bundle": not summation,
        f"split_k over clusters of {cluster} blocks, whose cuts differ from card to card": is_unsteady,
    }
    return next((name for name, applies in faults.items() if applies), None)


@dataclass(frozen=True)
class Replay:
    """`why_unmodelled` must have nothing against it. `found` is what probing showed of the kernel's instruction."""

    problem: Problem
    kernel: Kernel
    sm_count: int
    found: Arithmetic

    @property
    def _summation(self) -> Summation:
        assert self.kernel.summation
        return self.kernel.summation

    def bits(self, a: Bits, b: Bits, rows: Sequence[int], columns: Sequence[int], scale: float = 1) -> Bits:
        """`a` has those rows of A, and `b` those columns of B as its rows. `scale` is the product of any two scales."""
        output = np.empty((len(a), len(b)), bits_type(self.problem.out_dtype))
        parts_for = functools.cache(functools.partial(order.parts, self._summation, self.problem))
        with np.errstate(all="ignore"):
            for across, downs in self._blocks(np.asarray(rows, int), np.asarray(columns, int)):
                right = self._factors(b[across][None])
                for down, cuts in downs:
                    sums = self._sums(self._factors(a[down][:, None]), right, parts_for(cuts))
                    output[np.ix_(down, across)] = self._rounded(sums, scale)
        return output

    def _blocks(
        self, rows: NDArray[np.intp], columns: NDArray[np.intp]
    ) -> Iterator[tuple[NDArray[np.intp], list[tuple[NDArray[np.intp], Cuts]]]]:
        """Yields places among the columns, with the places among the rows that cut K alike there."""
        problem, summation = self.problem, self._summation
        schedule = order.Schedule(self.kernel, problem, self.sm_count) if summation.k_split == "schedule" else None
        longest, fixed = max(1, _BLOCK_OPERAND // problem.k), summation.fixed_cuts(problem.k)
        for column, across in _groups(columns // (schedule.width if schedule else problem.n), min(longest, 1024)):
            downs = _groups(
                rows // (schedule.height if schedule else problem.m), min(longest, _BLOCK_ELEMENTS // len(across))
            )
            yield across, [(down, schedule.cuts(row, column) if schedule else fixed) for row, down in downs]

    def _factors(self, bits: Bits) -> Factors:
        """It adds zeros to K, for the last steps to read."""
        dtype, summation = self.problem.dtype, self._summation
        if dtype == "tf32":  # TMA rounds as it loads, and the other families convert
            bits = to_tf32(bits, ties_to_even=summation.instruction.startswith("wgmma"))
        values = np.pad(np.moveaxis(decode(bits, dtype), -1, 0), ((0, 64), (0, 0), (0, 0)))
        stored_as = "fp16" if dtype == "int8" or order.is_widened(summation, self.problem) else dtype
        return Factors(values, exponents(values, stored_as))

    def _sums(self, a: Factors, b: Factors, parts: Sequence[order.Part]) -> Values:
        if self.problem.dtype == "int8":  # float64 holds any such sum exactly
            return a.values[..., 0].T @ b.values[:, 0]
        zeros = np.zeros((a.values.shape[1], b.values.shape[2]))
        step = fma_step if self.problem.dtype == "fp32" else functools.partial(tensor_core_step, found=self.found)

        def of_run(run: order.Run) -> NDArray[np.float32]:
            return functools.reduce(lambda sums, ks: step(sums, a.at(ks), b.at(ks)), run, zeros).astype(np.float32)

        start = zeros.astype(np.float32)
        return sum((sum(map(of_run, part), start) for part in parts), start).astype(np.float64)

    def _rounded(self, sums: Values, scale: float) -> Bits:
        problem = self.problem
        if problem.dtype == "int8":
            sums = sums.astype(np.int64).astype(np.int32)  # a full accumulator wraps
        if problem.out_dtype == "int32":
            return sums.view(np.uint32)
        return encode(sums.astype(np.float32) * np.float32(scale), problem.out_dtype)


def _groups(keys: NDArray[np.intp], longest: int) -> list[tuple[int, NDArray[np.intp]]]:
    """Returns each key with its places, in pieces of at most this length."""
    places = np.argsort(keys, kind="stable")
    owns = np.split(places, np.flatnonzero(np.diff(keys[places])) + 1)
    return [(int(keys[own[0]]), own[at : at + longest]) for own in owns for at in range(0, len(own), longest)]
