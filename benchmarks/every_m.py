"""Is a bundle ever slower than torch.mm? Races the two at Ms drawn log-uniformly, in bf16 and layout nt.

python -m benchmarks.every_m BUNDLE

As in a model, the weight is not in L2 and a small kernel runs between two products. Its own time is taken off.
At the power cap a race is only good to a few percent, so an M that seems to lose is raced again for longer. The worst M
is from those longer races, and the mean from the first ones alone.
"""

import argparse
import json
import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.timing import capture, race_us
from tuner.runtime import Table, load

LLAMA_8B = "6144x4096", "4096x4096", "28672x4096", "4096x14336"
WEIGHT_BYTES = 400 << 20
# Laps are added to a graph until it does about this much work, so that its launch does not count.
GRAPH_FLOP, MAX_CALLS = 2**39, 96
SEEMS_TO_LOSE = 0.98


class Point(NamedTuple):
    """`backend` is None for a miss. `confirmed` is the speed-up of the longer race, if there was one."""

    m: int
    backend: str | None
    time_us: float
    torch_us: float
    confirmed: float


def draw_ms(count: int, last_m: int, rng: random.Random) -> list[int]:
    """Draws one from each equal part of the logarithmic scale. A small M may come several times, and counts so."""
    return [int((last_m + 1) ** ((part + rng.random()) / count)) for part in range(count)]


def copies_of(weight_bytes: int) -> int:
    return min(MAX_CALLS, max(2, math.ceil(WEIGHT_BYTES / weight_bytes)))


def race_products(
    products: Mapping[str, Callable[..., object]], sets: Sequence[tuple[Any, Any, Any]], turn_ms: float, rounds: int = 5
) -> dict[str, float]:
    """Returns the time of one call of each `product(a, b, out=c)`, in us."""
    a, _, c = sets[0]
    calls = [*sets] * max(1, min(MAX_CALLS, GRAPH_FLOP // (2 * c.numel() * a.shape[1])) // len(sets))
    between = torch.zeros(1024, device="cuda")

    def graph(product: Callable[..., object]) -> torch.cuda.CUDAGraph:
        return capture(lambda: [(product(a, b, out=c), between.add_(1)) for a, b, c in calls])

    times = race_us({name: graph(product) for name, product in products.items()}, rounds, turn_ms)
    between_us = race_us({"": capture(lambda: [between.add_(1) for _ in range(256)])}, 1, 1)[""] / 256
    return {name: time_us / len(calls) - between_us for name, time_us in times.items()}


def measure(table: Table, m: int, weights: Sequence[torch.Tensor], turn_ms: float) -> Point:
    n, k = weights[0].shape
    sets = [(torch.randn(m, k, device="cuda", dtype=w.dtype), w.t(), w.new_empty(m, n)) for w in weights]
    a, b, c = sets[0]
    exact = a.float() @ b.float()
    if not (error := float((table.matmul(a, b, out=c) - exact).norm() / exact.norm())) < 2**-8:
        raise SystemExit(f"{m}x{n}x{k} is wrong, by {error:.3g} of the result's norm.")
    backend, products = table.lookup(m, n, k).backend, {"ours": table.matmul, "torch": torch.mm}
    # Long turns only let two different kernels settle at their own clocks.
    first = last = race_products(products, sets, turn_ms if backend == "kernel" else turn_ms / 3)
    if first["torch"] / first["ours"] < SEEMS_TO_LOSE:
        last = race_products(products, sets, 2 * turn_ms, rounds=9)
    return Point(m, backend, first["ours"], first["torch"], last["torch"] / last["ours"])


def summary(points: Sequence[Point]) -> dict[str, float]:
    ratios = [point.torch_us / point.time_us for point in points]
    return {
        "ms": len(points),
        "misses": sum(point.backend is None for point in points),
        "on_our_kernels": sum(point.backend == "kernel" for point in points),
        "worst": min(point.confirmed for point in points),
        "worst_first_race": min(ratios),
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
        weights = [torch.randn(n, k, device="cuda", dtype=torch.bfloat16) for _ in range(copies_of(2 * n * k))]
        for m, times in Counter(draw_ms(arguments.ms, arguments.last_m, rng)).items():
            points += [measure(table, m, weights, arguments.turn_ms)] * times
            print(json.dumps({"layer": layer, "drawn": times, **points[-1]._asdict()}), flush=True)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **summary(points)}))


if __name__ == "__main__":
    main()
