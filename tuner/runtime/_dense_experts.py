"""The two grouped products of a layer of dense experts, and the Ms at which a table has quick kernels for both."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tuner._core.entry import Entry, Listing
from tuner._core.experts import with_gate
from tuner._core.problem import Problem, make_problem
from tuner.runtime._dispatch import DISPATCHERS, Dispatcher
from tuner.runtime._fused import gemm
from tuner.runtime._request import Request

# An entry is raced against cuBLASLt on an even batch, which real routing never is. Wherever PyTorch's grouped product
# was measured it ran at under three quarters of that speed, so ours must reach this much of it.
_LEAST_SPEED = 0.8


class Span(NamedTuple):
    """It begins where the one before ends. Its time is None if it was not tuned, and zero if ours may be the slower."""

    last_m: int
    gate: str | None = None
    time_us: float | None = None
    is_forced: bool = False


@functools.cache
def problems_of(
    experts: int, n: int, k: int, width: int, dtype: str, layout: str, has_bias: bool, gate: str | None
) -> tuple[Problem, Problem, Problem]:
    """Returns the first product with its gate fused if it can be, that product bare, and the second. M is zero."""
    kind: dict[str, Any] = {"epilogue": "bias" if has_bias else "none", "experts": experts}
    first, second = (make_problem((1, *sizes), dtype, layout, **kind) for sizes in ((n, k), (k, width)))
    return replace(with_gate(first, gate), m=0), replace(first, m=0), replace(second, m=0)


def grouped_product(number: int, is_transposed: bool) -> Callable[..., Any]:
    def product(weight: Any, rows: Any, bias: Any, activation: str | None, counts: Any) -> Any:
        b = weight if is_transposed else weight.mT
        return gemm(number, Request(rows, b, bias, expert_rows=counts, activation=activation), None)

    return product


@functools.cache
def spans_of(number: int, gpu: int, *layer: Any) -> tuple[Span, ...]:
    dispatcher, (fused, bare, second) = DISPATCHERS[number], problems_of(*layer)
    spans = []
    for last_m in dispatcher.index.last_ms((bare, second)):
        entries = [measured_entry(dispatcher, gpu, replace(problem, m=last_m)) for problem in (fused, bare, second)]
        if not ((up := entries[0] or entries[1]) and (down := entries[2])):
            spans.append(Span(last_m))
            continue
        time_us = up.time_us + down.time_us
        even_us = sum(x.vendor.time_us if x.vendor and not x.forced else x.time_us for x in (up, down))
        is_quick = even_us >= _LEAST_SPEED * time_us
        gate = up.problem.activation if up.problem.is_gated and is_quick else None
        spans.append(Span(last_m, gate, time_us * is_quick, up.forced and down.forced))
    return tuple(spans)


def measured_entry(dispatcher: Dispatcher, gpu: int, problem: Problem, *, ours_only: bool = True) -> Entry | None:
    entry = dispatcher.find(gpu, problem, {}) if problem.m else None
    if entry is None or (ours_only and entry.backend != "kernel"):
        return None
    return entry if Listing.of(entry).is_measured_at(problem.m) else None
