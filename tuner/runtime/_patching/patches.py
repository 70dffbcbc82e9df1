"""What a patched model does when it is called: who serves its products, and whether that is worth the host's time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tuner.runtime._dispatch import Dispatcher
from tuner.runtime._patching import experts, fusing
from tuner.runtime._patching.interception import Server
from tuner.runtime._patching.serving import HOST_US, TableServer, is_capturing

# The calls with one size of input that are watched before it is judged. A backward pass follows the first.
_TRIAL_CALLS = 2
# After this many sizes within one power of two have lost, a new one there gets no trial.
_LOSING_SIZES = 8
_MAX_SIZES = 4096


class Patch(Protocol):
    # The subclass that it gives each class of module.
    classes: dict[type, type]

    @property
    def is_idle(self) -> bool:
        """Whether a call can go straight to the model."""

    def server_for(self, module: Any, size: int) -> Server | None:
        """Returns who serves an outermost call of this module, whose first tensor has `size` elements."""

    def around_experts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the `forward` of a class of Transformers' experts."""

    def block_members(self, base: Any) -> dict[str, Callable[..., Any]]:
        """Returns the methods that it replaces in a class of Llama-style blocks."""


@dataclass
class _Account:
    server: TableServer
    calls: int = 0


class TablePatch:
    """Looking at a product costs the host time whether or not it is a hit, and in a program that waits for the host,
    that is time lost. So each size of input has an account, and is left wholly to PyTorch if it does not pay.
    """

    def __init__(self, table: Any, host_us: float = HOST_US, fuses: bool = False) -> None:
        self.table, self.host_us, self.fuses = table, host_us, fuses
        self.dispatcher: Dispatcher = table._dispatcher
        self.classes: dict[type, type] = {}
        self._accounts: dict[Any, _Account] = {}
        self._losses: Counter[Any] = Counter()

    def __deepcopy__(self, _: object) -> "TablePatch":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TablePatch, (self.table, self.host_us, self.fuses)

    @property
    def is_idle(self) -> bool:
        return not torch.cuda.is_initialized()

    def close_accounts(self) -> None:
        self._accounts.clear()
        self._losses.clear()

    def around_experts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return experts.served(forward, self.dispatcher, self.host_us)

    def block_members(self, base: Any) -> dict[str, Callable[..., Any]]:
        return fusing.members(base, self.dispatcher) if self.fuses else {}

    def server_for(self, module: Any, size: int) -> Server | None:
        if is_capturing():
            return TableServer(self.dispatcher, self.host_us)
        mode = type(module), torch.is_grad_enabled()
        if (account := self._accounts.get((mode, size))) is None:
            if self._losses[mode, size.bit_length()] >= _LOSING_SIZES:
                return None
            if len(self._accounts) == _MAX_SIZES:
                self._accounts.clear()
            account = self._accounts[mode, size] = _Account(TableServer(self.dispatcher, self.host_us))
        account.calls += 1
        pays = account.server.balance_us > 0
        if account.calls == _TRIAL_CALLS:
            self._losses[mode, size.bit_length()] += -1 if pays else 1
        return account.server if pays or account.calls <= _TRIAL_CALLS else None
