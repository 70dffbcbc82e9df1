"""The time and peak memory of `tune workload --list` on a million lines of each streamed format. It needs no GPU.

python -m benchmarks.importing
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_LINES = 1_000_000
_DIFFERENT_MS = 9000


def _logged(m: int, address: int) -> str:
    output = f"desc=[type=R_16BF rows=6144 cols={m} ld=6144]"
    return (
        f"[2026-01-01 00:00:00][cublasLt][1][Trace][cublasLtMatmul] A=0X{address:012X} "
        f"Adesc=[type=R_16BF rows=4096 cols=6144 ld=4096] B=0X{address:012X} "
        f"Bdesc=[type=R_16BF rows=4096 cols={m} ld=4096] C=0X0 C{output} D=0X{address:012X} D{output} "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T epilogue=EPILOGUE_BIAS "
        f"biasPointer=0x{address:012x}] algo=[algoId=66 tile=MATMUL_TILE_64x40 stages=MATMUL_STAGES_64xAUTO] "
        "workSpace=0X0 workSpaceSizeInBytes=1048576 beta=0 outOfPlace=0 stream=0X0"
    )


_FORMATS: dict[str, tuple[str, Callable[[int, int], str]]] = {
    "cuBLASLt log": ("", _logged),
    "TunableOp": ("", lambda m, _: f"GemmTunableOp_BFloat16_TN,tn_6144_{m}_4096_ld_4096_4096_6144"),
    "CSV": ("m,n,k,call\n", lambda m, call: f"{m},6144,4096,{call}"),
}


def main() -> None:
    print("| Format | File, MB | Seconds | Peak memory, MB |\n|---|---|---|---|")
    for name, (header, line) in _FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "workload"
            with path.open("w") as file:
                file.write(header)
                file.writelines(f"{line(call % _DIFFERENT_MS + 1, call)}\n" for call in range(_LINES))
            start = time.monotonic()
            command = [sys.executable, "-m", "tuner", "workload", str(path), "--list", "--json"]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                sys.exit(f"tune workload failed on the {name}")
            seconds, size = time.monotonic() - start, path.stat().st_size
            print(f"| {name} | {size / 1e6:.0f} | {seconds:.1f} | {usage.ru_maxrss * 1024 / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
