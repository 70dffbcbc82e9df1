"""Decides which of a program's products run on our kernels, and launches those."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tuner._core.entry import Entry
from tuner.runtime._dispatch import Dispatcher, Route, bias_pass_us
from tuner.runtime._patching.products import Product, key_of, operands_of, read_product
from tuner.runtime._tensors import launch
from tuner.runtime._usage import CUBLASLT, HIT, MISS, Tally

# What a product costs the host for passing through Python, beyond PyTorch's own launch: see benchmarks/host_cost.py.
HOST_US = 10.0
TOO_SMALL = "its gain is less than a launch from Python costs, so it waits for a CUDA graph"
_ON_THE_CPU = "it is not on a GPU"
_NO_BIAS = "it was tuned without its bias, and a second pass would cost more than the gain"


class Verdict(NamedTuple):
    """`entry` is None unless our kernel should be `gain_us` quicker. `product` is the one that the entry is for."""

    outcome: str
    product: Product | None = None
    entry: Entry | None = None
    gain_us: float = 0


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def gpu_of(device: Any) -> int | None:
    return device.index if device.type == "cuda" else None


def judge(dispatcher: Dispatcher, device: Any, product: Product | str, *, may_add_bias: bool) -> Verdict:
    """An entry that fuses the bias comes first. fp16 never adds it afterwards, since the bare sum could overflow."""
    if (gpu := gpu_of(device)) is None:
        return Verdict(_ON_THE_CPU)
    if isinstance(product, str):
        return Verdict(product)
    if entry := dispatcher.find(gpu, *product):
        return (
            Verdict(HIT, product, entry, _gain_us(entry)) if entry.backend == "kernel" else Verdict(CUBLASLT, product)
        )
    dispatcher.allow_miss(gpu, *product)
    problem = product.problem
    if problem.epilogue != "none" and problem.dtype != "fp16" and may_add_bias:
        bare = judge(
            dispatcher, device, product._replace(problem=replace(problem, epilogue="none")), may_add_bias=False
        )
        if bare.entry:
            gain_us = bare.gain_us - bias_pass_us(problem, bare.entry)
            return bare._replace(gain_us=gain_us) if gain_us > 0 else Verdict(_NO_BIAS, product)
    return Verdict(MISS, product)


def _gain_us(entry: Entry) -> float:
    return math.inf if entry.forced or entry.vendor is None else entry.vendor.time_us - entry.time_us


class _Decision(NamedTuple):
    """`tally` counts the calls that PyTorch runs. The route counts its own."""

    tally: Tally
    route: Route | None = None
    gain_us: float = 0
    adds_bias: bool = False


@dataclass
class TableServer:
    """A kernel runs if it gains more than `host_us`, or in a CUDA graph, whose replays cost the host nothing.

    `balance_us` is all that the kernels have gained, less what every product that came here has cost the host.
    """

    dispatcher: Dispatcher
    host_us: float
    balance_us: float = 0

    def serve(self, a: Any, b: Any, bias: Any) -> Any:
        key = key_of(a, b, bias)
        tally, route, gain_us, adds_bias = self.dispatcher.routes.served.get(key) or self._decide(key, a, b, bias)
        self.balance_us -= self.host_us
        if route is None or not (gain_us > self.host_us or is_capturing()):
            tally.calls += 1
            return None
        self.balance_us += gain_us
        c = a.new_empty(*a.shape[:-1], b.shape[-1])
        if bias is None or adds_bias:
            launch(route, c, a=a.data_ptr(), b=b.data_ptr())
        else:
            launch(route, c, a=a.data_ptr(), b=b.data_ptr(), bias=bias.data_ptr())
        return c.add_(bias) if adds_bias else c

    def _decide(self, key: tuple[Any, ...], a: Any, b: Any, bias: Any) -> _Decision:
        dispatcher, read = self.dispatcher, read_product(*operands_of(key))
        outcome, product, entry, gain_us = judge(dispatcher, a.device, read, may_add_bias=True)
        if product and entry:
            adds_bias = bias is not None and product.problem.epilogue == "none"
            # Any aligned address will do for the output until a call brings the real one.
            addresses = {"a": a.data_ptr(), "b": b.data_ptr(), "c": a.data_ptr() - product.operands["a"]}
            addresses["bias"] = 0 if bias is None or adds_bias else bias.data_ptr()
            route = dispatcher.route_of(a.get_device(), entry, product.problem, product.operands | addresses)
            decision = _Decision(dispatcher.tally(product.problem, TOO_SMALL), route, gain_us, adds_bias)
            decision = decision if route.bound else _Decision(route.tally)
        else:
            decision = _Decision(dispatcher.tally(product.problem if product else None, outcome))
        dispatcher.remember(key, decision, dispatcher.routes.served)
        return decision
