"""Is a bundle ever slower than torch.mm? Races the two at Ms drawn log-uniformly, in bf16 and layout nt.

python -m benchmarks.every_m BUNDLE

As in a model, the weight is not in L2 and a small kernel runs between two products. Its own time is taken off.
"""

import argparse
import json
import math
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import capture, race_us
from tuner.runtime import Table, load

LLAMA_8B = "6144x4096", "4096x4096", "28672x4096", "4096x14336"
WEIGHT_BYTES = 400 << 20
# Laps are added to a graph until it does about this much work, so that its launch does not count.
GRAPH_FLOP, MAX_CALLS = 2**39, 96


class Point(NamedTuple):
    """`backend` is None for a miss."""

    m: int
    backend: str | None
    time_us: float
    torch_us: float


def draw_ms(count: int, last_m: int, rng: random.Random) -> list[int]:
    ms: set[int] = set()
    while len(ms) < min(count, last_m):
        ms.add(int((last_m + 1) ** rng.random()))
    return sorted(ms)


def measure(table: Table, m: int, weights: Sequence[torch.Tensor], turn_ms: float) -> Point:
    n, k = weights[0].shape
    sets = [(torch.randn(m, k, device="cuda", dtype=w.dtype), w.t(), w.new_empty(m, n)) for w in weights]
    calls = sets * max(1, min(MAX_CALLS, GRAPH_FLOP // (2 * m * n * k)) // len(sets))
    between = torch.zeros(1024, device="cuda")

    def graph(product: Callable[..., object]) -> torch.cuda.CUDAGraph:
        return capture(lambda: [(product(a, b, out=c), between.add_(1)) for a, b, c in calls])

    a, b, _ = sets[0]
    exact = a.float() @ b.float()
    if not (error := float((table.matmul(a, b) - exact).norm() / exact.norm())) < 2**-8:
        raise SystemExit(f"{m}x{n}x{k} is wrong, by {error:.3g} of the result's norm.")
    times = race_us({"ours": graph(table.matmul), "torch": graph(torch.mm)}, 5, turn_ms)
    between_us = race_us({"": capture(lambda: [between.add_(1) for _ in range(256)])}, 1, 1)[""] / 256
    return Point(m, table.lookup(m, n, k).backend, *(times[x] / len(calls) - between_us for x in ("ours", "torch")))


def summary(points: Sequence[Point]) -> dict[str, float]:
    ratios = [point.torch_us / point.time_us for point in points]
    return {
        "ms": len(points),
        "misses": sum(point.backend is None for point in points),
        "on_our_kernels": sum(point.backend == "kernel" for point in points),
        "worst": min(ratios),
        "geometric_mean": statistics.geometric_mean(ratios),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--layers", nargs="+", default=LLAMA_8B, metavar="NxK")
    parser.add_argument("--ms", type=int, default=40, help="how many Ms to draw for each layer")
    parser.add_argument("--last-m", type=int, default=8192)
    parser.add_argument("--turn-ms", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    table, rng = load(arguments.bundle), random.Random(arguments.seed)
    points = []
    for layer in arguments.layers:
        n, k = map(int, layer.split("x"))
        copies = min(MAX_CALLS, max(2, math.ceil(WEIGHT_BYTES / (2 * n * k))))
        weights = [torch.randn(n, k, device="cuda", dtype=torch.bfloat16) for _ in range(copies)]
        for m in draw_ms(arguments.ms, arguments.last_m, rng):
            points.append(measure(table, m, weights, arguments.turn_ms))
            print(json.dumps({"layer": layer, **points[-1]._asdict()}), flush=True)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **summary(points)}))


if __name__ == "__main__":
    main()
