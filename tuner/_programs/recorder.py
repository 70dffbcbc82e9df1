"""Counts the products that a program runs, and leaves each to PyTorch."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from tuner._core.problem import Problem
from tuner.runtime._patching import serving
from tuner.runtime._patching.products import key_of, operands_of, read_product
from tuner.runtime._usage import MISS

_MAX_KEYS = 65_536


class Recorder:
    """It is both a patch and its own server. `counts` is by whether it ran on a GPU, the problem, and the outcome."""

    is_idle = False

    def __init__(self) -> None:
        self.classes: dict[type, type] = {}
        self.counts: Counter[tuple[bool, Problem | None, str]] = Counter()
        self._readings: dict[Hashable, tuple[bool, Problem | None, str]] = {}

    def __deepcopy__(self, _: object) -> "Recorder":
        return self

    def server_for(self, module: Any, size: int) -> "Recorder":
        return self

    def serve(self, a: Any, b: Any, bias: Any) -> None:
        if (reading := self._readings.get(key := key_of(a, b, bias))) is None:
            if len(self._readings) == _MAX_KEYS:
                self._readings.clear()
            product = read_product(*operands_of(key))
            problem, outcome = (None, product) if isinstance(product, str) else (product.problem, MISS)
            reading = self._readings[key] = serving.gpu_of(a.device) is not None, problem, outcome
        self.counts[reading] += 1
