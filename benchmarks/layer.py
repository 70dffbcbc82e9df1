"""One decoding layer of Llama-8B: its four products alone, in their real order, and fused with their glue.

python -m benchmarks.layer --weights int4 --db layer.db

It tunes what the database lacks. Each graph runs several layers with weights of their own, so that L2 is cold.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from benchmarks.timing import capture, race_us
from tuner._core.blocks import PRODUCTS, in_block
from tuner._core.problem import make_problem
from tuner.runtime import Table, load, pack, pack_lossless

BATCHES = 1, 16, 64
LAYERS, CONTEXT, HEAD = 16, 128, 128
SIZES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)


def tuned_table(weights: str, database: Path, folder: Path) -> Table:
    rows = []
    for m in BATCHES:
        bare = [make_problem((m, *sizes), weights=weights) for sizes in SIZES]
        fused = [in_block(problem, product, "gated_silu") for problem, product in zip(bare, PRODUCTS, strict=True)]
        rows += [{"group": group, **asdict(x)} for group, own in (("bare", bare), ("fused", fused)) for x in own]
    (folder / "layer.json").write_text(json.dumps(rows))
    for command in (["workload", folder / "layer.json"], ["export", "--format", "bundle", "--out", folder / "bundle"]):
        subprocess.run([sys.executable, "-m", "tuner", *command, "--db", database], check=True, stdout=sys.stderr)
    return load(folder / "bundle")


def random_weight(weights: str, n: int, k: int) -> Any:
    """Returns the `b` of a product that keeps its input's size."""
    if weights == "int4":
        return pack(torch.randint(-8, 8, (n, k), dtype=torch.int8), torch.full((n, k // 128), 0.2 / k**0.5))
    dense = (torch.randn(n, k) / k**0.5).bfloat16()
    return pack_lossless(dense) if weights == "bf12" else dense.t()


def ways_to_run(table: Table, layers: list[list[Any]], m: int) -> dict[str, Callable[[], None]]:
    (qkv_width, hidden), *_, (_, inner) = SIZES
    x, wide, norm = (torch.randn(shape).bfloat16() for shape in ((m, hidden), (m, inner), (hidden,)))
    keys, values = torch.randn(2, m, (qkv_width - hidden) // (2 * HEAD), CONTEXT, HEAD).bfloat16()
    normed = {"norm_weight": norm, "norm_epsilon": 1e-5}

    def attend(qkv: Any) -> Any:
        queries = qkv[:, :hidden].view(m, -1, 1, HEAD)
        return functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True).reshape(m, hidden)

    def products(*chosen: int) -> None:
        for layer in layers:
            for index in chosen:
                table.gemm(wide if index == 3 else x, layer[index])

    def no_glue() -> None:
        for qkv, out, gate_up, down in layers:
            table.gemm(table.gemm(table.gemm(attend(table.gemm(x, qkv)), out), gate_up)[:, :inner], down)

    def fused() -> None:
        for qkv, out, gate_up, down in layers:
            y = table.gemm(attend(table.gemm(x, qkv, **normed)), out, addend=x)
            table.gemm(table.gemm(y, gate_up, activation="gated_silu", **normed), down, addend=y)

    alone = {name: partial(products, index) for index, name in enumerate(PRODUCTS)}
    return alone | {"in_order": partial(products, 0, 1, 2, 3), "no_glue": no_glue, "fused": fused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", choices=["dense", "int4", "bf12"], default="dense")
    parser.add_argument("--db", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.device("cuda"):
        table = tuned_table(arguments.weights, arguments.db, Path(folder))
        layers = [[random_weight(arguments.weights, *sizes) for sizes in SIZES] for _ in range(LAYERS)]
        for m in BATCHES:
            ways = ways_to_run(table, layers, m)
            us = {name: time / LAYERS for name, time in race_us({x: capture(ways[x]) for x in ways}).items()}
            ratios = {"order_over_alone": us["in_order"] / sum(us[name] for name in PRODUCTS)}
            ratios["fused_over_no_glue"] = us["fused"] / us["no_glue"]
            where = {"gpu": torch.cuda.get_device_name(), "weights": arguments.weights, "m": m}
            print(json.dumps(where | ratios | {"us": us, "usage": table.report().summary}), flush=True)


if __name__ == "__main__":
    main()
