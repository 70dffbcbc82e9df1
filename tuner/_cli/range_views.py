"""Tuned ranges, and the Ms that a table leaves uncovered, as people read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner._cli.printing import print_table, print_text
from tuner._cli.views import STALE, TIMES, print_pass_note, times
from tuner._core.problem import Problem
from tuner._core.ranges import RangeResult
from tuner._core.results import Result, describe_knobs
from tuner._inspect.coverage import describe_gaps
from tuner._store.connection import reading
from tuner._store.ranges import RangeReader

_MAX_LAYERS = 20


def summary(tuned: RangeResult) -> str:
    gain = f", {tuned.mean_speedup:.2f}x tuned cuBLASLt" if tuned.mean_speedup else ""
    count = len(_kernels(tuned))
    return f"{count} kernel{'s' * (count != 1)} from races at {len({sample.m for sample in tuned.samples})} Ms{gain}"


def print_range(tuned: RangeResult, stale: bool = False) -> None:
    kernels = _kernels(tuned)
    numbers = {digest: number for number, digest in enumerate(kernels, 1)}
    rows = [
        [
            str(result.interval),
            f"kernel {numbers[result.best.digest]}" if result.backend == "kernel" else "cuBLASLt",
            str(result.problem.m),
            *times(result)[1:],
        ]
        for result in tuned.intervals
    ]
    print_text(f"{tuned.range} on {tuned.gpu.name}: {summary(tuned)}")
    print_table(("M", "runs", "at M", *TIMES[1:]), rows, wordy=("M", "runs"))
    for digest, result in kernels.items():
        print_text(f"{numbers[digest]}: {result.best.variant.family} {describe_knobs(result.best.variant.config)}")
    print_text(
        "A kernel's figures are from its weakest raced M. The mean is of the raced Ms, and weighs each doubling alike."
    )
    print_pass_note(tuned.intervals)
    if stale:
        print_text(f"Stale. {STALE}")


def print_guarantee(tuned: RangeResult, database: Path) -> None:
    """Says what an invariant range promises, and what that costs."""
    if not (first := tuned.intervals[0]).is_invariant:
        return
    with reading(database) as db:
        summation = RangeReader(db).kernel(first.best.digest).summation
        ordinary = RangeReader(db).stored_range(tuned.gpu, tuned.range, {})
    print_text(f"A row gets the same bits at each of these Ms, from {summation and summation.order(first.problem.k)}.")
    speedups = {m: x for result in tuned.intervals for m, x in tuned.deployed_speedups(result).items()}
    if not (mean := tuned.mean_speedup):
        return
    worst = min(speedups, key=speedups.__getitem__)
    print_text(f"Its weakest raced M is {worst}, at {speedups[worst]:.2f}x tuned cuBLASLt.")
    if (bounds := tuned.entry_bounds) and bounds[m := min(bounds, key=bounds.__getitem__)] < speedups[worst]:
        print_text(f"M={m} was not raced, and may be as low as {bounds[m]:.2f}x. A longer --budget races more Ms.")
    if ordinary and ordinary.range == tuned.range and (free := ordinary.mean_speedup):
        print_text(f"The guarantee costs {free / mean - 1:+.1%} in time: the ordinary range gives {free:.2f}x.")
    else:
        print_text("To see its cost against our own best, first tune the same range here without --invariant.")


def print_uncovered(gaps: Mapping[Problem, Sequence[tuple[int, int]]], *, stderr: bool) -> None:
    lines = [f"  Mx{layer.n}x{layer.k} {layer.kind}: {describe_gaps(own)}" for layer, own in gaps.items() if own]
    if not lines:
        return
    print_text("These Ms are not covered. A range, such as --tokens 1..8192, measures every M in it.", stderr=stderr)
    more = [f"  and those of {len(lines) - _MAX_LAYERS:,} more layers"] * (len(lines) > _MAX_LAYERS)
    print_text("\n".join(lines[:_MAX_LAYERS] + more), stderr=stderr)


def _kernels(tuned: RangeResult) -> dict[str, Result]:
    return {result.best.digest: result for result in tuned.intervals if result.backend == "kernel"}
