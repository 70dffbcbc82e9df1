"""A workload and its results, for people or as JSON."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner._cli.printing import print_json, print_table, print_text
from tuner._cli.views import TIMES, print_pass_note, times, verdict
from tuner._core.problem import MAX_DIMENSION
from tuner._core.support import why_unsupported
from tuner._workloads.workload import Demand, Skipped, Workload

if TYPE_CHECKING:
    from tuner._tuning.campaign.campaign import Row


def print_caveats(workload: Workload) -> None:
    """Says on standard error what was left out, and how the real calls differ from those that are tuned."""
    for reason, skipped in workload.skipped.items():
        print_text(f"Skipped {_places(skipped)}: {reason}.", stderr=True)
    for note in workload.notes:
        print_text(f"Note: {note}", stderr=True)


def print_list(workload: Workload, demands: Sequence[Demand], as_json: bool) -> None:
    reasons = [(demand, why_unsupported(demand.problem)) for demand in demands]
    if as_json:
        print_json([_record(demand, "unsupported" if reason else "ok", reason) for demand, reason in reasons])
    else:
        calls = sum(demand.calls for demand in demands)
        print_text(f"Problems: {len(reasons):,}. Calls: {calls:,}. Read as {workload.source}.")
        rows = [[str(d.task), f"{d.calls:,}", " ".join(d.layers), "no kernel" * bool(why)] for d, why in reasons]
        print_table(("shape", "calls", "layers" * any(row[2] for row in rows), ""), rows)
        _print_reasons("Not tunable,", reasons)
    print_caveats(workload)


def print_settled(row: "Row", left: int) -> None:
    from tuner._cli.range_views import summary

    outcome = verdict(row.result) if row.result else summary(row.tuned) if row.tuned else row.status
    print_text(f"[{left} left on {row.gpu.name}] {row.demand.task}: {outcome}", stderr=True)


def print_rows(rows: Sequence["Row"], database: Path, as_json: bool) -> None:
    from tuner._cli.range_views import print_guarantee, print_range

    if as_json:
        print_json([record for row in rows for record in _row_records(row)])
    for (gpu, are_ranges), members in itertools.groupby(rows, lambda row: (row.gpu, bool(row.demand.first_m))):
        own = list(members)
        print_text(gpu.name, stderr=as_json)
        if are_ranges and not as_json:
            for tuned in filter(None, (row.tuned for row in own)):
                print_range(tuned)
                print_guarantee(tuned, database)
                print_text("")
        elif not as_json:
            cells = [
                [str(row.demand.problem), f"{row.demand.calls:,}", *(times(row.result) if row.result else ["not run"])]
                for row in own
            ]
            print_table(("shape", "calls", *TIMES), cells)
            print_pass_note(row.result for row in own)
        if not as_json:
            _print_reasons("Not run,", [(row.demand, row.reason) for row in own])
        if not are_ranges:
            _print_gain(own, stderr=as_json)
        _print_coverage(own, database, stderr=as_json)


def _row_records(row: "Row") -> list[dict[str, Any]]:
    """A tuned range has one for each interval."""
    from tuner._inspect.records import result_record, unmeasured_record

    results = row.tuned.intervals if row.tuned else [row.result] if row.result else []
    figures = list(map(result_record, results)) or [unmeasured_record(row.gpu.name, row.demand.problem)]
    return [own | _record(row.demand, row.status, row.reason) | own | {"cached": row.cached} for own in figures]


def _print_coverage(rows: Sequence["Row"], database: Path, *, stderr: bool) -> None:
    """Counts all that the database has for these layers on this card, whichever command tuned it."""
    from tuner._cli.range_views import print_uncovered
    from tuner._inspect.coverage import uncovered
    from tuner._store import connection
    from tuner._store.reader import Reader

    layers = dict.fromkeys(replace(row.demand.problem, m=0) for row in rows)
    with connection.reading(database, missing_ok=True) as db:
        gaps = uncovered(Reader(db).layer_entries(rows[0].gpu, layers))
    print_uncovered({layer: gaps.get(layer, [(1, MAX_DIMENSION)]) for layer in layers}, stderr=stderr)


def _print_gain(rows: Sequence["Row"], *, stderr: bool) -> None:
    from tuner._tuning.campaign.gain import predict

    *groups, whole = predict(rows)
    if not whole.covered:
        print_text("No problem has both times, so no gain is predicted.", stderr=stderr)
        return
    cells = [
        [
            gain.group or "total",
            f"{gain.covered:,} of {gain.calls:,}",
            *(f"{time_us / 1e3:,.3f}" for time_us in (gain.cublaslt_us, gain.kernels_us, gain.deployed_us)),
            f"{gain.cublaslt_us / gain.deployed_us:.3f}" if gain.covered else "-",
        ]
        for gain in (*groups, whole)
    ]
    print_table(("group", "calls", "cuBLASLt ms", "ours ms", "deployed ms", "gain"), cells, stderr=stderr)
    print_text(
        f"Predicted gain over tuned cuBLASLt: {whole.cublaslt_us / whole.deployed_us:.3f}x as deployed, "
        f"{whole.cublaslt_us / whole.kernels_us:.3f}x with our kernels alone.\n"
        f"That is for the time in {whole.covered:,} of {whole.calls:,} calls, and counts nothing else that runs.",
        stderr=stderr,
    )


def _record(demand: Demand, status: str, reason: str | None) -> dict[str, Any]:
    uses = {"count": demand.calls, "groups": dict(demand.groups), "layers": demand.layers}
    span = {"first_m": demand.first_m or demand.problem.m, "last_m": demand.problem.m}
    return asdict(demand.problem) | span | uses | {"status": status, "reason": reason}


def _print_reasons(start: str, reasons: Sequence[tuple[Demand, str | None]]) -> None:
    problems: dict[str, list[str]] = {}
    for demand, reason in reasons:
        if reason:
            problems.setdefault(reason, []).append(str(demand.task))
    for reason, names in problems.items():
        print_text(f"{start} {', '.join(names)}: {reason}")


def _places(skipped: Skipped) -> str:
    """Lines that follow each other make a range."""
    numbers = list(dict.fromkeys(place for place in skipped.places if isinstance(place, int)))
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    lines = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    listed = f"line{'s' * (len(numbers) > 1)} {lines}" if numbers else ", ".join(map(str, skipped.places))
    more = skipped.total - len(skipped.places)
    return listed + (f" and {more:,} more" if more else "")
