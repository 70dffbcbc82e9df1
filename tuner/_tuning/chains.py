"""Times a workload's winners in their real order, and looks for starts with which they hold each other up less."""

import contextlib
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tuner._core.chains import Chain
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._kernels.builder import compile_threads
from tuner._measure.bench import Bench, ChainTime, Fault
from tuner._tuning.options import Recipe, time_limit_s
from tuner._tuning.spreading import ways_to_start

# A slower kernel runs in several waves, or hides its start in its own length.
MAX_LINK_US = 150
# Each change must gain the first in a short window, and all of them together the second when timed afresh.
_STEP_GAIN, _WHOLE_GAIN = 1.004, 1.005
_CONFIRMING_ROUNDS = 3

_Choice = Mapping[Problem, Kernel]


class Mending(NamedTuple):
    """The times are of one pass with nothing between our kernels. `changed` has those that should replace a winner."""

    before_us: float
    after_us: float
    changed: _Choice


def has_a_pair(chain: Chain, ours: Iterable[Problem]) -> bool:
    """Whether one of our kernels ever runs straight behind another."""
    known = set(ours)
    return len(chain) > 1 and any(chain[at - 1] in known and chain[at] in known for at in range(len(chain)))


def mend(chain: Chain, winners: _Choice, recipe: Recipe, gpu: Gpu, bench: Bench) -> Mending:
    """A product that is not among `winners` is taken for someone else's kernel.

    A program may have other kernels between any two products, so the time with those counts as much as that without.
    """
    options = {problem: _starts(kernel, problem, recipe, gpu) for problem, kernel in winners.items()}
    bench.prepare_chain(list(winners), recipe.options.protocol, time_limit_s(MAX_LINK_US * len(chain)))

    def timed(choice: _Choice) -> ChainTime:
        return bench.time_chain([(problem, choice[problem]) if problem in choice else None for problem in chain])

    best, best_us = winners, min(sum(timed(winners)) for _ in range(2))

    def consider(choice: _Choice) -> None:
        nonlocal best, best_us
        if choice != best:
            with contextlib.suppress(Fault):
                if (time_us := sum(timed(choice))) * _STEP_GAIN < best_us:
                    best, best_us = choice, time_us

    # A pair is mended by a change to either, so that single changes can stall. These change all at once.
    for dependent, is_limited in ("early", True), ("late", False):
        consider({x: _nearest(options[x], dependent, is_limited) or kernel for x, kernel in winners.items()})
    for problem, kernels in options.items():
        for kernel in kernels:
            consider({**best, problem: kernel})
    rounds = [(timed(winners), timed(best)) for _ in range(_CONFIRMING_ROUNDS)]
    before_us, after_us = (statistics.median(pair[side].tight_us for pair in rounds) for side in (0, 1))
    if min(sum(before) / sum(after) for before, after in rounds) < _WHOLE_GAIN:
        return Mending(before_us, before_us, {})
    return Mending(before_us, after_us, {x: kernel for x, kernel in best.items() if kernel != winners[x]})


def _starts(winner: Kernel, problem: Problem, recipe: Recipe, gpu: Gpu) -> list[Kernel]:
    """A stale winner has none, since they would be other kernels than the one that won."""
    if not recipe.still_gives(winner.variant, problem, gpu):
        return []
    with compile_threads() as threads:
        builder, ways = recipe.builder(gpu), ways_to_start(winner, problem, gpu)
        built = list(threads.map(lambda way: builder.build(way, problem), ways))
    return [winner if x.variant == winner.variant else x for x in built if isinstance(x, Kernel)]


def _nearest(kernels: Sequence[Kernel], dependent: str, is_limited: bool) -> Kernel | None:
    def limit(kernel: Kernel) -> float:
        return int(kernel.variant.config.get("resident", 0)) or math.inf

    suited = [kernel for kernel in kernels if kernel.variant.config.get("dependent", "early") == dependent]
    return (min if is_limited else max)(suited, key=limit, default=None)
