"""Counts the products that a program runs, and leaves each to PyTorch."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from tuner._core.chains import MAX_CHAIN_CALLS
from tuner._core.problem import Problem
from tuner._core.support import why_unsupported
from tuner.runtime._dense_experts import problems_of
from tuner.runtime._patching import blocks, serving
from tuner.runtime._patching.experts import layer_of
from tuner.runtime._patching.interception import scope
from tuner.runtime._patching.products import key_of, operands_of, read_product
from tuner.runtime._usage import MISS

_MAX_KEYS = 65_536


class Recorder:
    """It is both a patch and its own server. `counts` is by whether it ran on a GPU, the problem, and the outcome."""

    is_idle = False

    def __init__(self, *, fuses: bool = False) -> None:
        self._fuses = fuses
        self.classes: dict[type, type] = {}
        self.counts: Counter[tuple[bool, Problem | None, str]] = Counter()
        # The first calls on a GPU at each M, by whether they are a fused block's.
        self.chains: dict[tuple[bool, int], list[Problem]] = {}
        self._readings: dict[Hashable, tuple[bool, Problem | None, str]] = {}

    def __deepcopy__(self, _: object) -> "Recorder":
        return self

    @property
    def gpu_counts(self) -> Counter[Problem]:
        return Counter({p: calls for (is_on_gpu, p, _), calls in self.counts.items() if p and is_on_gpu})

    def server_for(self, module: Any, size: int) -> "Recorder":
        return self

    def around_experts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """What Transformers makes of the two grouped products is not counted again."""

        def counted(module: Any, *arguments: Any, **keywords: Any) -> Any:
            if keywords or (layer := layer_of(module, arguments)) is None:
                return forward(module, *arguments, **keywords)
            is_on_gpu, rows = serving.gpu_of(arguments[0].device) is not None, arguments[1].numel()
            for problem in (replace(x, m=rows) for x in problems_of(*layer)[::2]):
                if rows and not why_unsupported(problem):
                    self._count(is_on_gpu, problem, MISS)
            outer = scope.is_open, scope.server
            scope.is_open, scope.server = True, None
            try:
                return forward(module, *arguments)
            finally:
                scope.is_open, scope.server = outer

        return counted

    def block_members(self, base: Any) -> dict[str, Callable[..., Any]]:
        """A block's fused products are counted beside its plain ones, since only a race can choose between them."""

        def forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            if len(arguments) == 1 and (block := blocks.Block(layer)).takes(x := arguments[0]) and x.numel():
                problems = [replace(p, m=x.numel() // x.shape[-1]) for p in blocks.problems_of(*block.sizes)]
                if not any(map(why_unsupported, problems)):
                    for problem in problems:
                        self._count(serving.gpu_of(x.device) is not None, problem, MISS, is_fused=True)
            return base.forward(layer, *arguments, **keywords)

        return {"forward": forward} if self._fuses else {}

    def serve(self, a: Any, b: Any, bias: Any) -> None:
        if (reading := self._readings.get(key := key_of(a, b, bias))) is None:
            if len(self._readings) == _MAX_KEYS:
                self._readings.clear()
            product = read_product(*operands_of(key))
            problem, outcome = (None, product) if isinstance(product, str) else (product.problem, MISS)
            reading = self._readings[key] = serving.gpu_of(a.device) is not None, problem, outcome
        self._count(*reading)

    def _count(self, is_on_gpu: bool, problem: Problem | None, outcome: str, *, is_fused: bool = False) -> None:
        self.counts[is_on_gpu, problem, outcome] += 1
        if is_on_gpu and problem and len(chain := self.chains.setdefault((is_fused, problem.m), [])) < MAX_CHAIN_CALLS:
            chain.append(problem)
