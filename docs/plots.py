"""Draws the manual's two plots that no experiment draws, from the recorded results.

python docs/plots.py
"""

import collections
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

DOCS = Path(__file__).parent
REMOVALS = {
    "drop": "Doing nothing",
    "half": "Half a removal",
    "noise": "Noise, tuned until the loss matches",
    "default": "The default removal",
    "retrain": "Retraining",
}
VERDICT_COLOURS = {
    "forgotten": "#56b4e9",
    "inconclusive": "#cccccc",
    "over_forgotten": "#f0e442",
    "damaged": "#cc79a7",
    "not_forgotten": "#e69f00",
}


def _recorded(name: str) -> Any:
    return json.loads((DOCS.parent / "experiments" / "results" / f"{name}.json").read_text())


def _plot_verdicts() -> None:
    leavers = [leaver for group in _recorded("verdicts").values() for leaver in group]
    counts = [collections.Counter(one[key]["verdict"] for one in leavers) for key in REMOVALS]
    figure, axes = plt.subplots(figsize=(9, 3), layout="constrained")
    left = np.zeros(len(counts))
    for verdict, colour in VERDICT_COLOURS.items():
        widths = [count[verdict] for count in counts]
        bars = axes.barh(list(REMOVALS.values()), widths, left=left, color=colour, label=verdict)
        axes.bar_label(bars, [str(width or "") for width in widths], label_type="center")
        left += widths
    axes.invert_yaxis()
    axes.set(xlabel="Leavers", xlim=(0, len(leavers)))
    figure.legend(loc="outside upper right", ncols=len(VERDICT_COLOURS), frameon=False)
    figure.savefig(DOCS / "images" / "verdicts.png", dpi=110)


def _grouped_bars(axes: Axes, groups: list[str], series: dict[str, list[float]]) -> None:
    width = 0.8 / len(series)
    for index, (label, heights) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * width
        colour = ("#0072b2", "#999999", "#cccccc")[index]
        bars = axes.bar(np.arange(len(groups)) + offset, heights, width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.3g", fontsize=8)
    axes.set_xticks(range(len(groups)), groups)
    axes.set_ylabel("Seconds")
    axes.margins(y=0.25)
    axes.legend(frameon=False, ncols=len(series), loc="upper right")


def _plot_benchmarks() -> None:
    recorded = _recorded("rounds")
    figure, (rounds, requests) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    workloads = [recorded[name]["seconds"] for name in ("w1", "w2", "cnn")]
    fastest = {
        label: [
            round(min(time for way, time in seconds.items() if way.startswith(label.lower())), 3)
            for seconds in workloads
        ]
        for label in ("Ours", "FedJAX", "pfl")
    }
    _grouped_bars(rounds, ["W1", "W2", "LeNet"], fastest)
    rounds.set_title("A round", loc="left")
    commands = {
        "forget": [writer["seconds"] for writer in recorded["request"]],
        "Retraining": [writer["retraining_seconds"] for writer in recorded["request"]],
    }
    writers = [f"Writer {number}" for number, _ in enumerate(recorded["request"], 1)]
    _grouped_bars(requests, writers, commands)
    requests.set_title("A request", loc="left")
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=110)


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    _plot_verdicts()
    _plot_benchmarks()
