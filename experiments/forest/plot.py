"""Draws the speed-up and the error cost of random levels, from `deletions.py`'s results."""

import json
from pathlib import Path

from absl import app, flags
from matplotlib.figure import Figure

_DATASETS = {"adult": ("Adult", "#0072B2"), "bank-marketing": ("Bank Marketing", "#D55E00")}


def main(_: list[str]) -> None:
    """Writes the plot."""
    results = json.loads(Path(flags.FLAGS.results).read_text())
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    speed, error = figure.subplots(1, 2)
    for dataset, (name, colour) in _DATASETS.items():
        for part, style, label in (("random", "o-", "random"), ("worst", "s--", "worst of 1,000")):
            points = results[f"{dataset}/{part}"]["depths"]
            values = [point["speed_up"] for point in points.values()]
            speed.plot([*map(int, points)], values, style, color=colour, label=f"{name}, {label}")
        points = results[f"{dataset}/random"]["depths"]
        depths = [*map(int, points)]
        rises = [point["error_percent"] - points["0"]["error_percent"] for point in points.values()]
        spreads = [point["error_spread"] for point in points.values()]
        error.errorbar(depths, rises, spreads, fmt="o-", color=colour, capsize=3, label=name)
    speed.set(title="One deletion against a refit", ylabel="Times faster", yscale="log")
    error.set(title="The price of random levels", ylabel="Added test error, points")
    for axes in (speed, error):
        axes.set(xlabel="random_depth", xticks=depths)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(flags.FLAGS.output, dpi=110)


if __name__ == "__main__":
    flags.DEFINE_string("results", "experiments/results/forest.json", "The figures.")
    flags.DEFINE_string("output", "docs/images/forest_deletions.png", "The image to write.")
    app.run(main)
