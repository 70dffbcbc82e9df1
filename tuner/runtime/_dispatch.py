"""Turns operands into a route: one of our kernels, tuned cuBLASLt, or the framework's own product."""

import contextlib
import ctypes
import itertools
import threading
import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from tuner._core.card import Card
from tuner._core.entry import Entry
from tuner._core.kernel import Kernel, dense_symbols
from tuner._core.plan import STRIDES, Plan, Symbols, evaluate
from tuner._core.problem import Problem
from tuner._core.support import why_unsupported
from tuner._deploy import machine
from tuner._deploy.lookup import Index
from tuner._gpu import context, cublaslt, device
from tuner._gpu.driver import DriverError, libcuda
from tuner._gpu.executor import BoundPlan, LoadedPlan
from tuner.runtime._checking import SampledPlan
from tuner.runtime._operands import ALIGNMENT, Matrix
from tuner.runtime._usage import CUBLASLT, HIT, MISS, Tally

_MAX_ROUTES = 4096
# A rough cost of adding a bias in a pass of its own, which the framework's product would have fused.
_PASS_US = 1.5
_PASS_BYTES_PER_US = 3e6
_CUBLASLT_WORKSPACE_BYTES = 32 << 20
_UNSUITED = "no kernel takes these types or strides"
_NOT_LOADED = "the driver could not load its kernel"

# By number, which is how a compiled graph names its table. They are never dropped, because a
# captured CUDA graph may still launch their kernels.
DISPATCHERS: dict[int, "Dispatcher"] = {}
_numbers = itertools.count()


