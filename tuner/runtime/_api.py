"""The public face of the runtime."""

import csv
import hashlib
import importlib.util
import io
import operator
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from tuner._core.errors import OLDEST_TRANSFORMERS, BundleError, InputError, install_command
from tuner._core.files import write_user_file
from tuner._core.problem import Problem, make_problem
from tuner._deploy.bundle.manifest import MANIFEST
from tuner._deploy.bundle.reading import load_bundle
from tuner._deploy.lookup import Index, Lookup
from tuner._deploy.machine import find_here
from tuner.runtime import _arrays
from tuner.runtime._dispatch import Dispatcher
from tuner.runtime._usage import Usage
from tuner.runtime._weights import PackedWeight

# The latest table of each identity.
_TABLES: dict[str, "Table"] = {}


def load(path: str | os.PathLike[str], *, check_every: int = 0) -> "Table":
    """Reads and checks a bundle, or raises `BundleError`. The GPU is not touched until the first product.

    With `check_every`, one in that many calls of each shape is checked by checksums, and raises FloatingPointError if
    a row is off. The bundle must have been exported with `--checksums`.
    """
    if operator.index(check_every) < 0:
        raise ValueError(f"check_every is {check_every}. Give a count of calls, or 0 to check none.")
    folder = Path(path)
    index = Index(load_bundle(folder))
    if check_every and not any(listing.open().checked for listing in index.listings):
        raise BundleError(f"{folder} has no checked kernels. Make it with: tune export --format bundle --checksums")
    identity = hashlib.sha256((folder / MANIFEST).read_bytes() + b"%d" % check_every * bool(check_every)).hexdigest()
    return Table(Dispatcher(index, identity, check_every), folder.resolve())


def _unpickle(identity: str, folder: Path | None, check_every: int = 0) -> "Table":
    """A table that cannot be loaded again becomes an empty one, so that whatever holds it still runs."""
    if table := _TABLES.get(identity):
        return table
    cause = "A pickled table had not been saved as a bundle."
    try:
        if folder:
            return load(folder, check_every=check_every)
    except BundleError as error:
        cause = f"A pickled table could not be loaded again. {error}"
    table = Table(Dispatcher(Index([]), ""))
    table._dispatcher.warn(cause)
    return table


