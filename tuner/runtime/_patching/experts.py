"""Runs the dense experts of a Transformers model as two grouped products, at the Ms where those should be quicker."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tuner._core.experts import gate_of
from tuner._core.problem import Problem
from tuner.runtime._dense_experts import grouped_product, problems_of, spans_of
from tuner.runtime._dispatch import Dispatcher
from tuner.runtime._patching import serving
from tuner.runtime._request import DTYPES
from tuner.runtime._routing import is_experts, product_names, run_module
from tuner.runtime._tensors import has_memory
from tuner.runtime._usage import MISS

# A layer is about this many launches from Python. Where its products take less time than those, the host sets the pace.
_LAUNCHES = 30
_SLOW = "Transformers' own experts may be as quick"


def layer_of(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Returns the arguments of `problems_of` as plain values, or None if the call is not one for our kernels."""
    if len(arguments) != 3 or not is_experts(module):
        return None
    x, choices, _ = arguments
    first, second = (getattr(module, name) for name in product_names(module))
    if x.ndim != 2 or choices.ndim != 2 or x.dtype not in (torch.bfloat16, torch.float16):
        return None
    if not all(has_memory(w) and w.dtype == x.dtype and w.is_contiguous() for w in (first, second)):
        return None
    if torch.is_autocast_enabled(x.device.type):
        return None
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*arguments, *module.parameters())):
        return None
    (experts, *sizes), layout = first.shape, "nn" if module.is_transposed else "nt"
    width = second.shape[1 if module.is_transposed else 2]
    n, k = sizes[::-1] if module.is_transposed else sizes
    return experts, n, k, width, DTYPES[x.dtype], layout, module.has_bias, gate_of(module)


def served(forward: Callable[..., Any], dispatcher: Dispatcher, host_us: float) -> Callable[..., Any]:
    """Wraps the `forward` of a class of experts, which still takes every call that is not served."""
    number, least_us = dispatcher.number, _LAUNCHES * host_us

    def forward_or_ours(self: Any, *arguments: Any, **keywords: Any) -> Any:
        layer = None if keywords else layer_of(self, arguments)
        if layer is None or (gpu := serving.gpu_of(arguments[0].device)) is None:
            return forward(self, *arguments, **keywords)
        (x, choices, weights), is_eager, outcome = arguments, not torch.compiler.is_compiling(), MISS
        for last_m, gate, time_us, is_forced in _constant_spans(number, gpu, is_eager, *layer):
            if choices.numel() > last_m:
                continue
            if time_us and (not is_eager or time_us >= least_us or is_forced or serving.is_capturing()):
                return run_module(self, x, choices, weights, gate, _product_of(number), layer[0])
            outcome = MISS if time_us is None else serving.TOO_SMALL if time_us else _SLOW
            break
        if is_eager:
            for problem in problems_of(*layer)[::2]:
                dispatcher.allow_miss(gpu, _at(problem, choices.numel()), {})
                dispatcher.tally(_at(problem, choices.numel()), outcome).calls += 1
        return forward(self, *arguments, **keywords)

    return forward_or_ours


def _product_of(number: int) -> Callable[..., Any]:
    def product(module: Any, name: str, *others: Any) -> Any:
        return grouped_product(number, module.is_transposed)(getattr(module, name), *others)

    return product


@functools.lru_cache(maxsize=4096)
def _at(problem: Problem, m: int) -> Problem:
    return replace(problem, m=m)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_spans(number: int, gpu: int, is_eager: bool, *layer: Any) -> tuple[tuple[Any, ...], ...]:
    """A graph is guarded by the ends of its span, so there neighbours that are treated alike become one."""
    if is_eager:
        return spans_of(number, gpu, *layer)
    runs = itertools.groupby(spans_of(number, gpu, *layer), lambda span: (span.gate, bool(span.time_us), False))
    return tuple((max(span.last_m for span in run), *treatment) for treatment, run in runs)
