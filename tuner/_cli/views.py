"""Results as people read them."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tuner._cli.printing import print_table, print_text
from tuner._core.results import TIE, Result, Status, Timing, Trial, describe_counts, describe_failures, describe_knobs

if TYPE_CHECKING:
    from tuner._store.reader import TrialLog
    from tuner._tuning.dry_run import DryRun
    from tuner._tuning.suite import BenchRow, GroupSummary

STALE = "Its code, launch or NVRTC would differ today. It still runs; --retune races it against new kernels."
_STALENESS_UNKNOWN = "There is no NVRTC here, so it is unknown whether a winner is stale."
TIMES = ("family", "time us", "cuBLASLt", "speed-up")


def verdict(result: Result) -> str:
    time = f"{result.best.timing.time_us:.2f} us"
    if result.speedup is None:
        return f"{time}; cuBLASLt could not run it"
    low, high = result.speedup_bounds or (result.speedup / (1 + TIE), result.speedup / (1 - TIE))
    standing = "faster" if low > 1 else "slower" if high < 1 else "a tie"
    bounds = f", {low:.2f} to {high:.2f}" * bool(result.speedup_bounds)
    return f"{time}, {result.speedup:.2f}x tuned {_baseline_name(result)} ({standing}{bounds})"


def _baseline_name(result: Result) -> str:
    stand_in = "batched " if result.problem.experts else "dense " * result.problem.is_packed
    remarks = " + pass" * ("+" in result.baseline_marks) + " with no norm" * result.problem.has_prologue
    return f"{stand_in}cuBLASLt{remarks}"


def _print_baseline_kind(result: Result) -> None:
    if "~" in result.baseline_marks:
        print_text(f"cuBLASLt has no such product, so its time is for {result.problem.stand_in}.")
    if "+" in result.baseline_marks:
        print_text("cuBLASLt cannot do all of this, so its time includes one elementwise kernel that does the rest.")
    elif result.baseline and result.problem.is_fused and not result.baseline_marks:
        print_text("cuBLASLt does all of this in its own fused kernel.")
    if result.baseline and result.baseline.conversion_us:
        print_text(f"A separate conversion to {result.problem.out_dtype} takes {result.baseline.conversion_us:.2f} us.")


def print_pass_note(results: Iterable[Result | None]) -> None:
    """Explains the marks in a table that was made with `times`."""
    marks = "".join(result.baseline_marks for result in results if result)
    if "~" in marks:
        print_text("~ cuBLASLt has no such product. This is for dense weights, or for equal groups as a batch.")
    if "+" in marks:
        print_text("+ With one elementwise kernel, for the part that cuBLASLt cannot do.")


def print_result(result: Result, stale: bool | None) -> None:
    def speed(timing: Timing) -> list[str]:
        return [f"{timing.time_us:.2f}", f"{result.tflops(timing):.1f}", f"{result.gbps(timing):.0f}"]

    finalists = [result.best, *result.search.runners_up]
    rows = [
        [
            f"{rank} {f.variant.family}",
            *speed(f.timing),
            str(f.resources.registers),
            str(f.resources.shared_bytes),
            f"{f.error:.1e}",
        ]
        for rank, f in enumerate(finalists, 1)
    ]
    if rival := result.search.incumbent:
        rows.append([f"stored {rival.variant.family}", *speed(rival.timing)])
    if result.baseline:
        rows.append(["cuBLASLt", *speed(result.baseline.timing)])
    print_text(f"{result.problem} on {result.gpu.name}, {result.protocol.l2} L2: {verdict(result)}")
    if result.interval:
        runs = "this kernel" if result.backend == "kernel" else "cuBLASLt"
        print_text(f"These figures stand for M={result.interval} of a range, where {runs} runs.")
    print_table(("kernel", "time us", "TFLOP/s", "GB/s", "registers", "shared bytes", "error"), rows)
    for rank, finalist in enumerate(finalists, 1):
        print_text(f"{rank}: {describe_knobs(finalist.variant.config)}")
    _print_baseline_kind(result)
    if result.search.runners_up and result.search.run_id != result.run_id:
        print_text("The winner and cuBLASLt were timed again in a race of their own; the others were not.")
    if ours_us := result.best.timing.back_to_back_us:
        theirs_us = result.baseline and result.baseline.timing.back_to_back_us
        theirs = f", and cuBLASLt {theirs_us:.2f}" if theirs_us else ""
        print_text(f"Each call ran behind another kernel. Back to back, the winner takes {ours_us:.2f} us{theirs}.")
    if not result.interval:
        print_text(f"Compiled {sum(result.search.trials.values()):,}: {describe_counts(result.search.trials)}")
        _print_pruned(result.search.pruned)
    if stale:
        print_text(f"Stale. {STALE}")
    elif stale is None:
        print_text(_STALENESS_UNKNOWN)


def print_own_notes(failures: Sequence[Trial], definition: Path) -> None:
    for line in describe_failures(failures):
        print_text(line)
    option = f"--kernel {shlex.quote(str(definition))}"
    print_text(f"A table runs whatever is fastest. To run this kernel regardless, export with {option} --kernels-only.")


def print_conditions(result: Result) -> None:
    tools, protocol = result.toolchain, result.protocol
    print_text(
        f"Measured {result.measured_at}: driver {tools.driver_version}, NVRTC {result.best.nvrtc_version}, "
        f"cuBLASLt {tools.cublaslt_version or 'absent'}, template {result.best.variant.template_hash}\n"
        f"Median of up to {protocol.rounds} turns of {protocol.measure_ms:g} ms, each after {protocol.settle_ms:g} ms "
        f"to settle, over {result.operand_sets} operand sets, "
        f"{'behind another kernel' if protocol.interleaved else 'back to back'}"
    )
    for name, entry in (("Winner", result.best), ("cuBLASLt", result.baseline)):
        if entry:
            timing = entry.timing
            clock = f", SM clock {timing.sm_clock_mhz} MHz" if timing.sm_clock_mhz else ""
            throttle = f", held down by {' and '.join(timing.throttle_reasons)}" if timing.throttle_reasons else ""
            print_text(f"{name}: spread {timing.spread:.1%}{clock}{throttle}")
    print_text("")


def print_dry_run(run: "DryRun") -> None:
    print_text(
        f"{run.problem} for {run.arch}: {run.valid:,} valid configs, {run.compiled} compiled, {len(run.kept)} kept"
    )
    rows = [
        [
            kernel.variant.family,
            describe_knobs(kernel.variant.config),
            str(kernel.resources.registers),
            str(kernel.resources.shared_bytes),
        ]
        for kernel in run.kept
    ]
    print_table(("family", "config", "registers", "shared bytes"), rows)
    _print_pruned(run.pruned)
    for line in describe_failures(run.failures):
        print_text(line)
    print_text("Nothing was run or stored.\n")


def print_winners(winners: Sequence[tuple[Result, bool | None]]) -> None:
    for (name, arch, sms), group in itertools.groupby(
        winners, lambda w: (w[0].gpu.name, w[0].gpu.arch, w[0].gpu.sm_count)
    ):
        print_text(f"{name} ({arch}, {sms} SMs)")
        rows = [
            [
                f"{result.shape} {result.problem.variety}".rstrip(),
                result.problem.dtype,
                result.problem.layout,
                *times(result),
                "*" * bool(stale) + "w" * (result.protocol.l2 == "warm") + "c" * (result.backend == "cublaslt"),
            ]
            for result, stale in group
        ]
        print_table(("shape", "dtype", "layout", *TIMES, ""), rows)
    print_pass_note(result for result, _ in winners)
    if any(stale for _, stale in winners):
        print_text(f"* Stale. {STALE}")
    if any(stale is None for _, stale in winners):
        print_text(_STALENESS_UNKNOWN)
    if any(result.protocol.l2 == "warm" for result, _ in winners):
        print_text("w Timed with a warm L2.")
    if any(result.backend == "cublaslt" for result, _ in winners):
        print_text("c Ours is not clearly ahead, so cuBLASLt is deployed.")


def print_trials(log: "TrialLog", chosen: Sequence[Trial], limit: int) -> None:
    def fate(trial: Trial) -> str:
        return f"{trial.status} ({trial.detail})" if trial.status is Status.PRUNED else trial.status

    print_text(f"{log.problem} on {log.gpu.name}")
    rows = [
        [
            f"{trial.time_us:.2f}" if trial.time_us else "-",
            str(trial.resources.registers) if trial.resources else "-",
            f"{trial.status}: {trial.detail}" if trial.detail else trial.status,
            f"{trial.variant.family} {describe_knobs(trial.variant.config)}",
        ]
        for trial in chosen[:limit]
    ]
    print_table(("screening us", "registers", "fate", "config"), rows)
    if len(chosen) > limit:
        print_text(f"{len(chosen) - limit:,} more; see --limit.")
    print_text(f"Compiled {len(log.trials):,}: {describe_counts(Counter(map(fate, log.trials))) or 'none'}")
    print_text(f"Pruned before compiling: {describe_counts(log.pruned) or 'none'}\n")


def print_bench_rows(rows: Sequence["BenchRow"], gpu: str) -> None:
    print_text(gpu)
    cells = [[row.row.group, str(row.row.problem), *(times(row.result) if row.result else ["not run"])] for row in rows]
    print_table(("group", "shape", *TIMES), cells)
    print_pass_note(row.result for row in rows)
    for row in rows:
        if row.reason:
            print_text(f"Not run, {row.row.problem}: {row.reason}")


def print_group_summaries(summaries: Iterable["GroupSummary"], *, stderr: bool) -> None:
    rows = [
        [s.group, f"{s.measured} of {s.rows}", *(f"{x:.3f}" if x else "-" for x in (s.geomean, s.worst, s.best))]
        for s in summaries
    ]
    print_table(("group", "rows", "geometric mean", "worst", "best"), rows, stderr=stderr)


def times(result: Result) -> list[str]:
    baseline = ["-", "-"]
    if theirs := result.baseline:
        baseline = [f"{result.baseline_marks}{theirs.timing.time_us:.2f}", f"{result.speedup:.2f}"]
    return [result.best.variant.family, f"{result.best.timing.time_us:.2f}", *baseline]


def _print_pruned(pruned: Mapping[str, int]) -> None:
    print_text(f"Pruned {sum(pruned.values()):,}: {describe_counts(pruned)}" if pruned else "Pruned none.")
