"""Values to table rows, and back."""

import functools
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any, TypeAlias

from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel, Resources, Variant
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._core.results import Baseline, Finalist, Interval, Pick, Protocol, Status, Timing, Toolchain, Trial
from tuner._core.summation import Summation

Row: TypeAlias = Mapping[str, Any]

# For `IN`, with one parameter: a list of any length, from `to_json`.
LISTED = "(SELECT value FROM json_each(?))"
# The statuses of trials that did not misbehave on the GPU.
HARMLESS = Status.OK.value, Status.PRUNED.value, Status.COMPILE_ERROR.value
# The key that marks the scope of a range's run and of its races, so that neither answers for a single shape.
RANGE = "range"
# And this in the scope of a range whose kernels all sum in one order.
INVARIANT = "invariant"
# SQLite gives these back as integers.
_STORED_FLAGS = [field.name for field in fields(Problem) if field.type is bool]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


@functools.cache
def _names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def columns(kind: Any, row: Row) -> dict[str, Any]:
    return {name: row[name] for name in _names(kind)}


def gpu_key(gpu: Gpu) -> dict[str, Any]:
    return {"name": gpu.name, "arch": gpu.arch, "sm_count": gpu.sm_count}


def gpu_properties(gpu: Gpu) -> dict[str, Any]:
    return {"properties": to_json({name: value for name, value in asdict(gpu).items() if name not in gpu_key(gpu)})}


def gpu(row: Row) -> Gpu:
    return Gpu(row["name"], row["arch"], row["sm_count"], **json.loads(row["properties"]))


def problem(row: Row) -> Problem:
    return Problem(**columns(Problem, {**row, **{name: bool(row[name]) for name in _STORED_FLAGS}}))


def toolchain(row: Row) -> Toolchain:
    return Toolchain(**columns(Toolchain, row))


@functools.lru_cache
def protocol(text: str) -> Protocol:
    """A run that does not say whether it was interleaved is from before any was."""
    return Protocol(**{"interleaved": False, **json.loads(text)})


def variant_row(variant: Variant) -> dict[str, Any]:
    return {"family": variant.family, "config": to_json(variant.config), "template_hash": variant.template_hash}


def variant(row: Row) -> Variant:
    return Variant(row["family"], tuple(json.loads(row["config"]).items()), row["template_hash"])


def resources(row: Row) -> Resources:
    return Resources(**columns(Resources, row))


def trial_row(trial: Trial) -> dict[str, Any]:
    used = asdict(trial.resources) if trial.resources else {field.name: None for field in fields(Resources)}
    outcome = {"status": trial.status.value, "detail": trial.detail, "time_us": trial.time_us, "error": trial.error}
    return variant_row(trial.variant) | used | outcome


def trial(row: Row) -> Trial:
    used = None if row["registers"] is None else resources(row)
    return Trial(variant(row), Status(row["status"]), row["detail"], used, row["time_us"], row["error"])


def timing_row(timing: Timing) -> dict[str, Any]:
    return asdict(timing) | {"throttle_reasons": to_json(timing.throttle_reasons)}


def timing(row: Row) -> Timing:
    return Timing(**columns(Timing, {**row, "throttle_reasons": tuple(json.loads(row["throttle_reasons"]))}))


def baseline_row(baseline: Baseline) -> dict[str, Any]:
    pick = baseline.pick
    chosen = {"heuristic_rank": pick.rank, "algorithm": pick.algorithm, "workspace_bytes": pick.workspace_bytes}
    chosen |= {"separate_pass": pick.separate_pass}
    return {**chosen, **timing_row(baseline.timing), "conversion_us": baseline.conversion_us}


def pick(row: Row) -> Pick:
    return Pick(row["heuristic_rank"], row["algorithm"], row["workspace_bytes"], bool(row["separate_pass"]))


def baseline(row: Row) -> Baseline:
    return Baseline(pick(row), timing(row), row["conversion_us"])


def interval(row: Row) -> Interval:
    return Interval(row["first_m"], row["last_m"], row["backend"])


def finalist(row: Row) -> Finalist:
    figures = timing(row), row["error"], row["margin"]
    return Finalist(variant(row), resources(row), row["nvrtc_version"], row["digest"], *figures)


def kernel_row(kernel: Kernel) -> dict[str, Any]:
    summed = asdict(kernel.summation) if kernel.summation else {}
    return variant_row(kernel.variant) | asdict(kernel.resources) | {"nvrtc_version": kernel.nvrtc_version} | summed


def code_row(kernel: Kernel) -> dict[str, Any]:
    return {
        "source_zlib": zlib.compress(kernel.source.encode(), 9),
        "options": to_json(kernel.options),
        "cubin_zlib": zlib.compress(kernel.cubin, 9),
        "plan": to_json(kernel.plan.to_json()),
    }


def kernel(row: Row) -> Kernel:
    return Kernel(
        variant=variant(row),
        resources=resources(row),
        nvrtc_version=row["nvrtc_version"],
        source=zlib.decompress(row["source_zlib"]).decode(),
        options=tuple(json.loads(row["options"])),
        cubin=zlib.decompress(row["cubin_zlib"]),
        plan=Plan.from_json(json.loads(row["plan"])),
        summation=Summation(**columns(Summation, row)) if row["instruction"] else None,
    )


def is_invariant(run: Row) -> bool:
    return INVARIANT in json.loads(run["scope"])
