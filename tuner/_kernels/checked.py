"""Builds a winner again with the `checksum` epilogue, with the launches that check its rows."""

from dataclasses import replace

from tuner._core.checksums import CHECKSUM, PAIRS_BYTES, REPORT_BYTES, why_uncheckable
from tuner._core.entry import Entry
from tuner._core.errors import UnsupportedError
from tuner._core.hardware import Target, typical_gpu
from tuner._core.kernel import Kernel
from tuner._core.plan import Expr, Plan, Scalar, Step, whole_steps
from tuner._kernels.builder import Builder
from tuner._kernels.compiler import nvrtc
from tuner._kernels.compiler.cache import compile_cached
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import config_of
from tuner._kernels.families.launch import SIZES

# As in common/schedule/checksum_*.cuh.
_K_IN_BLOCK, _SUMMING_THREADS = 32, 1024
_ROWS_IN_BLOCK, _THREADS, _WARPS_BESIDE = 8, 256, 3


def checked_kernel(entry: Entry, templates: Templates) -> Kernel:
    """It has the winner's config, and so its bits. It is not pruned: if it spills, it is only slower."""
    problem, kernel, config = entry.problem, entry.kernel, config_of(entry.kernel.variant)
    if reason := why_uncheckable(problem):
        raise UnsupportedError(reason)
    if config is None:
        raise UnsupportedError("Checksums do not cover a kernel of your own.")
    gpu = replace(typical_gpu(entry.arch), sm_count=entry.card.sm_count)
    checked = replace(problem, epilogue=f"{problem.epilogue}+{CHECKSUM}")
    source, options, plan = generated = Builder(templates, Target(gpu)).generate(config, checked)
    return replace(
        kernel,
        variant=replace(kernel.variant, template_hash=generated.fingerprint),
        nvrtc_version=nvrtc.version(),
        source=source,
        options=options,
        cubin=compile_cached(source, options).cubin,
        plan=_with_checks(plan, gpu.capability >= 90, bool(config.constants(checked)["sums_beside"])),
    )


def _with_checks(plan: Plan, is_dependent: bool, sums_beside: bool) -> Plan:
    """The workspace gains B's sums, and then what `cleared_bytes` counts."""
    places: list[Expr] = [whole_steps(plan.workspace_bytes)]
    for size_bytes in (("mul", whole_steps("k"), 4 * _WARPS_BESIDE), PAIRS_BYTES, PAIRS_BYTES):
        places.append(("add", places[-1], size_bytes))
    sums, checksums, expected, report = (Scalar("pointer", ("add", "workspace", at)) for at in places)
    a, b = ((Scalar("pointer", operand), Scalar("i64", f"ld{operand}")) for operand in "ab")

    def launch(entry: str, size: str, in_block: int, threads: int, *arguments: Scalar) -> Step:
        return Step(entry, (("ceil_div", size, in_block), 1, 1), (threads, 1, 1), (1, 1, 1), 0, arguments, is_dependent)

    def checking(step: Step) -> Step:
        arguments = tuple(checksums if x == Scalar("pointer", "amax") else x for x in step.arguments)
        return replace(step, arguments=arguments + (*a, *b, expected, sums) * (sums_beside and step.entry == "gemm"))

    steps = list(map(checking, plan.steps))
    if sums_beside:
        steps.append(launch("judge_rows", "m", _THREADS, _THREADS, *a, *b, *SIZES, checksums, expected, sums, report))
    else:
        steps.insert(0, launch("sum_columns", "k", _K_IN_BLOCK, _SUMMING_THREADS, *b, *SIZES, sums))
        steps.append(launch("check_rows", "m", _ROWS_IN_BLOCK, _THREADS, *a, *SIZES, sums, checksums, report))
    return Plan(tuple(steps), plan.preconditions, ("add", places[-1], REPORT_BYTES))
