"""Lets Inductor optimise a patched model's ordinary graph, and then replaces the products that our kernels win."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from tuner import __version__
from tuner.runtime._dispatch import DISPATCHERS, Dispatcher
from tuner.runtime._operands import ALIGNMENT
from tuner.runtime._patching.products import Operand, read_product
from tuner.runtime._patching.serving import TOO_SMALL, TableServer, Verdict, judge

# Names a patched class's function that returns its patch.
PATCH_ATTRIBUTE = "_gemm_tuner_patch"
_aten = torch.ops.aten


class _Claim(NamedTuple):
    number: int
    host_us: float


# By Dynamo's id for a compilation, which its backward graph shares. The key None holds for every other one.
_claims: dict[Hashable, _Claim] = {}


def spell_claim(number: int, host_us: float) -> str:
    """Dynamo keeps a text constant, where it may turn a number into a symbol."""
    return json.dumps([number, host_us])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def claim_graph(claim: str) -> bool:
    """Dynamo runs this while it traces a patched module, and leaves nothing of it in the graph."""
    if claim and (compilation := _compilation()):
        _claims[compilation] = _Claim(*json.loads(claim))
    return True


def claim_every_graph(number: int, host_us: float) -> None:
    _claims[None] = _Claim(number, host_us)


def _compilation() -> Hashable:
    """`torch.compiler.reset` starts the ids again, so the id's own identity is part of the key."""
    compile_id = CompileContext.current_compile_id()
    return compile_id and _Identity(compile_id)


class _Identity:
    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._held is self._held


def _current_claim() -> _Claim | None:
    """A graph is a patched model's if Dynamo traced a call of one of its modules, or began in a method of one."""
    if (compilation := _compilation()) and compilation not in _claims:
        try:
            owner = InstructionTranslator.current_tx().f_locals.get("self")
        except AttributeError:  # a backward graph is compiled later
            owner = None
        if dispatcher := getattr(how := getattr(type(owner), PATCH_ATTRIBUTE, lambda: None)(), "dispatcher", None):
            _claims[compilation] = _Claim(dispatcher.number, how.host_us)  # type: ignore[union-attr]
    return _claims.get(compilation) or _claims.get(None)


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """Runs the program's own passes of the same stage first.

    Before Inductor's patterns it takes only the products with a bias, which those may split in two. The bare ones wait
    until after them, when any that Inductor fuses with a sum, or pads, have become something else.
    """

    def __init__(self, targets: Sequence[Any], earlier: Any) -> None:
        self._targets = targets
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * (earlier is not None)

    def uuid(self) -> Any:
        keys = [found.uuid() if isinstance(found, CustomGraphPass) else None for found in self._earlier]
        claim = _current_claim()
        ours = claim and (*claim, DISPATCHERS[claim.number].identity, __version__)
        return None if None in keys else repr((keys, ours))

    def __call__(self, graph: Any) -> None:
        for earlier in self._earlier:
            earlier(graph)
        if (claim := _current_claim()) is None or config.cpp_wrapper:
            return
        for node in [node for node in graph.nodes if node.op == "call_function" and node.target in self._targets]:
            bias, a, b = (None, *node.args)[-3:]
            if not node.kwargs and self._wins(claim, a, b, bias):
                node.target, node.args = torch.ops.gemm_tuner.product.default, (a, b, bias, claim.number)

    def _wins(self, claim: _Claim, a: Any, b: Any, bias: Any) -> bool:
        dispatcher, values = DISPATCHERS[claim.number], [x and x.meta["val"] for x in (a, b, bias)]
        operands = [None if value is None else _operand(value) for value in values]
        if any(operand is None for operand, value in zip(operands, values, strict=True) if value is not None):
            return False
        product, device = read_product(*operands), values[0].device  # type: ignore[arg-type]
        verdict = judge(dispatcher, device, product, may_add_bias=False)
        # A CUDA graph's replays cost the host nothing, so there a varying M may as well look itself up.
        host_us = 0 if config.triton.cudagraphs else claim.host_us
        varies = isinstance(values[0].shape[-2], torch.SymInt)
        if verdict.gain_us > host_us or (varies and not host_us and _wins_at_some_m(dispatcher, verdict)):
            return True
        if _aten.mm.default in self._targets:  # the last pass
            problem = verdict.product.problem if verdict.product else None
            dispatcher.tally(problem, TOO_SMALL if verdict.entry else verdict.outcome).calls += 1
        return False


def _wins_at_some_m(dispatcher: Dispatcher, verdict: Verdict) -> bool:
    if verdict.product is None:
        return False
    problem = verdict.product.problem
    peers = (
        x for x in dispatcher.index.listings_of(problem.n, problem.k) if replace(x.problem, m=problem.m) == problem
    )
    return any(peer.open().backend == "kernel" for peer in peers)


def _operand(value: Any) -> Operand | None:
    """Uses the sizes of the first call, and adds no guard. Returns None for a size that depends on the data."""
    sizes = [x.node.hint if isinstance(x, torch.SymInt) else x for x in (*value.shape, *value.stride())]
    offset = value.storage_offset()
    offset = offset.node.hint if isinstance(offset, torch.SymInt) else offset
    if None in (*sizes, offset) or value.layout != torch.strided:
        return None
    offset_bytes = offset * value.element_size() % ALIGNMENT
    return Operand(sizes[: value.ndim], sizes[value.ndim :], value.dtype, value.device, offset_bytes)


def register_passes() -> None:
    stages = {"pre": [_aten.addmm.default], "post": [_aten.addmm.default, _aten.mm.default, _aten.bmm.default]}
    for stage, targets in stages.items():
        if not isinstance(earlier := getattr(config, name := f"post_grad_custom_{stage}_pass"), _Pass):
            setattr(config, name, _Pass(targets, earlier))


_servers: dict[int, TableServer] = {}


def _product(a: Any, b: Any, bias: Any, table: int) -> Any:
    """The `out` forms of PyTorch's products are not intercepted, so a call is looked up only once."""
    if table in DISPATCHERS:
        server = _servers.get(table) or _servers.setdefault(table, TableServer(DISPATCHERS[table], 0))
        if (result := server.serve(a, b, bias)) is not None:
            return result
    if bias is not None:
        return torch.addmm(bias, a, b, out=_output(a, b))
    multiply: Callable[..., Any] = torch.mm if a.ndim == 2 else torch.bmm
    return multiply(a, b, out=_output(a, b))


def _output(a: Any, b: Any, *_: object) -> Any:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


# It is defined without `custom_op`, whose layers for autograd would double the host's cost, and are not needed here.
_library = torch.library.Library("gemm_tuner", "FRAGMENT")
_library.define(
    "product(Tensor a, Tensor b, Tensor? bias, int table) -> Tensor", tags=torch.Tag.needs_fixed_stride_order
)
_library.impl("product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("gemm_tuner::product", _output, lib=_library)
