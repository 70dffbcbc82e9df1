"""Chooses the one order in which an invariant range sums, and checks that its kernels agree in every bit."""

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor

from tuner._core.errors import UnsupportedError
from tuner._core.kernel import Kernel, ideal_symbols
from tuner._core.problem import Problem
from tuner._core.results import Status
from tuner._core.summation import Order
from tuner._kernels.families import config_of
from tuner._kernels.families.config import Config
from tuner._kernels.pruning import Candidate, survey, tiling_of
from tuner._measure.bench import Bench, Fault
from tuner._tuning.options import Recipe
from tuner._tuning.ranges import ladder
from tuner._tuning.ranges.prior import RangePrior
from tuner._tuning.search import prepare

# This many orders are timed, each by its most hopeful configs, at this many of the rungs.
_ORDERS, _CONFIGS, _MS = 4, 4, 5
# Enough rows to span several tiles and end in a ragged one, and for a different order to show after rounding.
_COMPARED_M = 328


def choose_order(prior: RangePrior, recipe: Recipe, bench: Bench, threads: Executor) -> Order:
    """Returns the order with the least geometric mean of times. An interrupted range keeps the one that it had."""
    for sample in prior.progress.samples if prior.progress else ():
        if (config := config_of(sample.variant)) and (order := config.order(prior.range.at(sample.m))):
            return order
    rungs, builder = ladder.rungs(prior.range), recipe.builder(prior.gpu)
    ms = sorted({rungs[round(step * (len(rungs) - 1) / (_MS - 1))] for step in range(_MS)})
    hopes = {x: _by_order(survey(recipe.space, x, builder.target, True).candidates, x) for x in map(prior.range.at, ms)}
    estimates = {
        order: statistics.geometric_mean(own[order][0].estimate_us for own in hopes.values())
        for order in hopes[prior.range.at(ms[0])]
        if all(order in own for own in hopes.values())
    }
    if not (orders := sorted(estimates, key=estimates.__getitem__)[:_ORDERS]):
        raise UnsupportedError(f"No one order of summation has a kernel at every M of {prior.range}. Widen the space.")
    if len(orders) == 1:
        return orders[0]
    built = {
        (problem, order): [threads.submit(builder.build, x.config, problem) for x in own[order][:_CONFIGS]]
        for problem, own in hopes.items()
        for order in orders
    }
    logs = dict.fromkeys(orders, 0.0)
    for problem, own in hopes.items():
        prepare(bench, problem, recipe.options, max(own[order][0].estimate_us for order in orders))
        for order in orders:
            kernels = [x for future in built[problem, order] if isinstance(x := future.result(), Kernel)]
            logs[order] += math.log(min(_times_us(kernels, bench), default=math.inf))
    return min(orders, key=logs.__getitem__)


def _by_order(candidates: Sequence[Candidate], problem: Problem) -> dict[Order, list[Candidate]]:
    """Each order's list has the best config of each of its tilings, the most hopeful first."""
    found: dict[Order, dict[object, Candidate]] = {}
    for candidate in sorted(candidates, key=lambda x: x.estimate_us):
        if isinstance(config := candidate.config, Config) and (order := config.order(problem)):
            found.setdefault(order, {}).setdefault(tiling_of(config), candidate)
    return {order: list(own.values()) for order, own in found.items()}


def _times_us(kernels: Sequence[Kernel], bench: Bench) -> Iterator[float]:
    for kernel in kernels:
        with contextlib.suppress(Fault):
            yield bench.screen(kernel).time_us


def dissenters(
    prior: RangePrior, ms: Mapping[Kernel, int], recipe: Recipe, bench: Bench, call_us: float
) -> dict[Kernel, Fault]:
    """Runs the kernels on the same operands, and returns those whose bits differ from the most common.

    `ms` has an M that each takes, for one that cannot take the M at which the others are compared.
    """
    faults: dict[Kernel, Fault] = {}
    compared: set[Kernel] = set()
    for m in (min(_COMPARED_M, ladder.ends(prior.range)[1]), *ms.values()):
        symbols = ideal_symbols(problem := prior.range.at(m), prior.gpu.sm_count)
        able = [kernel for kernel in ms if not kernel.plan.unmet(symbols)]
        if compared.issuperset(able):
            continue
        compared.update(able)
        prepare(bench, problem, recipe.options, call_us)
        outputs = {}
        for kernel in able:
            try:
                outputs[kernel] = bench.output_checksum(kernel)
            except Fault as fault:  # a new worker has other addresses, on which a checksum depends
                return {kernel: fault}
        for usual, _ in Counter(outputs.values()).most_common(1):
            differs = Fault(Status.WRONG_RESULT, f"at M={m} its bits differ from those of the range's other kernels")
            faults |= {kernel: differs for kernel, output in outputs.items() if output != usual}
    return faults
