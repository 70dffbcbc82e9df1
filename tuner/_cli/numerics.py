"""`tune numerics`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner._cli.arguments import database_option, device_option, json_option
from tuner._core.errors import TunerError

if TYPE_CHECKING:
    from tuner._core.hardware import Gpu
    from tuner._core.summation import Arithmetic

_LEGEND = (
    "bits: kept in the accumulator, where fp32 has 24. aligned: kept of each term, counting down from the largest. "
    "at once: products added before any rounding. subnormals: kept in the inputs, and in the accumulator."
)


@click.command()
@click.option("--gpu", metavar="NAME", help="Print what is stored for this GPU instead. That needs no GPU.")
@device_option
@database_option
@json_option
def numerics(gpu: str | None, device: int, database: Path, as_json: bool) -> None:
    """Probe how this GPU's instructions add, and store the findings.

    \b
    Examples:
      tune numerics
      tune numerics --gpu H200
    """
    from dataclasses import asdict

    from tuner._cli import printing
    from tuner._tuning.hardware_evidence import probe_numerics

    card, findings = probe_numerics(device, database) if gpu is None else _stored(database, gpu)
    if as_json:
        printing.print_json([{"gpu": card.name, "arch": card.arch, **asdict(found)} for found in findings])
        return
    printing.print_text(f"{card.name} ({card.arch}, {card.sm_count} SMs)")
    headers = "instruction", "bits", "aligned", "at once", "rounding", "subnormals"
    printing.print_table(headers, map(_cells, findings), wordy=("instruction", "rounding", "subnormals"))
    printing.print_paragraph(_LEGEND)


def _stored(database: Path, name: str) -> tuple["Gpu", list["Arithmetic"]]:
    from tuner._cli.cards import stored_card
    from tuner._store import connection, evidence
    from tuner._store.reader import Reader

    with connection.reading(database) as db:
        card = stored_card(Reader(db), database, name, "Name one of its GPUs, or leave out --gpu to probe this one.")
        findings = list(evidence.stored_numerics(db, card).values())
    if not findings:
        raise TunerError(f"{card.name} has not been probed. Run tune numerics on it, without --gpu.")
    return card, findings


def _cells(found: "Arithmetic") -> list[str]:
    counts = (str(count or "-") for count in (found.accumulator_bits, found.aligned_bits, found.products_at_once))
    flags = found.subnormal_inputs, found.subnormal_sums
    subnormals = "-" if None in flags else ", ".join("kept" if flag else "flushed" for flag in flags)
    return [found.instruction, *counts, found.rounding, subnormals]
