"""How one layer of a checkpoint is quantised, and the product that it then runs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner._core.formats import DENSE, GROUP_SIZES, SPARSE, WEIGHTS
from tuner._core.packing import SPARSE_SPAN
from tuner._core.problem import Problem, make_problem
from tuner._core.quantisation.names import is_head, spellings

# The writers whose scales are fp16, whatever the model's type.
_FP16_WRITERS = "gptq", "gptq_v2", "awq"


class Scheme(NamedTuple):
    """A saved model's config holds these fields, so none may be renamed."""

    # Whose names and layout the tensors have: gptq, gptq_v2, awq, compressed-tensors, modelopt, fp8 or mxfp4.
    writer: str
    # A name in WEIGHTS. Integer codes of fewer `bits` are padded to its width.
    weights: str
    bits: int = 0
    # The K and the rows that share a scale. Zero is all of them.
    group_size: int = 0
    group_rows: int = 1
    zero_points: bool = False
    # The type that the activations are quantised to, if any, and the `scaling` of that product.
    activations: str | None = None
    scaling: str | None = None
    # Whether the checkpoint has the activations' scale. Otherwise each call works out its own.
    is_static: bool = False

    def __str__(self) -> str:
        if self.weights == self.activations:
            return f"{self.weights} with {self.scaling} scales"
        return f"{self.weights} weights{f' by {self.activations} activations' * bool(self.activations)}"

    def for_experts(self) -> "Scheme":
        """Only fp8 experts take quantised activations. A row's scale is its own, since a gate and up share the row."""
        if self.weights == self.activations == "e4m3":
            return self._replace(scaling="block" if self.scaling == "block" else "row", is_static=False)
        weights = DENSE if self.weights == SPARSE else self.weights
        return self._replace(weights=weights, activations=None, scaling=None, is_static=False)

    def problem(self, shape: tuple[int, int, int], dtype: str, epilogue: str = "none", experts: int = 0) -> Problem:
        """`dtype` is the model's. K grows to the next size that can be packed."""
        (m, n, k), weights = shape, DENSE if self.weights == self.activations else self.weights
        form, group_size = WEIGHTS[weights], None
        k += -k % {DENSE: 1, SPARSE: SPARSE_SPAN}.get(weights, 2 * form.fp4_group_size or GROUP_SIZES[-1])
        if form.is_quantised and not form.fp4_group_size:
            group_size = math.gcd(self.group_size, k, GROUP_SIZES[0])  # a longer group's scale is repeated
        return make_problem(
            (m, n, k),
            self.activations or dtype,
            out_dtype=dtype,
            epilogue=epilogue,
            scaling=self.scaling,
            weights=weights,
            group_size=group_size,
            zero_points=self.zero_points,
            experts=experts,
        )


class Rule(NamedTuple):
    """The layers that `matches` have this scheme, or with None are exempt. Without `matches`, it is for every layer."""

    scheme: Scheme | None
    matches: Callable[[str], object] | None = None


class Quantisation(NamedTuple):
    """The first rule that takes a layer decides."""

    rules: Sequence[Rule]

    def scheme_of(self, *paths: str, is_quantised: bool = False) -> Scheme | None:
        """`paths` are names of one layer. A head is quantised only by name, unless its tensors show that it is."""
        names = [spelling for path in paths for spelling in spellings(path)]
        takes_any = is_quantised or not any(map(is_head, paths))
        return next((x.scheme for x in self.rules if (any(map(x.matches, names)) if x.matches else takes_any)), None)

    def model_dtype(self, stated: str) -> str:
        """Quantised layers take and give 16-bit values, so a wider model runs in one of those types."""
        if stated in ("bf16", "fp16"):
            return stated
        return "fp16" if any(rule.scheme and rule.scheme.writer in _FP16_WRITERS for rule in self.rules) else "bf16"
