"""Does one row get the same bits at every M and place? Tries 50 Ms of each of Llama-8B's layers.

python -m benchmarks.same_bits BUNDLE --weights int4

It exits 1 if any differs. `benchmarks.every_m` times such a bundle.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.every_m import draw_ms
from benchmarks.layer import SIZES, random_weight
from tuner.runtime import Table, load

# Rounding to bf16 hides most differences in a sum, so one row alone would prove little.
ROWS = 64


def differing_ms(table: Table, b: Any, k: int, ms: list[int]) -> list[int]:
    """Every row of each A is one of a few, in a random order."""
    rows = torch.randn(ROWS, k).bfloat16()
    alone = torch.cat([table.gemm(row, b) for row in rows.split(1)])
    draws = {m: torch.randint(ROWS, (m,)) for m in ms}
    return [m for m, drawn in draws.items() if not torch.equal(table.gemm(rows[drawn], b), alone[drawn])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--weights", choices=["dense", "int4"], default="dense")
    arguments = parser.parse_args()
    table, rng, found = load(arguments.bundle), random.Random(0), {}
    ms = {1, 8192}
    while len(ms) < 50:
        ms.add(rng.choice(draw_ms(50, 8191, rng)))
    with torch.device("cuda"):
        for n, k in SIZES:
            found[f"{n}x{k}"] = differing_ms(table, random_weight(arguments.weights, n, k), k, sorted(ms))
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "ms": len(ms), "differing": found}))
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
