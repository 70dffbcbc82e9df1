"""Reads what ptxas says about a kernel."""

import re
from dataclasses import dataclass

from tuner._kernels.compiler.nvrtc import CompileError


@dataclass(frozen=True)
class Report:
    registers: int
    static_shared_bytes: int
    spill_bytes: int
    serialised: bool


def parse_report(log: str, entry: str) -> Report:
    """A missing figure is an error: taking it for zero would let any kernel past pruning."""
    sections = re.split(r"Compiling entry function '(\w+)'", log)
    section = dict(zip(sections[1::2], sections[2::2], strict=True)).get(entry)
    if section is None:
        raise CompileError(f'the source defines no extern "C" __global__ function named {entry}')
    registers = re.search(r"Used (\d+) registers", section)
    spills = re.search(r"(\d+) bytes spill stores", section)
    if registers is None or spills is None:
        raise CompileError(f"ptxas did not report the registers and spills of {entry}")
    shared = re.search(r"(\d+) bytes smem", section)
    return Report(
        registers=int(registers[1]),
        static_shared_bytes=int(shared[1]) if shared else 0,
        spill_bytes=int(spills[1]),
        # The C75xx notes say that wgmma was serialised or fenced, or that setmaxnreg was ignored.
        serialised=re.search(r"\(C75\d\d\)", log) is not None,
    )
