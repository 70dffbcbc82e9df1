"""Looks a problem up for this machine, whose driver, GPU or cuBLASLt may not be what the table was tuned for."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

from tuner._core.card import Card
from tuner._core.errors import InputError
from tuner._core.plan import Symbols
from tuner._core.problem import Problem
from tuner._deploy.lookup import Index, Lookup
from tuner._gpu import cublaslt, device
from tuner._gpu.driver import checked, cu

_PRINT_CARD = (
    "import json, sys; sys.path[:] = sys.argv[1:]; "
    "from tuner._gpu.device import local_card; print(json.dumps(local_card(0)))"
)


class Answer(NamedTuple):
    """`warning` names a fault of the machine that keeps the table from running as it was tuned."""

    lookup: Lookup
    warning: str | None = None

    @staticmethod
    def miss(warning: str) -> "Answer":
        return Answer(Lookup("miss", warning), warning)


def find_on(index: Index, card: Card, problem: Problem, operands: Symbols | None = None) -> Answer:
    """`card` is one of this machine's."""
    if reason := index.why_untuned(card):
        return Answer.miss(f"{reason} Tune on this GPU.")
    found = index.find(card, problem, operands)
    if (entry := found._entry) is None:
        return Answer(found)
    if (vendor := entry.deployed_vendor) is None:
        too_old = device.why_too_old(entry.kernel.nvrtc_version, "the table's kernels", "tune again with CUDA 12")
        return Answer.miss(too_old) if too_old else Answer(found)
    if found.match == "exact" and (loaded := cublaslt.version()) != vendor.version:
        warning = (
            f"The table has algorithms for cuBLASLt {vendor.version}, and this process has {loaded or 'none'}, so "
            "they are not used. Install that version, or tune again with this one."
        )
        return Answer(replace(found, reason=f"{found.reason} {warning}"), warning)
    return Answer(found)


def find_here(index: Index, problem: Problem, *, may_start_cuda: bool = False) -> tuple[Card, Answer]:
    """Looks the problem up for the current GPU or, if the machine has none, for the table's only one.

    The children that a process forks after it has started CUDA cannot use the GPU.
    """
    try:
        card = _current_card(may_start_cuda)
    except device.OldDriverError as error:
        return Card("this machine", 0), Answer.miss(error.cause)
    if card is None:
        return index.only_card(), Answer(index.find(index.only_card(), problem))
    return card, find_on(index, card, problem)


def _current_card(may_start_cuda: bool) -> Card | None:
    try:
        device.require_driver()
    except device.OldDriverError:
        raise
    except device.NoGpuError:
        return None
    status, context = cu.cuCtxGetCurrent()
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED and not may_start_cuda:
        return _first_card(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    return device.local_card(int(checked(cu.cuCtxGetDevice())) if not int(status) and int(context) else 0)


@functools.cache
def _first_card(*_environment: str | None) -> Card | None:
    """Asks a process of its own. The arguments are the variables on which the answer depends."""
    try:
        done = subprocess.run([sys.executable, "-c", _PRINT_CARD, *map(str, sys.path)], capture_output=True, check=True)
        card = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, LookupError, ValueError):
        raise InputError("A second Python process could not find out which GPU this is. Name the GPU.") from None
    return Card(*card) if card else None
