"""A result as flat, JSON-ready data."""

from dataclasses import asdict
from typing import Any

from tuner._core.problem import Problem
from tuner._core.results import Finalist, Result


def finalist_record(result: Result, finalist: Finalist) -> dict[str, Any]:
    return {
        "family": finalist.variant.family,
        "config": finalist.variant.config,
        "time_us": finalist.timing.time_us,
        "tflops": result.tflops(finalist.timing),
        "gbps": result.gbps(finalist.timing),
        **vars(finalist.resources),
        "error": finalist.error,
        "spread": finalist.timing.spread,
        "sm_clock_mhz": finalist.timing.sm_clock_mhz,
        "throttle_reasons": list(finalist.timing.throttle_reasons),
    }


def result_record(result: Result) -> dict[str, Any]:
    """Depends on the database alone, so the same database always gives the same record."""
    low, high = result.speedup_bounds or (None, None)
    return {
        "gpu": result.gpu.name,
        "arch": result.gpu.arch,
        "sm_count": result.gpu.sm_count,
        **vars(result.problem),
        **finalist_record(result, result.best),
        "cublaslt_us": result.baseline.timing.time_us if result.baseline else None,
        "cublaslt_spread": result.baseline.timing.spread if result.baseline else None,
        "baseline": result.baseline_kind,
        "conversion_us": result.baseline and result.baseline.conversion_us,
        "speedup": result.speedup,
        "backend": result.backend,
        "l2": result.protocol.l2,
        "measured_at": result.measured_at,
        **vars(result.toolchain),
        "nvrtc_version": result.best.nvrtc_version,
        "template_hash": result.best.variant.template_hash,
        "first_m": result.interval.first_m if result.interval else result.problem.m,
        "last_m": result.interval.last_m if result.interval else result.problem.m,
        "speedup_low": low,
        "speedup_high": high,
        "interleaved": result.protocol.interleaved,
        "back_to_back_us": result.back_to_back_us(result.best.timing),
        "cublaslt_back_to_back_us": result.baseline and result.back_to_back_us(result.baseline.timing),
        "invariant": result.is_invariant,
    }


def unmeasured_record(gpu: str, problem: Problem) -> dict[str, Any]:
    figures = dict.fromkeys(("family", "config", "time_us", "tflops", "cublaslt_us", "speedup"))
    return {"gpu": gpu, **asdict(problem), **figures}


def detailed_record(result: Result) -> dict[str, Any]:
    return result_record(result) | {
        "protocol": asdict(result.protocol) | {"operand_sets": result.operand_sets},
        "pruned": dict(result.search.pruned),
        "trials": dict(result.search.trials),
        "runners_up": [finalist_record(result, finalist) for finalist in result.search.runners_up],
        "incumbent": result.search.incumbent and finalist_record(result, result.search.incumbent),
    }
