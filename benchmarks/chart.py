"""Draws the README's chart.

jitgemm bench all --json > results.json
python benchmarks/chart.py results.json
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def draw_chart(report: dict) -> Figure:
    """Draw one panel per category of workloads, and one bar per family."""
    speedups = defaultdict(lambda: defaultdict(list))
    for result in report["results"]:
        if result["speedup"]:
            speedups[result["category"]][result["family"]].append(result["speedup"])
    system_info, family_counts = report["machine"], [len(families) for families in speedups.values()]
    baselines = dict.fromkeys(time["library"] for result in report["results"] for time in result["times"])
    baselines.pop("jitgemm")

    figure = Figure(figsize=(7.5, 1.7 + 0.24 * sum(family_counts)), layout="constrained")
    panels = figure.subplots(len(speedups), sharex=True, squeeze=False, height_ratios=family_counts)[:, 0]
    for axes, (category, families) in zip(panels, speedups.items(), strict=True):
        draw_families(axes, families)
        axes.set_title(f"{category}: {report['speedups'][category]:.2f}×", loc="left", weight="bold")
    panels[-1].set_xlabel(f"speedup over the fastest of {', '.join(baselines)}")
    handles = [panels[0].containers[-1], panels[0].lines[0]]
    panels[0].legend(handles, ["geometric mean", "one workload"], loc="lower right", frameon=False)
    figure.suptitle(f"jitgemm on {system_info['cpu']}, {system_info['threads']} threads")
    return figure


def draw_families(axes: Axes, speedups: dict[str, list[float]]) -> None:
    families = sorted(speedups, key=lambda family: geometric_mean(speedups[family]))
    for row, family in enumerate(families):
        mean, family_speedups = geometric_mean(speedups[family]), speedups[family]
        axes.barh(row, mean - 1, left=1, color="#7fb3d5" if mean >= 1 else "#e6a08f")
        axes.plot(family_speedups, [row] * len(family_speedups), "o", color="#1b3a57", markersize=3.5)
        axes.text(1.01, row, f"{mean:.2f}×", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(families)), families)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, nargs="?", default=Path(__file__).parents[1] / "docs" / "speedup.png")
    args = parser.parse_args()
    draw_chart(json.loads(args.results.read_text())).savefig(args.chart, dpi=130)
