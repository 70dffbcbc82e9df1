"""A call of BLAS, as traces record it, turned into our row-major problem."""

import operator
from typing import NamedTuple

from tuner._core.errors import InputError
from tuner._core.problem import MAX_DIMENSION, make_problem
from tuner._workloads.workload import Use

_STRIDED_NOTE = "Some operands are views with padded strides. They are tuned as dense ones."
_FLIPPED = {"n": "t", "t": "n"}


class Unsuitable(Exception):
    """A well-formed call that no problem can describe. The message is the reason for skipping it."""


class Call(NamedTuple):
    """The operands are column-major, `transposes` say which are transposed, and `leading` has lda, ldb and ldc."""

    m: int
    n: int
    k: int
    transposes: str
    types: tuple[str, str]
    out_dtype: str
    batch: int = 1
    leading: tuple[int, ...] = ()
    epilogue: str = "none"
    row_major_output: bool = False
    scaling: str | None = None
    fast_accum: bool = False

    def use(self, *notes: str) -> Use:
        sizes = {"m": self.m, "n": self.n, "k": self.k, "The batch": self.batch}
        if 0 in sizes.values():
            raise Unsuitable("the product is empty")
        for name, size in sizes.items():
            if size > MAX_DIMENSION:
                raise InputError(f"{name} is {size}, and may be at most {MAX_DIMENSION}. Remove the line.")
        dtype, other = self.types
        if dtype != other:
            raise Unsuitable(f"the operands have different types, {dtype} and {other}")
        first, second = self.transposes[0], self.transposes[1]
        if self.row_major_output:  # column-major storage is row-major storage of the transpose
            m, n, layout = self.m, self.n, _FLIPPED[first] + _FLIPPED[second]
        else:  # the output is the same bytes as its row-major transpose, in which the operands trade places
            m, n, layout = self.n, self.m, second + first
        dense = self.m if first == "n" else self.k, self.k if second == "n" else self.n, n
        strided = any(map(operator.gt, self.leading, dense))
        if self.row_major_output and "bias" in self.epilogue:
            raise Unsuitable("its bias has an element for each row of a row-major output")
        problem = make_problem(
            (m, n, self.k),
            dtype,
            layout,
            out_dtype=self.out_dtype,
            epilogue=self.epilogue,
            batch=self.batch,
            scaling=self.scaling,
            fast_accum=self.fast_accum,
        )
        return Use(problem, notes=(*notes, *[_STRIDED_NOTE] * strided))
