"""What one multiplying instruction adds to its accumulators."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner._core.summation import Arithmetic
from tuner._replay.floats import FIELDS, Values, exponents

# The tensor cores align a sum to no smaller an exponent than this.
_LEAST_ALIGNMENT = -133
_OVERFLOW = 2.0**128


class Factors(NamedTuple):
    """An operand's values and their stored exponents, with K first."""

    values: Values
    exponents: NDArray[np.int32]

    def at(self, ks: NDArray[np.intp]) -> "Factors":
        return Factors(self.values[ks], self.exponents[ks])


def tensor_core_step(sums: Values, a: Factors, b: Factors, found: Arithmetic) -> Values:
    """The products are exact, and are not normalised. With the accumulator they are cut short at one place, which the
    largest exponent sets. Those add up exactly, and the total is cut to the accumulator's length.
    """
    assert found.aligned_bits
    products = a.values * b.values
    top = np.maximum((a.exponents + b.exponents).max(0), exponents(sums, "fp32"))
    unit = np.ldexp(1.0, np.maximum(top, _LEAST_ALIGNMENT) + 1 - found.aligned_bits)
    total = (np.trunc(products / unit).sum(0) + np.trunc(sums / unit)) * unit
    last_place = np.maximum(np.frexp(total)[1] - 1, FIELDS["fp32"].least_exponent) + 1 - found.accumulator_bits
    kept = np.ldexp(np.trunc(np.ldexp(total, -last_place)), last_place) + 0.0
    return np.asarray(np.where(abs(kept) >= _OVERFLOW, kept * np.inf, kept))


def fma_step(sums: Values, a: Factors, b: Factors) -> Values:
    """Rounding to float64 and then to fp32 could go wrong at a tie, so an inexact sum is first made odd."""
    product = (a.values * b.values)[0]
    total = product + sums
    from_sums = total - product
    error = (product - (total - from_sums)) + (sums - from_sums)
    is_even = (abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.asarray(np.where(is_even, np.nextafter(total, error * np.inf), total).astype(np.float32), np.float64)
