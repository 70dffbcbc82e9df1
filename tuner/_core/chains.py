"""The order in which a program runs its products, which decides what each kernel starts behind."""

from collections.abc import Sequence
from typing import TypeAlias

from tuner._core.problem import Problem

# Products of one M, in the order of their calls. The last is taken to be followed by the first, as a layer's is.
Chain: TypeAlias = Sequence[Problem]
# Only a program's first calls at each M are kept. They cover a model's first two layers.
MAX_CHAIN_CALLS = 16
