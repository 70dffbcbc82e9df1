"""The report's charts, as Plotly's figures."""

import html
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from tuner._core.formats import SPARSE
from tuner._core.kernel import Knob
from tuner._core.problem import Problem
from tuner._core.ranges import RangeResult
from tuner._core.results import Result, Status, Trial
from tuner._inspect.explain.roofline import roofline

Figure: TypeAlias = dict[str, Any]

_GAIN, _LOSS, _NEUTRAL, _VENDOR = "#1f77b4", "#d62728", "#7f7f7f", "#ff7f0e"
_ROW_PIXELS = 16


def _text(value: object) -> str:
    """Plotly reads some tags in a label, links among them."""
    return html.escape(str(value), quote=False)


def _figure(traces: Sequence[Figure], x: Figure, y: Figure, **layout: Any) -> Figure:
    axes = {"xaxis": {"automargin": True} | x, "yaxis": {"automargin": True} | y}
    return {
        "data": traces,
        "layout": {"height": 380, "margin": {"t": 30, "r": 20}, "font": {"size": 11}, **axes, **layout},
    }


def _axis(title: str, kind: str = "linear", **settings: Any) -> Figure:
    return {"title": {"text": title}, "type": kind, **settings}


def speedups(results: Sequence[Result]) -> Figure:
    ranked = sorted((result.speedup, _text(result.problem)) for result in results if result.speedup)
    values, names = [value for value, _ in ranked], [name for _, name in ranked]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "x": [value - 1 for value in values],
        "base": 1,
        "text": [f"{value:.2f}" for value in values],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "y+text",
        "marker": {"color": [_GAIN if value >= 1 else _LOSS for value in values]},
    }
    low, high = math.log10(min([1, *values])), math.log10(max([1, *values]))
    margin = 0.2 * max(high - low, 0.05)  # for the labels
    x = _axis("Tuned cuBLASLt's time over ours", "log", range=[low - margin, high + margin])
    return _figure(
        [bars], x, {"type": "category", "dtick": 1, "autorange": "reversed"}, height=120 + _ROW_PIXELS * len(ranked)
    )


def across_m(tuned: RangeResult) -> Figure:
    """Draws what is deployed as a line for each interval, and every race as a grey point."""
    raced = [sample for sample in tuned.samples if sample.speedup]
    traces = [
        {
            "name": "raced",
            "x": [sample.m for sample in raced],
            "y": [sample.speedup for sample in raced],
            "text": [_text(f"{sample.variant.family} {sample.variant.config}") for sample in raced],
            "mode": "markers",
            "marker": {"color": _NEUTRAL, "size": 3},
        }
    ]
    for result in tuned.intervals:
        points, is_ours = sorted(tuned.deployed_speedups(result).items()), result.backend == "kernel"
        traces.append(
            {
                "name": _text(f"{result.interval}: {result.best.variant.family if is_ours else 'cuBLASLt'}"),
                "x": [m for m, _ in points],
                "y": [speedup for _, speedup in points],
                "mode": "lines+markers",
                "line": {"color": _GAIN if is_ours else _VENDOR},
            }
        )
    return _figure(traces, _axis("M", "log"), _axis("Tuned cuBLASLt's time over ours"), showlegend=False)


def _arithmetic(problem: Problem) -> str:
    return f"{problem.dtype} {SPARSE}" if problem.weights == SPARSE else problem.dtype


