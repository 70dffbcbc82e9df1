"""Hands PyTorch's `mm`, `addmm` and `bmm` to a server, which may work them out instead.

The kernels sit under the dispatch key BackendSelect. That comes after autograd, autocast, `vmap` and tensor subclasses,
so all of those keep their meaning, and before the device's own kernel, which stays in place for what is declined.
While they are registered, every product in the process costs a call into Python, so they are withdrawn when idle.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

# How many calls of a model may go by that have no use for the kernels, before they are withdrawn.
_PATIENCE = 4
_REMEMBERED_PASSES = 256
_RANKS = {"mm": 2, "addmm": 2, "bmm": 3}
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_DENSE = torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU
_current_node, _next_node_number = torch._C._current_autograd_node, torch._C._autograd._get_sequence_nr


_BY_BITS: dict[int, tuple[Any, bool]] = {}


def _read_keys(keys: Any) -> tuple[Any, bool]:
    """Returns the dispatch keys that come after ours, and whether the operands are ordinary tensors with memory."""
    below = keys & _BELOW
    return _BY_BITS.setdefault(keys.raw_repr(), (below, below.highestPriorityTypeId() in _DENSE))


class Server(Protocol):
    def serve(self, a: Any, b: Any, bias: Any) -> Any:
        """Returns `a @ b + bias`, or None to leave it to PyTorch. Both are matrices, or both batches of them."""


class _Scope(threading.local):
    is_open = False
    server: Server | None = None


scope = _Scope()


class _Interceptor:
    def __init__(self) -> None:
        # Serves the products that are outside any scope.
        self.default: Server | None = None
        self._lock = threading.Lock()
        self._library: Any = None
        # From PyTorch 2.9, these keep the kernels alive after their registration.
        self._held: list[Any] = []
        self._idle_calls = 0
        # The threads that are within `run`, and those that have made a product outside it.
        self._running: set[int] = set()
        self._outsiders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # The autograd nodes that each recent forward pass made, by their numbers.
        self._passes: deque[tuple[range, Server]] = deque(maxlen=_REMEMBERED_PASSES)

    @property
    def may_withdraw_within_a_product(self) -> bool:
        return bool(self._held)

    @property
    def is_registered(self) -> bool:
        return self._library is not None

    def run(self, server: Server | None, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Gives the server the products of this call, and of its backward pass."""
        first_node, thread = _next_node_number(), threading.get_ident()
        with self._lock:
            self._running.add(thread)
        scope.is_open, scope.server = True, server
        try:
            return call(*arguments, **keywords)
        finally:
            scope.is_open, scope.server = False, None
            self._running.discard(thread)
            if server and (nodes := range(first_node, _next_node_number())):
                self._passes.appendleft((nodes, server))

    def prepare(self, is_needed: bool) -> None:
        """Call this before each `run`."""
        self._idle_calls = 0 if is_needed else self._idle_calls + 1
        if is_needed and self._library is None:
            self._register()
        elif self._idle_calls >= _PATIENCE and self._library is not None:
            self.withdraw()

    def withdraw(self) -> None:
        """PyTorch does not guard its table against a product in another thread, so this waits for a time with none."""
        with self._lock:
            others = self._running | {thread.ident for thread in self._outsiders if thread.is_alive()}
            if self._library is not None and others <= {threading.get_ident()}:
                self._library._destroy()
                self._library = None

    def forget(self) -> None:
        """Leaves to PyTorch the backward passes that are still to come."""
        self._passes.clear()

    def _register(self) -> None:
        with self._lock:
            if self._library is None:
                library = torch.library.Library("aten", "IMPL")
                for name, rank in _RANKS.items():
                    # Dynamo would otherwise trace the kernel, where a compiled function falls back to eager code.
                    kernel = torch.compiler.disable(self._kernel(getattr(torch.ops.aten, name).default, rank))
                    library.impl(name, kernel, _KEY.name, with_keyset=True)
                    if hasattr(torch.library, "get_kernel"):
                        self._held.append(torch.library.get_kernel(f"aten::{name}", _KEY.name))
                self._library, self._held = library, self._held[-2 * len(_RANKS) :]

    def _kernel(self, op: Any, rank: int) -> Callable[..., Any]:
        redispatch = op._handle.redispatch_boxed

        def kernel(keys: Any, *operands: Any, **factors: Any) -> Any:
            keys, is_dense = _BY_BITS.get(keys.raw_repr()) or _read_keys(keys)
            server = scope.server if scope.is_open else self._server_outside_scope()
            if server and is_dense and not factors:
                a, b = operands[-2:]
                if a.ndim == b.ndim == rank:
                    result = server.serve(a, b, operands[0] if len(operands) == 3 else None)
                    if result is not None:
                        return result
            return redispatch(keys, *operands, **factors)

        return kernel

    def _server_outside_scope(self) -> Server | None:
        if (node := _current_node()) is None:
            self._outsiders.add(threading.current_thread())
            return self.default
        number = node._sequence_nr()
        return next((server for nodes, server in tuple(self._passes) if number in nodes), self.default)


interceptor = _Interceptor()
