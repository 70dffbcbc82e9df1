"""`tune lookup`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import json_option, make_problems, problem_options, refuse_with_shipped, source_options

if TYPE_CHECKING:
    from tuner._core.card import Card
    from tuner._core.problem import Problem
    from tuner._deploy.lookup import Index, Lookup


@click.command()
@problem_options
@click.option("--gpu", metavar="NAME", help="The GPU to ask about. Default: this machine's, else the table's only one.")
@click.option("--sm-count", type=click.IntRange(min=1), metavar="N", help="With --gpu, that GPU's number of SMs.")
@click.option("--bundle", type=click.Path(path_type=Path), metavar="DIR", help="Look in a bundle, not the database.")
@source_options
@json_option
def lookup(
    gpu: str | None, sm_count: int | None, bundle: Path | None, database: Path, as_json: bool, **spelled: Any
) -> None:
    """Say which entry would run a shape, and why. Needs no GPU.

    \b
    Example:
      tune lookup --shape 12x4096x4096
    """
    from dataclasses import asdict

    from tuner._cli import printing
    from tuner._cli.selection import table_index
    from tuner._core.results import describe_knobs

    problems = make_problems(**spelled)
    refuse_with_shipped("--bundle", bundle)
    if sm_count and not gpu:
        raise click.UsageError("--sm-count goes with --gpu.")
    with table_index(database, bundle, problems) as index:
        answers = _find_named(index, problems, gpu, sm_count) if gpu else _find_here(index, problems)
    records: list[dict[str, Any]] = [
        asdict(problem) | {"gpu": card.name} | _record(found)
        for problem, (card, found) in zip(problems, answers, strict=True)
    ]
    if as_json:
        printing.print_json(records)
        return
    for problem, record in zip(problems, records, strict=True):
        printing.print_text(f"{problem} on {record['gpu']}: {record['match']}. {record['reason']}")
        if record["backend"] == "kernel":
            printing.print_text(f"It runs our kernel: {record['family']} {describe_knobs(record['config'])}")
        elif record["backend"] == "cublaslt":
            times = f"{record['cublaslt_us']:.2f} us to our {record['time_us']:.2f}"
            printing.print_text(f"It runs cuBLASLt, which at M={record['tuned_m']} took {times}.")


def _find_named(
    index: "Index", problems: list["Problem"], name: str, sm_count: int | None
) -> list[tuple["Card", "Lookup"]]:
    card = index.card_named(name, sm_count)
    return [(card, index.find(card, problem)) for problem in problems]


def _find_here(index: "Index", problems: list["Problem"]) -> list[tuple["Card", "Lookup"]]:
    from tuner._cli import printing
    from tuner._deploy.machine import find_here

    answers = [find_here(index, problem, may_start_cuda=True) for problem in problems]
    for warning in dict.fromkeys(answer.warning for _, answer in answers if answer.warning):
        printing.print_text(f"Warning: {warning}", stderr=True)
    return [(card, answer.lookup) for card, answer in answers]


def _record(found: "Lookup") -> dict[str, Any]:
    """The times are those of the tuned shape."""
    entry = found._entry
    return {
        "match": found.match,
        "reason": found.reason,
        "backend": found.backend,
        "tuned_m": found.tuned_m,
        "family": entry and entry.kernel.variant.family,
        "config": entry and entry.kernel.variant.config,
        "time_us": entry and entry.time_us,
        "cublaslt_us": entry and entry.vendor and entry.vendor.time_us,
        "measured": found.measured,
    }
