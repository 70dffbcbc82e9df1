"""Does a bundle run as fast as it was tuned, and what does an eager call cost the host?

python -m benchmarks.runtime BUNDLE 16x4096x4096 4096x4096x4096
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.timing import capture, race_us
from tuner.runtime import Table, load

ROTATION_BYTES = 2 << 30


def host_us(call: Callable[[], object], calls: int = 200, rounds: int = 15) -> float:
    """Few enough calls that the launch queue never fills, so the GPU's speed does not enter."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times)


def measure(table: Table, m: int, n: int, k: int) -> dict[str, float]:
    count = min(256, math.ceil(ROTATION_BYTES / (2 * (m * k + n * k + m * n))))
    shapes = (m, k), (n, k), (m, n)
    sets = [[torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes] for _ in range(count)]
    laps = max(1, 256 // count) if m * n * k < 2**33 else 1
    graphs = {
        "graph_us": capture(lambda: [table.matmul(a, w.t(), out=c) for a, w, c in sets * laps]),
        "torch_graph_us": capture(lambda: [torch.mm(a, w.t(), out=c) for a, w, c in sets * laps]),
    }
    figures = {name: time_us / (count * laps) for name, time_us in race_us(graphs).items()}
    # Two sets in turn, so that every call has new addresses to put in its tensor maps.
    (a, b), (other_a, other_b) = ((a, w.t()) for a, w, _ in (sets[0], sets[-1]))
    figures["host_us"] = host_us(lambda: (table.matmul(a, b), table.matmul(other_a, other_b)), 100) / 2
    figures["torch_host_us"] = host_us(lambda: (torch.mm(a, b), torch.mm(other_a, other_b)), 100) / 2
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("shapes", nargs="+", help="MxNxK, tuned in bf16 and layout nt on this GPU")
    arguments = parser.parse_args()
    table, gpu = load(arguments.bundle), torch.cuda.get_device_name()
    entries = {
        f"{entry['m']}x{entry['n']}x{entry['k']}": entry
        for entry in json.loads((arguments.bundle / "manifest.json").read_text())["entries"]
        if (entry["gpu"], entry["dtype"], entry["layout"]) == (gpu, "bf16", "nt") and not entry.get("interval")
    }
    if missing := [shape for shape in arguments.shapes if shape not in entries]:
        parser.error(f"the bundle has no bf16 nt entry on {gpu} for {', '.join(missing)}")
    for shape in arguments.shapes:
        entry = entries[shape]
        stored = {"backend": entry["backend"], "stored_us": entry[entry["backend"]]["time_us"]}
        figures = measure(table, entry["m"], entry["n"], entry["k"])
        print(json.dumps({"gpu": gpu, "shape": shape, **stored, **figures}), flush=True)


if __name__ == "__main__":
    main()