def rooflines(results: Sequence[Result]) -> Figure:
    """Draws one card's roofline chart. Each kind of arithmetic that it was asked for has a roof."""
    placed = [(roof, result) for result in results if (roof := roofline(result.problem, result.gpu))]
    span = [f(roof.intensity for roof, _ in placed) for f in (min, max)] if placed else []
    traces = []
    for colour, (_, group) in zip(
        itertools.cycle((_GAIN, "#ff7f0e", "#2ca02c", "#9467bd")),
        itertools.groupby(sorted(placed, key=lambda pair: -pair[0].per_cycle), lambda pair: pair[0].per_cycle),
    ):
        members = list(group)
        roof, name = members[0][0], _text(", ".join(sorted({_arithmetic(result.problem) for _, result in members})))
        corners = [min(span[0], roof.balance) / 2, roof.balance, max(span[1], roof.balance) * 2]
        peaks = [min(roof.peak_tflops, x * roof.peak_gbps / 1e3) for x in corners]
        style = {"name": name, "legendgroup": name}
        traces.append(
            {"x": corners, "y": peaks, "mode": "lines", "line": {"color": colour}, "showlegend": False, **style}
        )
        traces.append(
            {
                "x": [roof.intensity for roof, _ in members],
                "y": [result.tflops(result.best.timing) for _, result in members],
                "text": [_text(result.problem) for _, result in members],
                "mode": "markers",
                "marker": {"color": colour},
                **style,
            }
        )
    return _figure(
        traces, _axis("Operations for each byte", "log", dtick=1), _axis("TFLOP/s", "log", dtick=1), height=480
    )


def tiles(trials: Sequence[Trial], family: str) -> Figure:
    """The sides are a family's first two knobs, which for ours are `bm` and `bn`."""
    best: dict[tuple[Knob, Knob], float] = {}
    down = across = ""
    for trial in trials:
        if trial.time_us and trial.variant.family == family:
            (down, height), (across, width), *_ = *trial.variant.knobs, ("", ""), ("", "")
            best[height, width] = min(trial.time_us, best.get((height, width), math.inf))
    heights, widths = (sorted({tile[side] for tile in best}, key=lambda x: (isinstance(x, str), x)) for side in (0, 1))
    heat = {
        "type": "heatmap",
        "x": list(map(_text, widths)),
        "y": list(map(_text, heights)),
        "z": [[best.get((bm, bn)) for bn in widths] for bm in heights],
        "texttemplate": "%{z:.3~r}",
        "hoverongaps": False,
        "colorscale": "Viridis",
        "reversescale": True,
        "colorbar": {"title": {"text": "us"}},
    }
    return _figure(
        [heat],
        _axis(_text(f"{across} of {family}"), "category", showgrid=False),
        _axis(_text(down), "category", showgrid=False),
    )


def registers(trials: Sequence[Trial]) -> Figure:
    timed = [(t.variant, t.resources.registers, t.time_us) for t in trials if t.time_us and t.resources]
    traces = [
        {
            "name": _text(family),
            "mode": "markers",
            "x": [count for variant, count, _ in timed if variant.family == family],
            "y": [time_us for variant, _, time_us in timed if variant.family == family],
            "text": [_text(variant.config) for variant, _, _ in timed if variant.family == family],
        }
        for family in sorted({variant.family for variant, _, _ in timed})
    ]
    return _figure(traces, _axis("Registers a thread"), _axis("Screening time, us", "log"), showlegend=True)


def progress(trials: Sequence[Trial]) -> Figure:
    numbers = [number for number, trial in enumerate(trials, 1) if trial.time_us]
    times = [trial.time_us for trial in trials if trial.time_us]
    each = {"name": "trial", "x": numbers, "y": times, "mode": "markers", "marker": {"color": _NEUTRAL}}
    line = {"shape": "hv", "color": _GAIN}
    best = {
        "name": "best so far",
        "x": numbers,
        "y": list(itertools.accumulate(times, min)),
        "mode": "lines",
        "line": line,
    }
    return _figure([each, best], _axis("Trial"), _axis("Screening time, us", "log"))


def funnel(result: Result, trials: Sequence[Trial]) -> Figure:
    """What each reason pruned, and what was left to compile, time and race."""
    fates = Counter(trial.status for trial in trials)
    stages = {
        **{f"pruned: {reason}": count for reason, count in result.search.pruned.items()},
        "compiled": len(trials),
        **{f"failed: {status}": count for status, count in fates.items() if status.is_failure},
        "timed": fates[Status.OK],
        "in the final": 1 + len(result.search.runners_up),
    }
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(map(_text, stages)),
        "x": list(stages.values()),
        "text": [f"{count:,}" for count in stages.values()],
        "marker": {"color": [_NEUTRAL if ":" in name else _GAIN for name in stages]},
    }
    return _figure([bars], _axis("Configs", "log"), {"type": "category", "autorange": "reversed"})
