"""Builds a winner again with the `checksum` epilogue, between the launches that check its rows."""

from dataclasses import replace

from tuner._core.checksums import CHECKSUM, REPORT_BYTES, why_uncheckable
from tuner._core.entry import Entry
from tuner._core.errors import UnsupportedError
from tuner._core.hardware import Target, typical_gpu
from tuner._core.kernel import Kernel
from tuner._core.plan import Expr, Plan, Scalar, Step
from tuner._kernels.builder import Builder
from tuner._kernels.compiler import nvrtc
from tuner._kernels.compiler.cache import compile_cached
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import config_of
from tuner._kernels.families.launch import SIZES

_WORKSPACE_STEP = 256
# As in common/schedule/checksum_passes.cuh.
_K_IN_BLOCK, _SUMMING_THREADS = 32, 1024
_ROWS_IN_BLOCK, _CHECKING_THREADS = 8, 256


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
        plan=_between_passes(plan, gpu.capability >= 90),
    )


def _between_passes(plan: Plan, is_dependent: bool) -> Plan:
    """The workspace gains B's sums, the rows' checksums and the report, in that order."""
    sums_at = _whole_steps(plan.workspace_bytes)
    checksums_at: Expr = "add", sums_at, _whole_steps(("mul", "k", 8))
    report_at: Expr = "add", checksums_at, _whole_steps(("mul", "m", 8))
    sums, checksums, report = (Scalar("pointer", ("add", "workspace", at)) for at in (sums_at, checksums_at, report_at))

    def launch(entry: str, blocks: Expr, threads: int, operand: str, *buffers: Scalar) -> Step:
        arguments = Scalar("pointer", operand), Scalar("i64", f"ld{operand}"), *SIZES, *buffers
        return Step(entry, (blocks, 1, 1), (threads, 1, 1), (1, 1, 1), 0, arguments, is_dependent)

    steps = (
        replace(step, arguments=tuple(checksums if x == Scalar("pointer", "amax") else x for x in step.arguments))
        for step in plan.steps
    )
    first = launch("sum_columns", ("ceil_div", "k", _K_IN_BLOCK), _SUMMING_THREADS, "b", sums, checksums)
    last = launch("check_rows", ("ceil_div", "m", _ROWS_IN_BLOCK), _CHECKING_THREADS, "a", sums, checksums, report)
    return Plan((first, *steps, last), plan.preconditions, ("add", report_at, REPORT_BYTES))


def _whole_steps(size_bytes: Expr) -> Expr:
    return "mul", ("ceil_div", size_bytes, _WORKSPACE_STEP), _WORKSPACE_STEP
