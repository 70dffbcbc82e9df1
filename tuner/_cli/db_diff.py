"""`tune db diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import database_option, json_option, percentage
from tuner._core.errors import InputError, TunerError

if TYPE_CHECKING:
    from tuner._core.results import Result
    from tuner._inspect.comparison import Change


@click.command()
@click.argument("old", required=False, type=click.Path(path_type=Path))
@click.argument("new", required=False, type=click.Path(path_type=Path))
@click.option("--gpu", "gpus", multiple=True, metavar="NAME", help="Once, only this GPU. Twice, the old and the new.")
@click.option(
    "--threshold", type=percentage, default="5%", metavar="PERCENT", help="A change that counts. Default: 5%."
)
@database_option
@json_option
def diff(
    old: Path | None, new: Path | None, gpus: tuple[str, ...], threshold: float, database: Path, as_json: bool
) -> None:
    """Compare our kernels' times in two databases, or on two GPUs.

    NEW is the usual database unless it is given. The exit code is 1 if any problem has regressed.

    \b
    Examples:
      tune db diff before.db
      tune db diff --gpu H100 --gpu H200
    """
    from tuner._cli import printing
    from tuner._inspect.comparison import compare

    if len(gpus) > 2 or not (old or len(gpus) == 2):
        raise click.UsageError("Name a database to compare with, or give --gpu twice.")
    across = len(gpus) == 2
    paths, names = (old or database, new or database), gpus if across else (gpus or (None,)) * 2
    before, after = (_side(path, name, across) for path, name in zip(paths, names, strict=True))
    changes = compare(
        before, after, lambda r: r.problem if across else (r.gpu.name, r.gpu.sm_count, r.problem), threshold
    )
    if as_json:
        printing.print_json([_record(change) for change in changes])
    else:
        _print(changes, threshold, across)
    if regressed := sum(change.verdict == "regressed" for change in changes):
        raise TunerError(f"{regressed} of {len(changes)} problems are over {100 * threshold:g}% slower.")
    if before and not any(change.ratio for change in changes):
        raise InputError("The two have no problem in common on one GPU. To compare two GPUs, give --gpu twice.")


def _side(path: Path, gpu: str | None, alone: bool) -> list["Result"]:
    from tuner._cli.selection import stored_results
    from tuner._core.card import Card

    results = [result for result in stored_results(path, gpu) if not result.interval]
    if alone and len(cards := sorted({str(Card.of(result.gpu)) for result in results})) > 1:
        raise InputError(f"In {path}, {gpu!r} could be {' or '.join(cards)}. Give the whole name.")
    return results


def _record(change: "Change") -> dict[str, Any]:
    from dataclasses import asdict

    from tuner._inspect.records import result_record

    sides = {"old": change.old and result_record(change.old), "new": change.new and result_record(change.new)}
    return asdict(change.either.problem) | {"verdict": change.verdict, "ratio": change.ratio} | sides


def _print(changes: list["Change"], threshold: float, across: bool) -> None:
    from collections import Counter

    from tuner._cli import printing
    from tuner._core.results import describe_counts

    several = not across and len({change.either.gpu.name for change in changes}) > 1
    rows = [
        [
            f"{change.either.problem}" + f" on {change.either.gpu.name}" * several,
            *(f"{side.best.timing.time_us:.2f}" if side else "-" for side in (change.old, change.new)),
            f"{change.ratio - 1:+.1%}" if change.ratio else "-",
            change.verdict,
        ]
        for change in changes
        if change.verdict != "same"
    ]
    if rows:
        printing.print_table(("shape", "old us", "new us", "change", ""), rows)
    counts = describe_counts(Counter(change.verdict for change in changes)) or "neither has a winner"
    printing.print_text(f"With a threshold of {100 * threshold:g}%: {counts}.")
    pairs = [(change.old.toolchain, change.new.toolchain) for change in changes if change.old and change.new]
    for name in ("driver", "nvrtc", "cublaslt"):
        versions = {tuple(str(getattr(side, f"{name}_version")) for side in pair) for pair in pairs}
        for before, after in sorted(pair for pair in versions if pair[0] != pair[1]):
            printing.print_text(f"The {name} version went from {before} to {after}.")
