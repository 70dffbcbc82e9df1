"""How the `wgmma` family's results pass through shared memory. common/epilogue/staged_store.cuh is the other half."""

import math
from typing import NamedTuple

from tuner._core.plan import Expr, TensorMap
from tuner._core.problem import Problem
from tuner._kernels.families import hopper
from tuner._kernels.families.launch import CHUNK_BYTES, stored_shape


class Staging(NamedTuple):
    """`columns` are those of the tensor cores' result. With no `buffers`, C is stored from registers."""

    problem: Problem
    columns: int
    swap: int
    buffers: int

    @property
    def is_possible(self) -> bool:
        """Buffers hold 16-bit words. A gated or fp8 output fills half as many, and only the right way up."""
        if not self.buffers:
            return True
        if self.problem.out_bytes == 4 or 2 * self._words < self.columns:
            return False
        return self._words == self.columns or (self._words % 16 == 0 and not self.swap and not self.by_hand)

    @property
    def by_hand(self) -> bool:
        """TMA clips a store only to 16 bytes."""
        return self.buffers > 0 and self.problem.out_n * self.problem.out_bytes % CHUNK_BYTES != 0

    @property
    def panel(self) -> int:
        return 64 if self.by_hand else math.gcd(self._words, 64)

    @property
    def bytes(self) -> int:
        """The shared memory that one warpgroup's buffers take."""
        return self.buffers * 128 * (64 if self.by_hand else min(self._words, 64))

    @property
    def tensor_maps(self) -> list[TensorMap]:
        if not self.buffers or self.by_hand:
            return []
        problem = self.problem
        width_bytes, rows = (128, self.panel) if self.swap else (2 * self.panel, 64)
        words: Expr = stored_shape(problem, "c")[0] if problem.out_bytes == 2 else ("div", "n", 2)
        outer = [hopper.Dimension("m", "ldc", rows), *hopper.batch_dimension(problem, "stride_c")]
        return [hopper.panel_map("bf16", "c", words, width_bytes, outer, problem.out_bytes)]

    @property
    def _words(self) -> int:
        """The 16-bit words in one row of the result."""
        return self.columns * self.problem.out_bytes // (4 if self.problem.is_gated else 2)
