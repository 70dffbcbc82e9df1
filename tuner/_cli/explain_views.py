"""An explanation in words, or as JSON."""

from dataclasses import asdict
from typing import Any

from tuner._analysis.explanation import Evidence, Explanation
from tuner._analysis.roofline import Roofline
from tuner._cli.printing import print_paragraph, print_table, print_text
from tuner._cli.views import knobs, verdict
from tuner._export.records import result_record, unmeasured_record


def record(found: Explanation) -> dict[str, Any]:
    path, evidence = found.path, found.evidence
    figures = result_record(evidence.result) if evidence else unmeasured_record(found.gpu.name, found.problem)
    return figures | {
        "path": path._asdict() | {"nearest": path.nearest and asdict(path.nearest)},
        "roofline": found.roofline and found.roofline._asdict(),
        "occupancy": evidence and evidence.occupancy._asdict(),
        "instructions": evidence.instructions if evidence and isinstance(evidence.instructions, dict) else None,
        "families": evidence and evidence.families,
        "knobs": evidence and [effect._asdict() for effect in evidence.knobs],
    }


def print_explanation(found: Explanation, *, typical: bool) -> None:
    gpu, path, evidence = found.gpu, found.path, found.evidence
    print_text(f"{found.problem} on {gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)")
    if evidence:
        variant = evidence.result.best.variant
        print_paragraph(f"The winner takes {verdict(evidence.result)}: {variant.family} {knobs(variant.config)}")
    start = "It can use them, at a cost." if path.obstacles else "It can use them as it is stored."
    nearest = f"{path.nearest} would use them as it is stored." if path.nearest else ""
    _section("Tensor cores", start * path.tensor_cores, *path.obstacles, nearest)
    if found.roofline:
        _print_roofline(found, found.roofline, typical)
    if evidence:
        _print_resources(evidence)
        _print_instructions(evidence)
        _print_knobs(evidence)
    elif found.roofline:
        print_paragraph("\nIt has not been tuned on this card. After tune gemm, this also explains the winner.\n")


def _section(title: str, *sentences: str) -> None:
    print_text(f"\n{title}")
    print_paragraph(" ".join(filter(None, sentences)))


def _print_roofline(found: Explanation, roof: Roofline, typical: bool) -> None:
    gpu, reached = found.gpu, ""
    if found.evidence:
        result = found.evidence.result
        timing = result.best.timing
        reached = f"The winner reaches {roof.least_us / timing.time_us:.0%} of that peak."
        if roof.bound == "arithmetic" and timing.throttle_reasons:
            reached += (
                f" The card did not keep its top clock, being held down by {' and '.join(timing.throttle_reasons)}."
            )
        if result.protocol.l2 == "warm":
            reached += " It was timed with a warm L2, which memory's peak does not limit."
    _section(
        "Roofline",
        f"It does {roof.intensity:,.1f} operations for each byte, and the card balances at {roof.balance:,.0f}, so "
        f"{roof.bound} bounds it at {roof.least_us:,.2f} us.",
        reached,
        f"The peaks are {roof.peak_tflops:,.0f} TFLOP/s, from {gpu.arch}'s published {roof.per_cycle:,} operations a "
        f"cycle on each SM at {gpu.clock_mhz:,} MHz, and {roof.peak_gbps:,} GB/s.",
        f"The clock and the bandwidth are {'the datasheet' if typical else 'the driver'}'s.",
    )


def _print_resources(evidence: Evidence) -> None:
    fit, used = evidence.occupancy, evidence.result.best.resources
    spills = f"spills {used.spill_bytes:,} bytes" if used.spill_bytes else "spills nothing"
    workspace = f"A call launches {', '.join(fit.launches)}, with {fit.workspace_bytes:,} bytes of workspace."
    _section(
        "Resources",
        f"A block has {fit.threads} threads of {used.registers} registers and {used.shared_bytes:,} bytes of shared "
        f"memory, and {spills}.",
        f"An SM holds {fit.resident_blocks}, limited by {' and '.join(fit.limiters)}: {fit.occupancy:.0%} occupancy.",
        f"{fit.blocks:,} blocks make {fit.tiles:,} tiles in {fit.waves:.2f} waves, and {fit.wasted_area:.1%} of the "
        "tiles' area is wasted at the edges.",
        workspace * (len(fit.launches) > 1),
    )


def _print_instructions(evidence: Evidence) -> None:
    if isinstance(counts := evidence.instructions, str):
        _section("Machine code", counts)
        return
    listed = ", ".join(f"{kind} {count:,}" for kind, count in counts.items() if kind != "all")
    _section("Machine code", f"Of {counts['all']:,} instructions: {listed}.")


def _print_knobs(evidence: Evidence) -> None:
    bests = ", ".join(f"{family} {time_us:.2f}" for family, time_us in evidence.families.items())
    if not evidence.knobs:
        _section("Knobs", "The search timed too few of the winner's family to tell which matter.")
        return
    _section(
        "Knobs",
        f"The best screening times of its search, in us: {bests}.",
        "Below is how much slower the best trial with another value was, and the median change where two trials "
        "differed in that knob alone. The search favours good configs, so the worst values are seldom seen.",
    )
    rows = [
        [
            effect.knob,
            str(effect.value),
            str(effect.rival),
            f"{effect.best - 1:+.1%}",
            f"{effect.alone - 1:+.1%}" if effect.alone else "-",
            str(effect.pairs),
        ]
        for effect in evidence.knobs
    ]
    print_table(("knob", "winner", "next best", "its best", "alone", "pairs"), rows, wordy=["knob"])