class Route:
    """How one thread serves operands of one shape, layout and alignment. Without `bound`, the framework does."""

    def __init__(
        self,
        primary: Any = None,
        bound: BoundPlan | SampledPlan | cublaslt.BoundMatmul | None = None,
        workspace_bytes: int = 0,
        missed: Problem | None = None,
        takes_bias: bool = False,
    ) -> None:
        self.bound, self.workspace_bytes, self.missed, self.takes_bias = bound, workspace_bytes, missed, takes_bias
        self.fuses_bias = False
        self.tally = Tally()
        self._primary, self._used = primary, False
        if bound:
            self._current, self._primary_address = ctypes.c_void_p(), int(primary)
            self._get_current, self._current_reference = libcuda().cuCtxGetCurrent, ctypes.byref(self._current)

    @property
    def is_on_gpu(self) -> bool:
        return self._primary is not None

    def enqueue(self, values: Symbols, stream: int) -> None:
        assert self.bound
        self.tally.calls += 1
        self._get_current(self._current_reference)
        if self._used and self._current.value == self._primary_address:
            self.bound.enqueue(values, stream)
            return
        with context.borrowed(self._primary):
            self.bound.enqueue(values, stream)
        self._used = True

    def first_use(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which to run a fallback, whose library may set itself up in the middle of a graph
        capture.
        """
        first, self._used = not self._used, True
        return context.borrowed(self._primary) if first and self._primary else contextlib.nullcontext()


class _Device:
    def __init__(self, index: int) -> None:
        self.card, self.primary, self.fault = None, None, ""
        try:
            self.card, self.primary = Card.of(device.describe(index)), context.primary_context(index)
        except device.NoGpuError as error:
            self.fault = error.cause
        self.plans: dict[tuple[bytes, Plan], LoadedPlan] = {}
        self.matmuls: dict[Problem, cublaslt.Matmul] = {}


class _Routes(threading.local):
    def __init__(self) -> None:
        # For the table's own calls, and for a patched program's products.
        self.by_key: dict[Hashable, Any] = {}
        self.served: dict[Hashable, Any] = {}


class Dispatcher:
    def __init__(self, index: Index, identity: str, check_every: int = 0) -> None:
        """`identity` is the same for two tables, in any process, only if their entries are."""
        self.index, self.identity, self.check_every = index, identity, check_every
        self.number = next(_numbers)
        self.is_invariant = bool(index.invariant_layers) and all(x.is_invariant for x in index.listings)
        self.routes = _Routes()
        self._lock = threading.Lock()
        self._devices: dict[int, _Device] = {}
        self.layers_left_alone: dict[str, str] = {}
        self._tallies: dict[tuple[Problem | None, str], Tally] = {}
        self._warned: set[str] = set()
        DISPATCHERS[self.number] = self

    def warn(self, cause: str | None) -> None:
        """Once for each cause, whatever the program's warning filters would allow."""
        with self._lock:
            if cause is None or cause in self._warned:
                return
            self._warned.add(cause)
        warnings.warn(f"gemm-tuner falls back to the framework's own product. {cause}", RuntimeWarning, stacklevel=2)

    def tally(self, problem: Problem | None, outcome: str) -> Tally:
        with self._lock:
            return self._tallies.setdefault((problem, outcome), Tally())

    def counts(self) -> list[tuple[Problem | None, str, int]]:
        """Returns each problem and outcome with its calls, most frequent first."""
        with self._lock:
            counted = [(*key, tally.calls) for key, tally in self._tallies.items() if tally.calls]
        return sorted(counted, key=lambda count: -count[2])

    def misses(self) -> list[tuple[Problem, int]]:
        return [(problem, calls) for problem, outcome, calls in self.counts() if problem and outcome == MISS]

    def count_fallback(self, route: Route) -> None:
        """Counts a call that the framework runs. A wholly invariant table lets it run none on a GPU."""
        if self.is_invariant and route.is_on_gpu:
            raise invariance_error(f"It has no kernel for {route.missed or 'these operands'}.")
        (self.tally(None, "its bias would take a second pass") if route.bound else route.tally).calls += 1

    def remember(self, key: Hashable, value: Any, routes: dict[Hashable, Any] | None = None) -> None:
        routes = self.routes.by_key if routes is None else routes
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        routes[key] = value

    def route(
        self,
        device_index: int,
        kind: Problem | None,
        a: Matrix,
        b: Matrix,
        c: Matrix | None,
        extras: Symbols | None = None,
    ) -> Route:
        """The problem is `kind` with these operands' sizes and layout. `c` is None for a fresh allocation."""
        if 0 in (a.rows, a.columns, b.columns):
            return Route()
        gpu = self._device(device_index)
        width = b.columns // 2 if kind and kind.is_gated else b.columns
        c = c or Matrix(a.rows, width, width, 1, a.address - a.address % ALIGNMENT)
        in_a, in_b, in_c = a.storage("n"), b.storage("t"), c.storage("n")
        if not (gpu.card and kind and in_a and in_b and in_c) or in_c[0] != "n":
            return self._counted(Route(gpu.primary), None, _UNSUITED)
        problem = replace(kind, m=a.rows, n=b.columns, k=a.columns, layout=in_a[0] + in_b[0])
        if why_unsupported(problem):
            return self._counted(Route(gpu.primary), None, _UNSUITED)
        operands = {"lda": in_a[1], "ldb": in_b[1], "ldc": in_c[1], "a": a.address, "b": b.address, "c": c.address}
        operands |= extras or {}
        if (entry := self.find(device_index, problem, operands)) is None:
            self.allow_miss(device_index, problem, operands)
            return self._counted(Route(gpu.primary, missed=problem), problem, MISS)
        return self.route_of(device_index, entry, problem, operands)

    def find(self, device_index: int, problem: Problem, operands: Symbols) -> Entry | None:
        if (card := self._device(device_index).card) is None:
            return None
        found, warning = machine.find_on(self.index, card, problem, operands)
        self.warn(warning)
        return found._entry

    def allow_miss(self, device_index: int, problem: Problem, operands: Symbols) -> None:
        """Raises if the layer is invariant."""
        layers = self.index.invariant_layers
        if layers and replace(problem, m=0) in layers and (card := self._device(device_index).card):
            reason = machine.find_on(self.index, card, problem, operands).lookup.reason
            raise invariance_error(f"It has no kernel for {problem}. {reason}")

    def route_of(self, device_index: int, entry: Entry, problem: Problem, operands: dict[str, int]) -> Route:
        gpu, is_ours = self._device(device_index), entry.backend == "kernel"
        try:
            with self._lock, context.borrowed(gpu.primary):
                if is_ours:
                    route = _kernel_route(gpu, entry, problem, operands, self.check_every)
                else:
                    route = _vendor_route(gpu, device_index, entry, problem, operands)
        except DriverError as error:
            if entry.is_invariant:
                raise invariance_error(f"The driver could not load an entry ({error}).") from None
            self.warn(f"The driver could not load an entry ({error}). Run tune verify on the bundle.")
            return self._counted(Route(gpu.primary), problem, _NOT_LOADED)
        return self._counted(route, problem, HIT if is_ours else CUBLASLT)

    def _device(self, index: int) -> _Device:
        with self._lock:
            if index not in self._devices:
                self._devices[index] = _Device(index)
        self.warn(self._devices[index].fault or None)
        return self._devices[index]

    def _counted(self, route: Route, problem: Problem | None, outcome: str) -> Route:
        route.tally = self.tally(problem, outcome)
        return route

    def route_with_bias(self, device_index: int, kind: Problem | None, a: Matrix, b: Matrix, bias: int | None) -> Route:
        """Finds the route for a linear layer with a fresh output.

        `bias` is its address, or None if a kernel could not read it. An entry that fuses the bias comes first. If the
        bare product is a miss too, the fused one is what is missed.
        """
        fused = Route()
        if kind and bias is not None:
            fused = self.route(device_index, replace(kind, epilogue="bias"), a, b, None, {"bias": bias})
            fused.takes_bias = fused.fuses_bias = True
            if fused.missed is None:
                return fused
        if kind and kind.dtype == "fp16":  # the bare product may overflow, though its sum with the bias would not
            return fused
        bare = self.route(device_index, kind, a, b, None)
        return fused if bare.missed and fused.missed else bare


def invariance_error(cause: str) -> ValueError:
    return ValueError(f"The table is invariant, so it does not fall back to the framework's product. {cause}")


def bias_pass_us(problem: Problem, entry: Entry) -> float:
    return _PASS_US + 2 * max(problem.m, entry.problem.m) * problem.n * problem.out_bytes / _PASS_BYTES_PER_US


def _kernel_route(gpu: _Device, entry: Entry, problem: Problem, operands: dict[str, int], check_every: int) -> Route:
    def bind(kernel: Kernel) -> tuple[BoundPlan, int]:
        if (loaded := gpu.plans.get((kernel.cubin, kernel.plan))) is None:
            loaded = gpu.plans[kernel.cubin, kernel.plan] = LoadedPlan(kernel.cubin, kernel.plan)
        return loaded.bind(symbols), evaluate(kernel.plan.workspace_bytes, symbols)

    # Any aligned address will do for the workspace until a call brings the real one.
    stand_in = operands["a"] - operands["a"] % ALIGNMENT
    symbols = dense_symbols(problem, entry.card.sm_count) | operands | {"workspace": stand_in}
    is_ahead = entry.vendor is None or entry.time_us + bias_pass_us(problem, entry) < entry.vendor.time_us
    plain, workspace_bytes = bind(entry.kernel)
    if not (check_every and entry.checked):
        return Route(gpu.primary, plain, workspace_bytes, takes_bias=entry.forced or is_ahead)
    twin, twin_bytes = bind(entry.checked)
    sampled = SampledPlan(problem, plain, twin, twin_bytes, check_every)
    return Route(gpu.primary, sampled, max(workspace_bytes, twin_bytes), takes_bias=entry.forced or is_ahead)


def _vendor_route(gpu: _Device, index: int, entry: Entry, problem: Problem, operands: dict[str, int]) -> Route:
    """An entry's algorithm was chosen for one problem, dense and aligned, by one version of the library.

    At another M the framework's own product runs. Where that would take several kernels, the library's first pick does.
    """
    vendor = entry.vendor
    tuned = dense_symbols(problem, entry.card.sm_count)
    dense = all(operands.get(name, tuned[name]) == tuned[name] for name in ("lda", "ldb", "ldc", *STRIDES))
    aligned = all(operands[name] % ALIGNMENT == 0 for name in (*"abc", *problem.extra_bytes))
    if not (vendor and dense and aligned and (problem == entry.problem or _is_beyond_frameworks(problem))):
        return Route(gpu.primary)
    if vendor.version != cublaslt.version() or not cublaslt.can_describe(problem):
        return Route(gpu.primary)
    if problem not in gpu.matmuls:
        gpu.matmuls[problem] = cublaslt.Matmul(problem, index)
    offers = [(vendor.pick.algorithm, vendor.pick.workspace_bytes)]
    if problem != entry.problem:
        offers = []
        with contextlib.suppress(DriverError):  # it has no kernel for this M
            offers = gpu.matmuls[problem].heuristic(_CUBLASLT_WORKSPACE_BYTES)
    return Route(gpu.primary, gpu.matmuls[problem].bind(*offers[0]), offers[0][1]) if offers else Route(gpu.primary)


def _is_beyond_frameworks(problem: Problem) -> bool:
    return problem.element_bytes == 1 or bool(problem.terms - {"bias"}) or problem.out_bytes != problem.element_bytes
