"""Turns the output of `tune bench --json` into the tables of docs/performance.md and the README's chart.

python -m benchmarks.report bench.json docs/speedup.svg
"""

import argparse
import json
import statistics
from dataclasses import fields
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from tuner._core.problem import Problem

Row = dict[str, Any]

_GROUPS = ("decode", "batch", "square", "prefill", "awkward")
_MARKED_LOSS = 0.985  # what prints as 0.98 or less
_TICKS = (0.8, 1, 1.25, 1.5, 2, 3, 4, 6)


def shape(row: Row) -> str:
    return f"{row['m']}x{row['n']}x{row['k']}"


def kind(row: Row) -> str:
    given = {field.name: row[field.name] for field in fields(Problem) if field.name in row}
    return Problem(**{"out_dtype": row["dtype"]} | given).kind


def by_group(rows: list[Row]) -> dict[str, list[Row]]:
    measured = [row for row in rows if row["status"] == "ok"]
    names = dict.fromkeys([*_GROUPS, *(row["group"] for row in measured)])
    return {name: members for name in names if (members := [row for row in measured if row["group"] == name])}


def print_tables(groups: dict[str, list[Row]]) -> None:
    print("| Group | Rows | Geometric mean | Worst | Best |\n|---|---|---|---|---|")
    for name, rows in groups.items():
        speedups = [row["speedup"] for row in rows]
        mean = statistics.geometric_mean(speedups)
        print(f"| {name} | {len(rows)} | {mean:.3f} | {min(speedups):.2f} | {max(speedups):.2f} |")
    print("\n| Group | Shape | Type | Family | Ours, us | cuBLASLt, us | Speed-up | Spread |\n" + "|---" * 8 + "|")
    for name, rows in groups.items():
        for row in rows:
            library, _, rest = row.get("baseline", "cublaslt").partition("+")
            marks = "~ " * (library != "cublaslt") + "+ " * bool(rest)
            bold = "**" * (row["speedup"] < _MARKED_LOSS)
            print(
                f"| {name} | {shape(row)} | {kind(row)} | {row['family']} | {row['time_us']:.2f} "
                f"| {marks}{row['cublaslt_us']:.2f} | {bold}{row['speedup']:.2f}{bold} | {row['spread']:.1%} |"
            )


def draw(groups: dict[str, list[Row]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8}
    rows = [row for members in groups.values() for row in members]
    figure, axes = plt.subplots(figsize=(7, 0.17 * (len(rows) + len(groups)) + 0.7), layout="constrained")
    labels: list[str] = []
    for name, members in groups.items():
        labels.append(name)
        for row in members:
            speedup, place = row["speedup"], len(labels)
            colour = "tab:blue" if speedup >= 1 else "tab:red"
            axes.barh(place, speedup - 1, left=1, color=colour)
            axes.text(max(speedup, 1) * 1.01, place, f"{speedup:.2f}", va="center", color=colour)
            labels.append(f"{shape(row)} {kind(row)}")
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.set_yticks(range(len(labels)), labels)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in groups else "normal")
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    speedups = [1, *(row["speedup"] for row in rows)]
    axes.set(xlim=(min(speedups) / 1.2, max(speedups) * 1.2), ylim=(len(labels), -1))
    axes.set_xlabel(f"Speed-up over tuned cuBLASLt on an {rows[0]['gpu']} (log scale; losses in red)")
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    try:
        groups = by_group(json.loads(arguments.results.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} is not the output of tune bench --json: {error}")
    if not groups:
        parser.error(f"{arguments.results} has no measured row")
    print_tables(groups)
    draw(groups, arguments.chart)


if __name__ == "__main__":
    main()
