"""An explanation in words, or as JSON."""

from dataclasses import asdict
from typing import Any

from tuner._cli.printing import print_paragraph, print_table, print_text
from tuner._cli.views import verdict
from tuner._core.formats import SPARSE
from tuner._core.results import describe_knobs
from tuner._core.support import why_unsupported
from tuner._inspect.explain.bits import Agreement
from tuner._inspect.explain.explanation import Evidence, Explanation
from tuner._inspect.explain.roofline import Roofline
from tuner._inspect.records import result_record, unmeasured_record

_SPLITS = {
    "none": "K is not split.",
    "shares": "K is split into {k_parts} runs of slices of {k_slice}, whose sums are added in order.",
    "turns": "{k_parts} warps take slices of {k_slice} of K in turn, and their sums are added in order.",
    "schedule": "Some tiles' K is split, at places that depend on the count of tiles and on the card.",
}
_MATCHES = {True: "yes", False: "no", None: "unknown"}


def record(found: Explanation) -> dict[str, Any]:
    path, evidence = found.path, found.evidence
    summed = evidence.summed if evidence else None
    figures = result_record(evidence.result) if evidence else unmeasured_record(found.gpu.name, found.problem)
    return figures | {
        "path": path._asdict() | {"nearest": path.nearest and asdict(path.nearest)},
        "roofline": found.roofline and found.roofline._asdict(),
        "occupancy": evidence and evidence.occupancy._asdict(),
        "instructions": evidence.instructions if evidence and isinstance(evidence.instructions, dict) else None,
        "families": evidence and evidence.families,
        "knobs": evidence and [effect._asdict() for effect in evidence.knobs],
        "profile": evidence and evidence.profile and asdict(evidence.profile[0]) | {"measured_at": evidence.profile[1]},
        "summation": summed and asdict(summed.summation),
        "numerics": summed and summed.arithmetic and asdict(summed.arithmetic),
        "same_bits": evidence and list(map(_agreement_record, evidence.agreements)),
    }


def _agreement_record(found: Agreement) -> dict[str, Any]:
    return {"gpu": found.other.gpu.name, "m": found.other.problem.m, "matches": found.matches, "reason": found.reason}


def print_explanation(found: Explanation, *, typical: bool) -> None:
    gpu, path, evidence = found.gpu, found.path, found.evidence
    print_text(f"{found.problem} on {gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)")
    if evidence:
        variant = evidence.result.best.variant
        if interval := evidence.result.interval:
            runs = "our kernel" if interval.backend == "kernel" else "cuBLASLt"
            print_paragraph(f"This M stands for the interval {interval} of a range, which runs {runs}.")
        print_paragraph(
            f"The winner takes {verdict(evidence.result)}: {variant.family} {describe_knobs(variant.config)}"
        )
    start = "It can use them, at a cost." if path.obstacles else "It can use them as it is stored."
    nearest = f"{path.nearest} would use them as it is stored." if path.nearest else ""
    _section("Tensor cores", start * path.tensor_cores, *path.obstacles, nearest)
    is_supported = not why_unsupported(found.problem, gpu)
    if found.roofline:
        _print_roofline(found, found.roofline, typical)
    elif is_supported:
        _section("Roofline", f"The peak rate of {gpu.name} is not known, so there is none.")
    if evidence:
        _print_resources(evidence)
        _print_instructions(evidence)
        _print_profile(evidence)
        _print_bits(evidence)
        _print_knobs(evidence)
    elif is_supported:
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
        f"The peaks are {roof.peak_tflops:,.0f} TFLOP/s, from this model's published {roof.per_cycle:,} operations a "
        f"cycle on each SM at {gpu.clock_mhz:,} MHz, and {roof.peak_gbps:,} GB/s.",
        f"The clock and the bandwidth are {'the datasheet' if typical else 'the driver'}'s.",
    )


def _print_resources(evidence: Evidence) -> None:
    fit, used = evidence.occupancy, evidence.result.best.resources
    spills = f"spills {used.spill_bytes:,} bytes" if used.spill_bytes else "spills nothing"
    wasted = "" if fit.wasted_area is None else f", and {fit.wasted_area:.1%} of the tiles' area is wasted at the edges"
    workspace = f"A call launches {', '.join(fit.launches)}, with {fit.workspace_bytes:,} bytes of workspace."
    _section(
        "Resources",
        f"A block has {fit.threads} threads of {used.registers} registers and {used.shared_bytes:,} bytes of shared "
        f"memory, and {spills}.",
        f"An SM holds {fit.resident_blocks}, limited by {' and '.join(fit.limiters)}: {fit.occupancy:.0%} occupancy.",
        f"{fit.blocks:,} blocks make {fit.tiles:,} tiles in {fit.waves:.2f} waves{wasted}.",
        workspace * (len(fit.launches) > 1 or fit.workspace_bytes > 0),
    )


def _print_instructions(evidence: Evidence) -> None:
    if isinstance(counts := evidence.instructions, str):
        _section("Machine code", counts)
        return
    listed = ", ".join(f"{kind} {count:,}" for kind, count in counts.items() if kind != "all")
    _section("Machine code", f"Of {counts['all']:,} instructions: {listed}.")


def _print_profile(evidence: Evidence) -> None:
    if evidence.profile is None:
        _section("Profile", "None is stored for this kernel. --profile takes one.")
        return
    counters, measured_at = evidence.profile

    def shown(figure: float | None, style: str) -> str:
        return "?" if figure is None else format(figure, style)

    _section(
        "Profile",
        f"The tensor pipe was busy {shown(counters.tensor_pipe, '.1%')} of the time, at "
        f"{shown(counters.occupancy, '.1%')} achieved occupancy.",
        f"DRAM moved {shown(counters.dram_gbps, ',.0f')} GB/s ({shown(counters.dram_share, '.0%')} of its peak), and "
        f"L2 {shown(counters.l2_gbps, ',.0f')} GB/s ({shown(counters.l2_share, '.0%')}).",
        f"Shared memory had {shown(counters.bank_conflicts, ',.0f')} bank conflicts in "
        f"{shown(counters.shared_wavefronts, ',.0f')} wavefronts.",
        f"That is one launch of {shown(counters.time_us, ',.2f')} us, alone and with empty caches, under Nsight "
        f"Compute {counters.ncu_version} on {measured_at[:10]}.",
    )


def _print_bits(evidence: Evidence) -> None:
    if evidence.summed is None:
        return
    summation, found = evidence.summed.summation, evidence.summed.arithmetic
    is_probed = evidence.result.problem.weights != SPARSE
    probed = "tune numerics would say how that instruction adds on this card." * is_probed
    if found:
        at_once = f"adds {found.products_at_once} at once, " if (found.products_at_once or 1) > 1 else ""
        probed = f"On this card that instruction {at_once}keeps {found.accumulator_bits} bits"
        probed += "." if found.subnormal_sums is None else f" and rounds {found.rounding}."
    _section(
        "Bit for bit",
        f"It multiplies with {summation.instruction}, and the sum is {summation.accumulation}.",
        probed,
        _SPLITS.get(summation.k_split, "").format(**asdict(summation)),
        "It gives the same bits on every call on one card. cuBLASLt does not say how it sums, so may give others.",
        "Whether other winners can be expected to give the same bits for the same rows:" * bool(evidence.agreements),
    )
    if evidence.agreements:
        rows = [[a.other.gpu.name, str(a.other.problem.m), _MATCHES[a.matches], a.reason] for a in evidence.agreements]
        print_table(("gpu", "M", "same", "reason"), rows, wordy=("gpu", "same", "reason"))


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
