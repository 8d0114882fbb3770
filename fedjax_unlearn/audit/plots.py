"""The plot of a study's three stages: training, removal, and further training."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Result = Mapping[str, Any]

_TITLES = {
    "backdoor_success": "Backdoor success",
    "forgotten_rmse": "RMSE on the leavers' ratings",
    "forgotten_loss": "Loss on the leavers' data",
    "unknown_loss": "Loss on unknown clients",
    "accuracy": "Held-out accuracy",
    "rmse": "Held-out RMSE",
    "retained_loss": "Loss on retained clients",
}
# Colours of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = {
    "none": "#555555",
    "retrain": "#009E73",
    "fedrecovery": "#D55E00",
    "residual": "#0072B2",
}
_OTHER_COLOURS = ("#999999", "#E69F00", "#CC79A7", "#56B4E9", "#000000")


def three_stages(results: Sequence[Result]) -> Figure:
    """Plots what is left of the leavers, over the model's quality, for the `results` of a study."""
    trained = results[0]["metrics"]
    choices = (
        ("backdoor_success", "forgotten_rmse", "forgotten_loss"),
        ("accuracy", "rmse", "retained_loss"),
    )
    measures = [next((m for m in row if trained.get(m) is not None), row[-1]) for row in choices]
    others = list(dict.fromkeys(r["method"] for r in results if r["method"] not in _COLOURS))
    colours = _COLOURS | {m: _OTHER_COLOURS[i % len(_OTHER_COLOURS)] for i, m in enumerate(others)}

    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(2, 3, sharey="row", sharex="col", squeeze=False)
    for (training, removal, further), measure in zip(grid, measures, strict=True):
        _curves(training, results[:1], measure, colours)
        _points(removal, [r for r in results if r["stage"] == "forgotten"], measure, colours)
        _curves(further, [r for r in results if r["stage"] == "continued"], measure, colours)
        training.set_ylabel(_TITLES[measure])
        if measure in ("backdoor_success", "accuracy"):
            training.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, title in zip(
        grid[0], ("1. Training", "2. Straight after removal", "3. Training on"), strict=True
    ):
        axes.set_title(title, loc="left")
    for axes in grid.flat:
        axes.grid(axis="y", color="#E5E5E5")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[1, ::2]:
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles, labels = grid[0, 2].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _curves(
    axes: Axes, results: Sequence[Result], measure: str, colours: Mapping[str, str]
) -> None:
    for result in results:
        points = [point for point in result["curve"] if measure in point]
        guarded = result["guard"] != "none"
        axes.plot(
            [point["round"] for point in points],
            [point[measure] for point in points],
            color=colours[result["method"]],
            linestyle="--" if guarded else "-",
            marker="o" if guarded or len(points) == 1 else None,
            markersize=4,
            label=result["method"] + (f" + {result['guard']} guard" if guarded else ""),
        )


def _points(
    axes: Axes, results: Sequence[Result], measure: str, colours: Mapping[str, str]
) -> None:
    for position, result in enumerate(results):
        if (value := result["metrics"].get(measure)) is not None:
            axes.plot(position, value, "o", markersize=8, color=colours[result["method"]])
    axes.set_xticks(range(len(results)), [r["method"] for r in results], rotation=30, ha="right")
    axes.set_xlim(-0.5, len(results) - 0.5)
