"""What `tune record` and `tune run` do inside each process of the user's program, once it has imported PyTorch."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tuner._core.files import replace_file
from tuner._core.problem import Problem
from tuner._programs.launching import BUNDLE_VARIABLE, COUNTS_VARIABLE
from tuner._programs.recorder import Recorder
from tuner.runtime import load
from tuner.runtime._patching import inductor
from tuner.runtime._patching.interception import interceptor
from tuner.runtime._patching.modules import scoped
from tuner.runtime._patching.patches import Patch, TablePatch
from tuner.runtime._patching.serving import HOST_US, TableServer
from tuner.runtime._routing import is_class_of_experts

_SAVE_EVERY_S = 1
_PRODUCTS_PER_REVIEW = 500

Counts = Counter[tuple[bool, Problem | None, str]]


def attach() -> None:
    # We import Dynamo where the program might not. This handler of its would turn Ctrl-C's exit status into 1.
    atexit.unregister(torch._dynamo.utils.dump_compile_times)
    bundle = os.environ[BUNDLE_VARIABLE]
    _Saver(Path(os.environ[COUNTS_VARIABLE]), _apply(bundle) if bundle else _record()).start()


def _record() -> Callable[[], Counts]:
    """Compiled code makes its products out of sight, so it runs eagerly instead."""
    interceptor.default = recorder = Recorder()
    interceptor.prepare(is_needed=True)
    _reach_experts(recorder)
    torch.compiler.set_stance("force_eager")
    return lambda: Counter(dict(recorder.counts))


def _apply(bundle: str) -> Callable[[], Counts]:
    table = load(bundle)
    dispatcher = table._dispatcher
    torch.nn.Module._call_impl = scoped(torch.nn.Module._call_impl, how := TablePatch(table), is_exported=False)
    _reach_experts(how)
    inductor.register_passes()
    inductor.claim_every_graph(dispatcher.number, HOST_US)
    interceptor.default = _OutsideModules(dispatcher, HOST_US)
    torch.cuda._lazy_call(lambda: interceptor.prepare(is_needed=True))
    return lambda: Counter({(True, problem, outcome): calls for problem, outcome, calls in dispatcher.counts()})


def _reach_experts(how: Patch) -> None:
    """Wraps each class of Transformers' experts when the program first makes one."""
    wrapped: set[type] = set()

    def wrap(module: Any, *_: object) -> None:
        if is_class_of_experts(kind := type(module)) and wrapped.isdisjoint(kind.__mro__):
            wrapped.add(kind)
            kind.forward = how.around_experts(kind.forward)

    torch.nn.modules.module.register_module_parameter_registration_hook(wrap)


@dataclass
class _OutsideModules(TableServer):
    """Serves the products that no module makes, and lets the interception go if they do not pay for it."""

    products: int = 0

    def serve(self, a: Any, b: Any, bias: Any) -> Any:
        self.products += 1
        if self.products % _PRODUCTS_PER_REVIEW == 0 and interceptor.may_withdraw_within_a_product:
            interceptor.prepare(is_needed=self.balance_us > 0)
        return super().serve(a, b, bias)


class _Saver:
    """Saves this process's counts at its exit, and every second in case it is killed."""

    def __init__(self, folder: Path, read: Callable[[], Counts]) -> None:
        self._folder, self._read = folder, read
        self._inherited: Counts = Counter()
        atexit.register(self._save)
        multiprocessing.util.register_after_fork(self, _Saver._start_in_child)

    def start(self) -> None:
        self._process, self._path = os.getpid(), self._folder / f"{uuid.uuid4().hex}.json"
        self._lock, self._saved_calls = threading.Lock(), -1
        self._save()
        threading.Thread(target=self._keep_saving, name="gemm-tuner", daemon=True).start()

    def _start_in_child(self) -> None:
        self._inherited = self._read()
        self.start()
        multiprocessing.util.Finalize(None, self._save, exitpriority=0)  # such a child skips atexit

    def _keep_saving(self) -> None:
        while True:
            time.sleep(_SAVE_EVERY_S)
            self._save()

    def _save(self) -> None:
        if os.getpid() != self._process:
            return
        # The folder is gone if this process has outlived the command.
        with self._lock, contextlib.suppress(OSError):
            if (counts := self._read() - self._inherited).total() != self._saved_calls:
                rows = [[gpu, problem and asdict(problem), why, calls] for (gpu, problem, why), calls in counts.items()]
                replace_file(self._path, json.dumps(rows).encode())
                self._saved_calls = counts.total()
