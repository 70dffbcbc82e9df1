"""The time that a workload's products take, with cuBLASLt and with our kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner._tuning.campaign.campaign import Row


class Gain(NamedTuple):
    """Sums of calls times time, over the `covered` calls that have both times.

    `deployed_us` takes what a bundle would run. `group` is None for the whole.
    """

    group: str | None
    calls: int
    covered: int
    cublaslt_us: float
    kernels_us: float
    deployed_us: float


def predict(rows: Sequence[Row]) -> list[Gain]:
    """Predicts the gain from one GPU's rows, for each group if there are several, and then the whole."""
    groups = list(dict.fromkeys(group for row in rows for group in row.demand.groups))
    return [_gain(rows, group) for group in (*(groups if len(groups) > 1 else ()), None)]


def _gain(rows: Sequence[Row], group: str | None) -> Gain:
    counts = [row.demand.calls if group is None else row.demand.groups[group] for row in rows]
    timed = [
        (calls, row.result.baseline.timing.time_us, row.result.best.timing.time_us, row.result.backend)
        for calls, row in zip(counts, rows, strict=True)
        if row.result and row.result.baseline
    ]
    return Gain(
        group,
        sum(counts),
        sum(calls for calls, *_ in timed),
        sum(calls * theirs for calls, theirs, *_ in timed),
        sum(calls * ours for calls, _, ours, _ in timed),
        sum(calls * (ours if backend == "kernel" else theirs) for calls, theirs, ours, backend in timed),
    )
