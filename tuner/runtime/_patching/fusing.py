"""Decides which of a model's blocks are fused, and at which Ms."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tuner._core.entry import Entry
from tuner.runtime._dense_experts import measured_entry
from tuner.runtime._dispatch import DISPATCHERS, Dispatcher, bias_pass_us
from tuner.runtime._patching import serving
from tuner.runtime._patching.blocks import REWRITTEN, Block, is_as_written, is_class_of_block, problems_of
from tuner.runtime._patching.lossless import is_tuned, pack_block, shared_addresses
from tuner.runtime._quantised.joined import join, why_unjoinable

_UNTUNED = "its four products were not all tuned"


def prepare_blocks(model: Any, table: Any, *, lossless: bool) -> dict[str, str]:
    """Merges or packs the weights of each block that can be fused, and returns by its name why another cannot."""
    blocks = {name: module for name, module in model.named_modules() if is_class_of_block(type(module))}
    if not blocks:
        return {type(model).__name__: "it has no block that can be fused"}
    shared, unfused = shared_addresses(model), {}
    for name, layer in blocks.items():
        block = Block(layer)
        reason = block.why_unsuited(once_joined=True) if is_as_written(layer, type(layer).__module__) else REWRITTEN
        if not reason and block.is_quantised:
            reason = _join(block, table)
        elif not (reason or (lossless and pack_block(block, table, shared)) or _is_listed(table._dispatcher, block)):
            reason = _UNTUNED
        if reason:
            unfused[name or type(layer).__name__] = f"it is not fused, since {reason}"
        else:
            block.merge()
    return unfused


def _join(block: Block, table: Any) -> str | None:
    """Returns the reason if it leaves a quantised block's layers apart."""
    if reason := why_unjoinable(block.groups):
        return reason
    for group, dense in zip(block.groups, problems_of(*block.sizes), strict=True):
        problem = replace(group[0].problem, n=dense.n, epilogue=dense.epilogue, prologue=dense.prologue)
        if not is_tuned(table, group[0].packed.device, problem):
            return _UNTUNED
    join(block.groups)
    return None


def _is_listed(dispatcher: Dispatcher, block: Block) -> bool:
    listings = dispatcher.index.listings_of
    return all(any(replace(x.problem, m=1) == p for x in listings(p.n, p.k)) for p in problems_of(*block.sizes))


def _merge_again(layer: Any, dispatcher: Dispatcher) -> None:
    """Call it after anything that gives parameters new memory. A block that will never run fused is left as it is."""
    block = Block(layer)
    if not block.why_unsuited() and (block.is_packed or _is_listed(dispatcher, block)):
        block.merge()


def members(base: Any, dispatcher: Dispatcher) -> dict[str, Callable[..., Any]]:
    """Returns the methods of a block's patched class. Its own `forward` still takes every call that is not served."""
    number, own_forward = dispatcher.number, base.forward

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and _is_worth_a_look(number, x := arguments[0]):
            block = Block(self)
            if block.takes(x) and _is_quicker(number, block, x):
                return block.run(number, x, keywords)
        return own_forward(self, *arguments, **keywords)

    def _apply(self: Any, *arguments: Any, **keywords: Any) -> Any:
        base._apply(self, *arguments, **keywords)
        _merge_again(self, dispatcher)
        return self

    def __setstate__(self: Any, state: Any) -> None:
        base.__setstate__(self, state)
        _merge_again(self, dispatcher)

    is_original = own_forward.__module__ == base.__module__
    return {"forward": forward, "_apply": _apply, "__setstate__": __setstate__} if is_original else {}


def _is_worth_a_look(number: int, x: Any) -> bool:
    """Reading a block takes the host as long as several launches, which an eager call that is not served would lose."""
    if torch.compiler.is_compiling():
        return True
    return not (x.requires_grad and torch.is_grad_enabled()) and _has_a_norm_at(number, math.prod(x.shape[:-1]))


@functools.lru_cache(maxsize=4096)
def _has_a_norm_at(number: int, m: int) -> bool:
    normed = (x for x in DISPATCHERS[number].index.listings if x.problem.has_prologue)
    return any(x.problem.is_packed or x.is_measured_at(m) for x in normed)


def _is_quicker(number: int, block: Block, x: Any) -> bool:
    """Packed weights have no other way to run."""
    if block.is_packed or (gpu := serving.gpu_of(x.device)) is None:
        return block.is_packed
    rows = x.numel() // x.shape[-1]
    for last_m, is_quicker in _constant_spans(number, gpu, *block.sizes):
        if rows <= last_m:
            return bool(is_quicker)
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_spans(number: int, gpu: int, *sizes: Any) -> tuple[tuple[int, bool], ...]:
    return _spans(number, gpu, *sizes)


@functools.cache
def _spans(number: int, gpu: int, *sizes: Any) -> tuple[tuple[int, bool], ...]:
    """Returns the last M of each run of Ms at which the fused block should be the quicker, or should not."""
    dispatcher, problems = DISPATCHERS[number], problems_of(*sizes)

    def is_quicker(m: int) -> bool:
        entries = [measured_entry(dispatcher, gpu, replace(x, m=m), ours_only=False) for x in problems]
        return all(entries) and sum(_gain_us(entry) for entry in entries if entry) >= 0

    runs = itertools.groupby(dispatcher.index.last_ms(problems), is_quicker)
    return tuple((max(run), verdict) for verdict, run in runs)


def _gain_us(entry: Entry) -> float:
    """cuBLASLt was timed without the norm, which is at least a pass over A."""
    if entry.forced or entry.vendor is None or entry.backend == "cublaslt":
        return 0
    norm_us = bias_pass_us(replace(entry.problem, n=entry.problem.k), entry) * entry.problem.has_prologue
    return entry.vendor.time_us + norm_us - entry.time_us
