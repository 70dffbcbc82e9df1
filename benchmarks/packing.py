"""The time and memory that packing and unpacking a 28672x4096 weight take on the CPU. It needs no GPU.

python -m benchmarks.packing

The memory is the peak beyond the inputs and the output. It reads Linux's figures for the process.
"""

import ctypes
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.runtime import compress, pack, pack_gptq, pack_lossless

_N, _K = 28672, 4096


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(name: str, call: Callable[[], Any]) -> Any:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier call freed would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = resident_mb("VmRSS"), time.monotonic()
    result = call()
    seconds, beyond = time.monotonic() - start, resident_mb("VmHWM") - before - result.data.nbytes / 1e6
    print(f"| {name} | {seconds:.1f} | {max(0, beyond):.0f} |", flush=True)
    return result


def main() -> None:
    def integers(low: int, high: int, *shape: int, dtype: Any = torch.int32) -> Any:
        return torch.randint(low, high, shape, dtype=dtype)

    scales = torch.ones(_N, _K // 32, dtype=torch.float16)
    gptq = integers(0, 2**31, _K // 8, _N), scales.t(), integers(0, 2**31, _K // 32, _N // 8), torch.arange(_K) // 32
    sparse = torch.ones(_N, _K, dtype=torch.bfloat16)
    sparse[:, ::2] = 0
    packers = {
        "int4, from int64 codes": partial(pack, integers(-8, 8, _N, _K, dtype=torch.int64), scales),
        "int4, from GPTQ": partial(pack_gptq, *gptq),
        "e4m3": partial(pack, integers(0, 100, _N, _K, dtype=torch.uint8).view(torch.float8_e4m3fn), scales),
        "2:4": partial(compress, sparse),
        "bf12": partial(pack_lossless, torch.randn(_N, _K, dtype=torch.bfloat16)),
    }
    print("| Weight | Seconds | MB |\n|---|---|---|")
    for name, packer in packers.items():
        measure(f"Unpacking {name}", measure(f"Packing {name}", packer).unpack)


if __name__ == "__main__":
    main()
