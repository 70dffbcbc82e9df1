"""What the table holds for the GPU and the settings with which vLLM loads a model."""

from dataclasses import dataclass, replace
from typing import Any

from tuner._core.problem import Problem
from tuner.runtime._dense_experts import measured_entry
from tuner.runtime._dispatch import Dispatcher

# Past this many tokens a kernel's speed no longer depends on M, so the one for the largest M will do.
_STEADY_TOKENS = 4096


class LeftAlone(Exception):
    """A layer stays vLLM's. The text is the reason."""


@dataclass
class Site:
    """`config` is vLLM's, and `dtype` is the model's."""

    table: Any
    gpu: int
    dtype: str
    config: Any

    @property
    def dispatcher(self) -> Dispatcher:
        return self.table._dispatcher  # type: ignore[no-any-return]

    def require_winner(self, *problems: Problem) -> None:
        """One of these layers must have a kernel that won at some M."""
        for problem in problems:
            listings = self.dispatcher.index.listings_of(problem.n, problem.k)
            if any(measured_entry(self.dispatcher, self.gpu, replace(problem, m=x.problem.m)) for x in listings):
                return
        raise LeftAlone(f"the table has no winner for {_name(problems[0])}")

    def require_every_m(self, problem: Problem, rows_per_token: int = 1) -> None:
        """A packed layer cannot go back to vLLM's kernel for some Ms, since its weight is held only once."""
        most = min(self.config.scheduler_config.max_num_batched_tokens, _STEADY_TOKENS)
        for tokens in (1 << power for power in range(most.bit_length())):
            if not measured_entry(self.dispatcher, self.gpu, replace(problem, m=tokens * rows_per_token)):
                raise LeftAlone(f"{_name(problem)} was not tuned at M={tokens * rows_per_token}")


def _name(problem: Problem) -> str:
    return f"N={problem.n}, K={problem.k}, {problem.kind}"