class Table:
    """A loaded bundle, made by `load`. Threads and streams may share it."""

    def __init__(self, dispatcher: Dispatcher, folder: Path | None = None) -> None:
        self._dispatcher, self._folder = dispatcher, folder
        _TABLES[dispatcher.identity] = self
        self._number = dispatcher.number
        self._torch: Any = None
        # Each model's patches, by whether they fuse. A new one would have torch.compile start again.
        self._patches: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()
        if "torch" in sys.modules:  # so that the op is registered before any compiler traces a call
            self._adopt_torch()

    def __deepcopy__(self, _: object) -> "Table":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._dispatcher.identity, self._folder, self._dispatcher.check_every)

    def matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        """`a[..., K] @ b[K, N]`, or a batch. The layout comes from the strides, and a miss is left to the framework."""
        if type(b) is PackedWeight:
            return self.gemm(a, b, out=out)
        if self._is_tensor(a):
            return self._torch.matmul(self._number, a, b, out)
        return _arrays.matmul(self, self._dispatcher, a, b, out)

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """`x[..., K] @ weight[N, K].T + bias[N]`. The weight may be packed."""
        if type(weight) is PackedWeight:
            return self.gemm(x, weight, bias=bias)
        if self._is_tensor(x):
            return self._torch.linear(self._number, x, weight, bias)
        return _arrays.linear(self, self._dispatcher, x, weight, bias)

    def gemm(
        self,
        a: Any,
        b: Any,
        *,
        bias: Any = None,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        addend: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        out_dtype: Any = None,
        out_scale: Any = None,
        amax: Any = None,
        fast_accum: bool = False,
        expert_rows: Any = None,
        norm_weight: Any = None,
        norm_epsilon: float | None = None,
        out: Any = None,
    ) -> Any:
        """`activation(alpha * (a_scale * a) @ (b_scale * b) + beta * addend + bias)`, in one kernel.

        `a` and `b` are [..., K] and [K, N], or [B, M, K] and [B, K, N]. An fp8 output is multiplied by `out_scale`
        and saturates, and `amax` rises to its largest magnitude before that. What is given selects the entry.

        `b` may be a packed weight, which stands for its transpose. With `expert_rows`, int32 [E] on the device, `a` is
        [M, K] and `b` is [E, K, N]: each expert in turn takes that many rows, with its own `b_scale` and `bias`.

        With `norm_weight`, which is [K], and `norm_epsilon`, each row of `a` first goes through an RMS norm.
        """
        b, packing = b._as_operand(expert_rows) if type(b) is PackedWeight else (b, None)
        arrays = {"a": a, "b": b, "bias": bias, "addend": addend, "a_scale": a_scale, "b_scale": b_scale}
        # PyTorch 2.7 cannot trace `|` between dicts.
        arrays = {**arrays, "out_scale": out_scale, "amax": amax, "expert_rows": expert_rows}
        arrays = {**arrays, "norm_weight": norm_weight, "out": out}

        def run(*tensors: Any) -> Any:
            given = dict(zip(arrays, tensors, strict=True))
            self._is_tensor(given["a"])
            into = given.pop("out")
            request = self._torch.Request(
                **given,
                alpha=None if alpha is None else float(alpha),
                beta=None if beta is None else float(beta),
                norm_epsilon=None if norm_epsilon is None else float(norm_epsilon),
                activation=activation,
                out_dtype=self._torch.dtype_named(out_dtype),
                fast_accum=bool(fast_accum),
                packing=packing,
            )
            return self._torch.gemm(self._number, request, into)

        if self._is_tensor(a):
            return run(*arrays.values())
        result = _arrays.through_dlpack(run, *arrays.values(), hosts=["torch"])
        return result if out is None else out

    def patch(self, model: Any, *, fuse: bool = False, lossless: bool = False) -> int:
        """Runs a PyTorch model's products on our kernels where that is quicker, and returns how many layers it reached.

        That covers its backward pass, and `torch.compile`. Every other product stays PyTorch's own.
        With `fuse`, a Llama-style block whose four fused products were tuned runs as those, when it needs no gradient.
        With `lossless`, each bf16 layer that has a bf12 entry holds its weight in 12 bits, and that gets no gradient.
        """
        from tuner.runtime._patching.modules import patch, require_module
        from tuner.runtime._patching.patches import TablePatch

        require_module(model)
        how = self._patches.setdefault(model, {}).setdefault(bool(fuse), TablePatch(self, fuses=fuse))
        how.close_accounts()
        return patch(model, how, self._dispatcher.layers_left_alone, lossless=lossless)

    def unpatch(self, model: Any) -> None:
        """Undoes `patch`. A CUDA graph that was captured meanwhile keeps its kernels, but not lossless weights."""
        from tuner.runtime._patching.modules import unpatch

        unpatch(model)

    def from_pretrained(
        self,
        source: str | os.PathLike[str],
        *,
        device: Any = None,
        dtype: Any = None,
        revision: str | None = None,
        attn_implementation: str | None = None,
        fuse: bool = False,
    ) -> Any:
        """Loads a Transformers model from a folder or a Hub id, quantised or not, to run on this table's kernels.

        `device` is the GPU if there is one, and `dtype` is the checkpoint's. `fuse` is as in `patch`.
        Raises ValueError, with the tensor's name, for a checkpoint that cannot be loaded exactly.
        """
        if importlib.util.find_spec("transformers") is None:
            command = install_command(f"transformers>={OLDEST_TRANSFORMERS}")
            raise ImportError(f"from_pretrained needs Transformers. Run: {command}")
        from tuner.runtime._checkpoints.loading import from_pretrained

        try:
            return from_pretrained(self, source, device, dtype, revision, attn_implementation, fuse)
        except InputError as error:
            raise ValueError(str(error)) from None

    def replay(
        self,
        a: Any,
        b: Any,
        *,
        rows: Iterable[int] | None = None,
        a_scale: Any = None,
        b_scale: Any = None,
        out_dtype: Any = None,
        fast_accum: bool = False,
        tf32: bool | None = None,
        gpu: str | None = None,
    ) -> Any:
        """Works out on the CPU the very bits that `gemm(a, b)` gives on the GPU, for all of `a` or for these `rows`.

        It takes two matrices, of NumPy or PyTorch. `tf32` says how float32 is multiplied, by default as PyTorch is set
        to. `gpu` is as in `lookup`. Raises ValueError, with its name, for what it cannot model.
        """
        from tuner.runtime._replaying import Options, replay

        try:
            options = Options(rows, a_scale, b_scale, out_dtype, fast_accum, tf32, gpu)
            return replay(self._dispatcher.index, a, b, options)
        except InputError as error:
            raise ValueError(str(error)) from None

    def report(self) -> Usage:
        """Counts the hits, the cuBLASLt entries, the misses, and what was left alone and why. It prints as a table."""
        return Usage.of(self._dispatcher.counts(), self._dispatcher.layers_left_alone)

    def lookup(
        self,
        m: int,
        n: int,
        k: int,
        dtype: Any = "bf16",
        layout: str = "nt",
        *,
        gpu: str | None = None,
        out_dtype: Any = None,
        epilogue: str = "none",
        batch: int = 1,
        scaling: str | None = None,
        fast_accum: bool = False,
        weights: str = "dense",
        group_size: int | None = None,
        zero_points: bool = False,
        experts: int = 0,
        prologue: str = "none",
    ) -> Lookup:
        """What dense, aligned operands would get.

        `gpu` is a name. Without it, the answer is for the current device, or where there is none for the
        bundle's only GPU. It does not start CUDA, so the process may still fork.
        """
        sizes = operator.index(m), operator.index(n), operator.index(k)
        if min(sizes) < 0:
            raise ValueError(f"M, N and K cannot be negative, and they are {m}, {n} and {k}.")
        index = self._dispatcher.index
        try:
            problem = make_problem(
                sizes,
                str(dtype),
                layout,
                out_dtype=out_dtype and str(out_dtype),
                epilogue=epilogue,
                batch=operator.index(batch),
                scaling=scaling,
                fast_accum=fast_accum,
                weights=weights,
                group_size=group_size,
                zero_points=zero_points,
                experts=operator.index(experts),
                prologue=prologue,
            )
            if gpu:
                return index.find(index.card_named(gpu), problem)
            _, (found, warning) = find_here(index, problem)
        except InputError as error:
            raise ValueError(str(error)) from None
        self._dispatcher.warn(warning)
        return found

    @property
    def misses(self) -> dict[tuple[int, int, int, str, str], int]:
        """The count of calls that found no entry, by (m, n, k, dtype, layout), most frequent first."""
        counts: Counter[tuple[int, int, int, str, str]] = Counter()
        for p, count in self._dispatcher.misses():
            counts[p.m, p.n, p.k, p.dtype, p.layout] += count
        return dict(counts.most_common())

    def save_misses(self, path: str | os.PathLike[str]) -> None:
        """Writes the misses as a suite for `tune bench`, with a row for each whole problem."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["group", *(field.name for field in fields(Problem)), "count"])
        writer.writerows(["missed", *astuple(problem), count] for problem, count in self._dispatcher.misses())
        try:
            write_user_file(Path(path), text.getvalue())
        except InputError as error:
            raise ValueError(str(error)) from None

    def _is_tensor(self, array: Any) -> bool:
        if self._torch is None:
            if "torch" not in sys.modules:
                return False
            self._adopt_torch()
        return isinstance(array, self._torch.Tensor)

    def _adopt_torch(self) -> None:
        from tuner.runtime import _torch

        self._torch = _torch
