"""Generates, verifies and times CUDA GEMM kernels.

The interface is the `tune` command, `tuner.autotune` and `tuner.runtime`. Modules whose names start with an underscore
are private.
"""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["__version__", "autotune"]


def autotune(
    model: Any, step: Any, *, budget: float = 600, db: Any = None, progress: bool = True, invariant: bool = False
) -> Any:
    """Tunes the products that `step(model)` runs, and patches the PyTorch model if that makes the step quicker.

    The step is run some dozens of times. `budget` is the most seconds to spend tuning. `db` is the database's path, by
    default `$TUNE_DB` or else `./tuning.db`, and what is stored there is not tuned again. The report that is returned
    prints as a table, and its `save(path)` writes a bundle.

    With `invariant`, each layer gives a row the same bits at every M up to the step's largest, and refuses a larger
    one. The model is then patched even if that makes it slower.
    """
    # A program that only runs a bundle never loads the tuner.
    autotuning = importlib.import_module("tuner._programs.autotuning")
    return autotuning.autotune(model, step, budget, db, progress, bool(invariant))
