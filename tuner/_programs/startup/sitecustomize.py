"""Python imports this at start-up in each process of `tune record` and `tune run`. It waits for PyTorch's import.

The program's Python need not have gemm-tuner installed, only its dependencies: the package is loaded from here.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent


def _attach() -> None:
    try:
        if "tuner" not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location("tuner", _HERE.parent.parent / "__init__.py")
            spec.loader.exec_module(sys.modules.setdefault("tuner", importlib.util.module_from_spec(spec)))
        importlib.import_module("tuner._programs.inside").attach()
    except Exception as error:
        print(f"gemm-tuner leaves {sys.executable} alone, since it cannot start there: {error!r}", file=sys.stderr)


class _AfterTorch:
    """Programs also look for PyTorch without importing it, so this stays until the import has run."""

    is_searching = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _attach()

            spec.loader.exec_module = execute_and_attach
        return spec


def _run_the_programs_own() -> None:
    """This file hides any other `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _AfterTorch())
_run_the_programs_own()
