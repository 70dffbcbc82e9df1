"""The public face of the runtime."""

import csv
import io
import operator
import os
import sys
from pathlib import Path
from typing import Any

from tuner._bundle.folder import read_bundle
from tuner._errors import InputError
from tuner._files import replace_file
from tuner._problem import make_problem
from tuner._table import Index, Lookup
from tuner.runtime import _arrays
from tuner.runtime._dispatch import Dispatcher


def load(path: str | os.PathLike[str]) -> "Table":
    """Reads and checks a bundle, or raises `BundleError`. The GPU is not touched until the first product."""
    return Table(Dispatcher(Index(read_bundle(Path(path)))))


class Table:
    """A loaded bundle, made by `load`. Threads and streams may share it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._number = dispatcher.number
        self._torch: Any = None
        if "torch" in sys.modules:  # so that the op is registered before any compiler traces a call
            self._adopt_torch()

    def matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        """`a[..., K] @ b[K, N]`. The layout comes from the strides, and a miss is left to the framework."""
        if self._is_tensor(a):
            return self._torch.matmul(self._number, a, b, out)
        return _arrays.matmul(self, self._dispatcher, a, b, out)

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """`x[..., K] @ weight[N, K].T + bias[N]`."""
        if self._is_tensor(x):
            return self._torch.linear(self._number, x, weight, bias)
        return _arrays.linear(self, self._dispatcher, x, weight, bias)

    def patch(self, model: Any) -> int:
        """Sends each plain `torch.nn.Linear` in a model through this table, and returns how many there were."""
        self._adopt_torch()
        return int(self._torch.patch(self._number, model))

    def lookup(
        self, m: int, n: int, k: int, dtype: Any = "bf16", layout: str = "nt", *, gpu: str | None = None
    ) -> Lookup:
        """What dense, aligned operands would get.

        `gpu` is a name. Without it, the answer is for the current device, or where there is none for the
        bundle's only GPU.
        """
        sizes = operator.index(m), operator.index(n), operator.index(k)
        if min(sizes) < 0:
            raise ValueError(f"M, N and K cannot be negative, and they are {m}, {n} and {k}.")
        index = self._dispatcher.index
        try:
            card = index.card_named(gpu) if gpu else self._dispatcher.current_card() or index.only_card()
            return index.find(card, make_problem(sizes, str(dtype), layout))
        except InputError as error:
            raise ValueError(str(error)) from None

    @property
    def misses(self) -> dict[tuple[int, int, int, str, str], int]:
        """The count of calls that found no entry, by (m, n, k, dtype, layout), most frequent first."""
        return {(p.m, p.n, p.k, p.dtype, p.layout): count for p, count in self._dispatcher.misses()}

    def save_misses(self, path: str | os.PathLike[str]) -> None:
        """Writes the misses as a suite for `tune bench`."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["group", "m", "n", "k", "dtype", "layout", "count"])
        writer.writerows(["missed", *problem, count] for problem, count in self.misses.items())
        replace_file(Path(path).resolve(), text.getvalue().encode())

    def _is_tensor(self, array: Any) -> bool:
        if self._torch is None:
            if "torch" not in sys.modules:
                return False
            self._adopt_torch()
        return isinstance(array, self._torch.Tensor)

    def _adopt_torch(self) -> None:
        from tuner.runtime import _torch

        self._torch = _torch
