"""One HTML file, with its data and its plotting library inside."""

import importlib.resources
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tuner._core.card import Card
from tuner._core.errors import InputError, install_command
from tuner._core.ranges import RangeResult
from tuner._core.results import Result, Trial
from tuner._inspect.report import charts

# Each has up to a few thousand points, and a row in the chart of speed-ups.
MAX_PROBLEMS = 500


def render(
    results: Sequence[Result],
    ranges: Sequence[RangeResult],
    trials_of: Callable[[Result], Sequence[Trial]],
    source: str,
) -> str:
    """`results` are in order of GPU."""
    if importlib.util.find_spec("plotly") is None:
        raise InputError(f"The report needs Plotly. Install it with: {install_command('plotly>=6')}")
    groups = [(card, list(own)) for card, own in itertools.groupby(results, lambda result: Card.of(result.gpu))]
    cards = [
        {"name": str(card), "speedups": charts.speedups(own), "roofline": charts.rooflines(own)} for card, own in groups
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("page.html.j2").read_text("utf-8")).render(
        source=source,
        results=results,
        cards=cards,
        ranges=ranges,
        curves=[charts.across_m(tuned) for tuned in ranges],
        searches=[_search(result, trials_of(result)) for result in results],
        plotly=(importlib.resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
    )


def _search(result: Result, trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "tiles": charts.tiles(trials, result.best.variant.family),
        "registers": charts.registers(trials),
        "progress": charts.progress(trials),
        "funnel": charts.funnel(result, trials),
    }
