"""`tune verify`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import device_option, duration, json_option, refuse_with_shipped, source_options
from tuner._core.errors import TunerError

if TYPE_CHECKING:
    from tuner._core.entry import Entry

_AUDIT_FAILED = "are wrong or have regressed. Tune them with --retune."
_SOAK_FAILED = "went wrong under load. If they pass on another card, this one is faulty."


@click.command()
@click.argument("bundle", required=False, type=click.Path(path_type=Path))
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1e6),
    default=10,
    metavar="PERCENT",
    help="How much slower counts as a regression. Default: 10.",
)
@click.option(
    "--soak",
    "soak_s",
    type=duration,
    metavar="TIME",
    help="Instead, run the kernels for this long with every call checked, to look for a faulty card.",
)
@device_option
@source_options
@json_option
def verify(
    bundle: Path | None, tolerance: float, soak_s: float | None, device: int, database: Path, as_json: bool
) -> None:
    """Check and time a bundle, or the database, on this machine.

    Run it after a driver or toolkit upgrade. It changes nothing, and exits 1 if an entry is wrong or has regressed.

    \b
    Examples:
      tune verify bundle
      tune verify bundle --soak 10m
    """
    from tuner._cli import printing
    from tuner._cli.selection import table_entries
    from tuner._core.card import Card
    from tuner._gpu.device import describe

    refuse_with_shipped("a bundle", bundle)
    entries = table_entries(database, bundle)
    card = Card.of(describe(device))
    ours = [entry for entry in entries if entry.card == card]
    if len(ours) < len(entries):
        printing.print_text(f"Leaving out {len(entries) - len(ours)} entries for other GPUs.", stderr=True)
    records = _soak(ours, soak_s, device, as_json) if soak_s else _audit(ours, tolerance, device, as_json)
    if as_json:
        printing.print_json(records)
    if bad := sum(record["status"] in ("wrong", "regressed") for record in records):
        raise TunerError(f"{bad} of {len(records)} entries {_SOAK_FAILED if soak_s else _AUDIT_FAILED}")
    if not any(record["status"] == "ok" for record in records):
        raise TunerError(f"{bundle or database} has nothing that {card} could check. Tune on this GPU first.")


def _soak(entries: Sequence["Entry"], seconds: float, device: int, as_json: bool) -> list[dict[str, Any]]:
    from tuner._cli import printing
    from tuner._kernels.compiler.templates import Templates
    from tuner._tuning.soak import soak

    records = []
    for entry, status, reason, calls, alarms in soak(entries, seconds, device, Templates()):
        found = {"status": status, "reason": reason, "calls": calls, "alarms": alarms.total}
        records.append(asdict(entry.problem) | {"gpu": entry.card.name, **found, "rows": alarms.distinct_rows})
        line = f"{status:10}{entry.problem}:{f' {calls:,} calls.' * bool(calls)} {reason or ''}"
        printing.print_text(line.rstrip(), stderr=as_json)
    return records


def _audit(ours: Sequence["Entry"], tolerance: float, device: int, as_json: bool) -> list[dict[str, Any]]:
    import random

    from tuner._cli import printing
    from tuner._cli.progress import ProgressDisplay
    from tuner._measure.remote import RemoteBench, gpu_worker
    from tuner._tuning.audit import audit, ms_to_audit, stored_us

    records, rng = [], random.Random()
    checks = [(entry, m) for entry in ours for m in ms_to_audit(entry, rng)]
    with closing(RemoteBench(lambda: gpu_worker(device))) as bench:
        for entry, m in checks:
            with ProgressDisplay(log_phases=False) as display:
                found = audit(entry, bench, tolerance / 100, display.update, m)
            figures = {name: value for name, value in found._asdict().items() if name != "entry"}
            past_us, (first_m, last_m) = stored_us(entry) if m == entry.problem.m else None, entry.span or (m, m)
            stored = {"gpu": entry.card.name, "backend": entry.backend, "stored_us": past_us}
            records.append(asdict(found.entry.problem) | stored | figures | {"first_m": first_m, "last_m": last_m})
            past = f", stored {past_us:.2f}" if past_us else ""
            times = f" {found.time_us:.2f} us{past}." if found.time_us else ""
            line = f"{found.status:10}{found.entry.problem} ({entry.backend}):{times} {found.reason or ''}"
            printing.print_text(line.rstrip(), stderr=as_json)
    return records
