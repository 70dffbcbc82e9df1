"""Does a range lose to a tune at that very M? Races two bundles on a bf16 by int4 layer, with groups of 128.

python -m benchmarks.range_against_points RANGE_BUNDLE POINTS_BUNDLE 4096x4096 3 11 72
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.every_m import copies_of, race_products
from tuner.runtime import PackedWeight, Table, load, pack

GROUP_SIZE = 128


def random_weight(n: int, k: int) -> PackedWeight:
    codes = torch.randint(-8, 8, (n, k), device="cuda", dtype=torch.int8)
    return pack(codes, torch.rand(n, k // GROUP_SIZE, device="cuda", dtype=torch.bfloat16))


def measure(tables: dict[str, Table], m: int, weights: Sequence[PackedWeight], turn_ms: float) -> dict[str, float]:
    n, k = weights[0].shape
    if not all(table.lookup(m, n, k, weights="int4").measured for table in tables.values()):
        raise SystemExit(f"Both bundles must be tuned for {m}x{n}x{k}.")
    inputs = [torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for _ in weights]
    sets = [(a, weight, a.new_empty(m, n)) for a, weight in zip(inputs, weights, strict=True)]
    return race_products({name: table.matmul for name, table in tables.items()}, sets, turn_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundles", type=Path, nargs=2)
    parser.add_argument("layer", metavar="NxK")
    parser.add_argument("ms", type=int, nargs="+")
    parser.add_argument("--turn-ms", type=float, default=30)
    arguments = parser.parse_args()
    tables = dict(zip(("range_us", "point_us"), map(load, arguments.bundles), strict=True))
    n, k = map(int, arguments.layer.split("x"))
    weights = [random_weight(n, k) for _ in range(copies_of(n * k // 2))]
    for m in arguments.ms:
        times = measure(tables, m, weights, arguments.turn_ms)
        print(json.dumps({"m": m, **times, "loss": times["range_us"] / times["point_us"] - 1}), flush=True)


if __name__ == "__main__":
    main()
