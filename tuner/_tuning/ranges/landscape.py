"""What a range's samples show about each raced M, and about the gap between two."""

import math
from collections.abc import Iterable
from typing import TypeAlias

from tuner._core.ranges import Sample
from tuner._core.results import is_ahead
from tuner._tuning.ranges.steps import Steps

# The logarithm of the time of each thing that could be deployed: a kernel by its digest, or cuBLASLt as None.
Costs: TypeAlias = dict[str | None, float]

# cuBLASLt has steps of its own, so its times at two Ms say little about those between if they are further apart.
_WIDEST_RATIO = 1.5
_WIDEST_ROWS = 16


class Landscape:
    """Times from different races do not compare, so at each M they are scaled to cuBLASLt's fastest there."""

    def __init__(self, samples: Iterable[Sample], steps: Steps) -> None:
        self.steps = steps
        self.samples: dict[int, dict[str, Sample]] = {}
        self._cublaslt_us: dict[int, float] = {}
        for sample in samples:
            self.samples.setdefault(sample.m, {})[sample.digest] = sample
            if sample.cublaslt_us:
                self._cublaslt_us[sample.m] = min(sample.cublaslt_us, self._cublaslt_us.get(sample.m, math.inf))
        self.ms = sorted(self.samples)

    def time_us(self, sample: Sample) -> float:
        return self._cublaslt_us[sample.m] / sample.speedup if sample.speedup else sample.time_us

    def at(self, m: int) -> Costs:
        costs: Costs = {None: math.log(self._cublaslt_us[m])} if self._is_optional(m) else {}
        return costs | {
            digest: math.log(self.time_us(sample)) for digest, sample in self.samples[m].items() if sample.is_deployable
        }

    def between(self, smaller_m: int, larger_m: int) -> Costs:
        """A kernel serves the gap if it won at both ends and has no step between them.

        It also does if its time at the larger M beats cuBLASLt's at the smaller, since fewer rows take no longer.
        """
        below, above = self.at(smaller_m), self.at(larger_m)
        is_optional = None in below and None in above
        costs: Costs = {None: (below[None] + above[None]) / 2} if is_optional else {}
        if is_optional and larger_m > max(_WIDEST_RATIO * smaller_m, smaller_m + _WIDEST_ROWS):
            return costs

        def beats_both_ends(sample: Sample) -> bool:
            least_us = min(self._cublaslt_us[smaller_m], self._cublaslt_us[larger_m]) if is_optional else math.inf
            return is_ahead(least_us / self.time_us(sample), sample.margin)

        for digest, sample in self.samples[larger_m].items():
            other = self.samples[smaller_m].get(digest)
            is_flat = other and self.steps.is_flat(sample.variant, smaller_m, larger_m)
            if other and is_flat and beats_both_ends(other) and (digest in above or not is_optional):
                costs[digest] = math.log(self.time_us(other) * self.time_us(sample)) / 2
            elif beats_both_ends(sample) and (other is None or beats_both_ends(other)):
                costs[digest] = math.log(self.time_us(sample))
        return costs

    def _is_optional(self, m: int) -> bool:
        return any(sample.is_optional for sample in self.samples[m].values())
