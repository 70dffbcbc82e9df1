"""Races a bundle's kernels against PyTorch's int4 and grouped products and cuSPARSELt, on the same weights.

python -m benchmarks.peers bundle benchmarks/serving.csv
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import capture, race_us
from tuner._core.problem import Problem
from tuner._core.results import Protocol
from tuner._workloads.importer import read_workload
from tuner.runtime import PackedWeight, Table, compress, load, pack

# One product by each entrant, on a fresh copy of the operands. Ours comes first.
Entrants = dict[str, Callable[[], torch.Tensor]]

_MAX_INT4_M = 64  # PyTorch's kernel is for decoding
_MAX_DIFFERENCE = 0.02


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def int4_entrants(table: Table, p: Problem) -> Callable[[], Entrants]:
    codes = torch.randint(0, 16, (p.n, p.k), dtype=torch.uint8, device="cuda")
    scales = (random(p.n, p.k // p.group_size).abs() + 1) / 16
    ours = pack(codes.to(torch.int8) - 8, scales)
    theirs = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    sides = torch.stack([scales.t(), torch.zeros_like(scales.t())], -1).contiguous()

    def copy() -> Entrants:
        x = random(p.m, p.k)
        return {
            "ours": partial(table.linear, x, PackedWeight(ours.data.clone())),
            "PyTorch int4": partial(torch._weight_int4pack_mm, x, theirs.clone(), p.group_size, sides.clone()),
        }

    return copy


def grouped_entrants(table: Table, p: Problem, sizes: list[int]) -> Callable[[], Entrants]:
    """PyTorch is given the running totals that it wants, and is not charged for them."""
    rows = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    ends = rows.cumsum(0).int()

    def copy() -> Entrants:
        x, weights = random(p.m, p.k), random(p.experts, p.n, p.k).mT
        if p.dtype == "bf16":
            ours = partial(table.gemm, x, weights, expert_rows=rows)
            return {"ours": ours, "PyTorch grouped": partial(torch._grouped_mm, x, weights, ends)}
        x, weights = (operand.to(torch.float8_e4m3fn) for operand in (x, weights))
        a_scale, b_scale = random(p.m).float().abs(), random(p.experts, p.n).float().abs()
        theirs = partial(torch._scaled_grouped_mm, x, weights, a_scale, b_scale, ends, out_dtype=torch.bfloat16)
        ours = partial(table.gemm, x, weights, a_scale=a_scale, b_scale=b_scale, expert_rows=rows)
        return {"ours": ours, "PyTorch grouped": theirs}

    return copy


def sparse_entrants(table: Table, p: Problem) -> Callable[[], Entrants]:
    """cuSPARSELt searches its algorithms, and may write C either way round."""
    fours = random(p.n, p.k // 4, 4)
    weight = fours.scatter_(2, fours.abs().topk(2, largest=False).indices, 0).view(p.n, p.k)
    ours, theirs, sample = compress(weight), torch._cslt_compress(weight), random(p.m, p.k).t()
    found = {way: torch._C._cusparselt.mm_search(theirs, sample, None, None, None, way) for way in (True, False)}

    def product(compressed: torch.Tensor, x: torch.Tensor, way: bool) -> torch.Tensor:
        choice = dict(zip(("alg_id", "split_k", "split_k_mode"), found[way], strict=False))
        result = torch._cslt_sparse_mm(compressed, x.t(), transpose_result=way, **choice)
        return result if way else result.t()

    def copy() -> Entrants:
        x, compressed = random(p.m, p.k), theirs.clone()
        return {
            "ours": partial(table.linear, x, PackedWeight(ours.data.clone())),
            "cuSPARSELt": partial(product, compressed, x, True),
            "cuSPARSELt, C transposed": partial(product, compressed, x, False),
        }

    return copy


def zipf(rows: int, experts: int) -> list[int]:
    """The expert of rank r gets rows in proportion to 1/r."""
    weights = [1 / rank for rank in range(1, experts + 1)]
    sizes = [int(rows * weight / sum(weights)) for weight in weights]
    return [size + (rank < rows - sum(sizes)) for rank, size in enumerate(sizes)]


def contests(table: Table, p: Problem) -> Iterator[tuple[str, Callable[[], Entrants]]]:
    if p.experts and p.scaling in ("none", "row"):
        yield p.kind, grouped_entrants(table, p, list(p.expert_rows))
        yield f"{p.kind}, Zipf", grouped_entrants(table, p, zipf(p.m, p.experts))
    elif (p.dtype, p.weights) == ("bf16", "2:4"):
        yield p.kind, sparse_entrants(table, p)
    elif (p.dtype, p.weights, p.zero_points) == ("bf16", "int4", False) and p.m <= _MAX_INT4_M:
        yield p.kind, int4_entrants(table, p)


def race(problem: Problem, copy: Callable[[], Entrants]) -> dict[str, float]:
    protocol = Protocol()
    count = min(protocol.max_operand_sets, math.ceil(protocol.rotation_bytes / sum(problem.operand_bytes)))
    copies = [copy() for _ in range(count)]
    ours, *others = (product().float() for product in copies[0].values())
    if any(not (other - ours).norm() < _MAX_DIFFERENCE * ours.norm() for other in others):
        raise SystemExit(f"The results for {problem} differ, so their times would not compare.")
    graphs = {name: capture(lambda name=name: [one[name]() for one in copies]) for name in copies[0]}
    return {name: time_us / count for name, time_us in race_us(graphs).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("suite", type=Path)
    arguments = parser.parse_args()
    table = load(arguments.bundle)
    print("| Shape | Type | Peer | Ours, us | Peer, us | Speed-up |\n" + "|---" * 6 + "|")
    for _, problem in read_workload(arguments.suite).rows:
        for kind, copy in contests(table, problem):
            times = race(problem, copy)
            if table.misses:
                raise SystemExit(f"The bundle has no entry for {problem}. Run tune bench on the suite, and export.")
            ours = times.pop("ours")
            for peer, theirs in times.items():
                print(f"| {problem.shape} | {kind} | {peer} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
