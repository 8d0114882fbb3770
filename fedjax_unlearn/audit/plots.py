"""The plots of a study and of an audit."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from fedjax_unlearn._internal.errors import printable
from fedjax_unlearn.audit.columns import MODELS
from fedjax_unlearn.audit.result import Audit

Result = Mapping[str, Any]

_TITLES = {
    "backdoor_success": "Backdoor success",
    "forgotten_rmse": "RMSE on the leavers' ratings",
    "forgotten_loss": "Loss on the leavers' data",
    "forgotten_accuracy": "Accuracy on the leavers' data",
    "accuracy": "Held-out accuracy",
    "rmse": "Held-out RMSE",
    "perplexity": "Held-out perplexity",
    "held_out_loss": "Held-out loss",
    "retained_loss": "Loss on retained clients",
}
# Colours of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = {
    "none": "#555555",
    "retrain": "#009E73",
    "fedrecovery": "#D55E00",
    "residual": "#0072B2",
}
_MODEL_COLOURS = {"nothing": "#555555", "model": "#0072B2", "retrained": "#009E73"}
_OTHER_COLOURS = ("#999999", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
_SUSPECT_COLOURS = ("#D55E00", "#0072B2", "#E69F00", "#CC79A7", "#009E73")
_MOST_BLAMED = 12


def three_stages(results: Sequence[Result], *other_seeds: Sequence[Result]) -> Figure:
    """Plots what is left of the leavers, above the model's quality, at each stage of a study.

    Args:
        results: The `results` of `run --json`, with the trained model first.
        *other_seeds: The same for other seeds, which are drawn faintly.
    """
    trained = results[0]["metrics"]
    measures = _measures(trained)
    others = list(dict.fromkeys(r["method"] for r in results if r["method"] not in _COLOURS))
    styles: dict[str, Any] = {
        method: {"color": colour, "marker": "o"} for method, colour in _COLOURS.items()
    }
    markers_and_colours = itertools.cycle(itertools.product("osD^v", _OTHER_COLOURS))
    for method, (marker, colour) in zip(others, markers_and_colours, strict=False):
        styles[method] = {"color": colour, "marker": marker}
    faint: Result = {
        method: style | {"alpha": 0.3, "label": None} for method, style in styles.items()
    }

    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(2, 3, sharey="row", sharex="col", squeeze=False)
    for (training, removal, further), measure in zip(grid, measures, strict=True):
        for seed, style in [*((one, faint) for one in other_seeds), (results, styles)]:
            _curves(training, seed[:1], measure, style)
            _points(removal, [r for r in seed if r["stage"] == "forgotten"], measure, style)
            _curves(further, [r for r in seed if r["stage"] == "continued"], measure, style)
        _label(training, measure)
    for axes, title in zip(
        grid[0], ("1. Training", "2. Straight after removal", "3. Training on"), strict=True
    ):
        axes.set_title(title, loc="left")
    _tidy(figure)
    for axes in grid[1, ::2]:
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles, labels = grid[0, 2].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def timeline(audit: Audit) -> Figure:
    """Plots a run's measures over its rounds, and marks where the reference models end.

    Args:
        audit: The audit of the run.
    """
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), _measures(audit.metrics["model"]), strict=True):
        lines = (False, ".-", MODELS["model"]), (True, "--", "As estimated without the leavers")
        for is_estimated, style, label in lines:
            points = [
                (point["round"], point[measure])
                for point in audit.curve
                if measure in point and point.get("estimated", False) == is_estimated
            ]
            if points:
                axes.plot(
                    *zip(*points, strict=True), style, color=_MODEL_COLOURS["model"], label=label
                )
        for name, marker in (("nothing", "x"), ("retrained", "+")):
            value = audit.metrics.get(name, {}).get(measure)
            if value is not None:
                axes.plot(
                    audit.round,
                    value,
                    marker,
                    color=_MODEL_COLOURS[name],
                    ms=10,
                    mew=2,
                    label=MODELS[name],
                )
        for request in audit.requests:
            axes.axvline(request["round"], color="#999999", linestyle=":")
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _label(axes, measure)
    return _with_legend(figure)


def roc_curves(attacks: Result) -> Figure:
    """Plots each model's ROC curve on log axes, where the few sure hits of an attack show.

    Args:
        attacks: The result of `attacks.roc`, by the name of the model.
    """
    figure = Figure(figsize=(5.5, 4.4), layout="constrained")
    axes, floor = figure.subplots(), min(attacks["model"]["curve"][0][0], 0.1)
    for name in filter(attacks.__contains__, MODELS):
        label = f"{MODELS[name]}: AUC {attacks[name]['auc']:.2f}"
        axes.plot(
            *zip(*attacks[name]["curve"], strict=True), color=_MODEL_COLOURS[name], label=label
        )
    axes.plot([floor, 1], [floor, 1], ":", color="#999999")
    axes.set(xscale="log", yscale="log", xlim=(floor, 1), ylim=(floor / 2, 1.1))
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    axes.legend(frameon=False, loc="lower right")
    return _tidy(figure)


def quality_against_cost(audit: Audit) -> Figure:
    """Plots what is left of the leavers, and the model's quality, against example gradients.

    Args:
        audit: The audit of a run.
    """
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), _measures(audit.metrics["model"]), strict=True):
        for name, title in MODELS.items():
            value = audit.metrics.get(name, {}).get(measure)
            if value is not None:
                cost = audit.cost.get(name, {}).get("example_gradients", 0)
                axes.plot(cost, value, "o", ms=9, color=_MODEL_COLOURS[name], label=title)
        axes.set_xlabel("Example gradients")
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.margins(0.1)
        _label(axes, measure)
    return _with_legend(figure)


def blame(ranking: Result) -> Figure:
    """Plots the highest scores of a trace, and how each built up over the rounds.

    Args:
        ranking: The JSON of the `trace` command.
    """
    shown = ranking["clients"][: max(_MOST_BLAMED, len(ranking["suspects"]))]
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_client, over_time = figure.subplots(1, 2)
    colours = itertools.cycle(_SUSPECT_COLOURS)
    rounds = [ranking["periods"][0][0] - 1, *(last for _, last in ranking["periods"])]
    for place, one in enumerate(shown):
        colour = next(colours) if one["suspect"] else "#999999"
        by_client.barh(place, one["score"], color=colour)
        so_far = [0, *itertools.accumulate(one["over_time"])]
        over_time.plot(rounds, so_far, color=colour, linewidth=1 + one["suspect"])
    labels = [printable(one["client"])[:24] for one in shown]
    by_client.set_yticks(range(len(shown)), labels, parse_math=False)
    by_client.invert_yaxis()
    by_client.set(xlabel="Score", ylabel="Client")
    title = "Suspects are in colour" if ranking["suspects"] else "No client stands out"
    by_client.set_title(title, loc="left")
    over_time.set(xlabel="Round", ylabel="Score so far")
    over_time.set_title("The same clients over time", loc="left")
    return _tidy(figure)


def _measures(metrics: Result) -> list[str]:
    """A run's best measures of what is left of the leavers, and of the model's quality."""
    traces = ("backdoor_success", "forgotten_rmse", "forgotten_loss", "forgotten_accuracy")
    qualities = ("accuracy", "rmse", "perplexity")
    choices = (*traces, "held_out_loss", "retained_loss"), (*qualities, "retained_loss")
    return [next((m for m in row if metrics.get(m) is not None), row[-1]) for row in choices]


def _label(axes: Axes, measure: str) -> None:
    axes.set_ylabel(_TITLES[measure])
    if measure.endswith(("success", "accuracy")):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _tidy(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.grid(axis="y", color="#E5E5E5")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _with_legend(figure: Figure) -> Figure:
    handles = figure.axes[-1].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    return _tidy(figure)


def _curves(axes: Axes, results: Sequence[Result], measure: str, styles: Result) -> None:
    for result in results:
        points = [point for point in result["curve"] if measure in point]
        guarded = result["guard"] != "none"
        label = result["method"] + (f" + {result['guard']} guard" if guarded else "")
        style = {"label": label} | styles[result["method"]]
        is_plain = style["marker"] == "o" and not guarded and len(points) > 1
        axes.plot(
            [point["round"] for point in points],
            [point[measure] for point in points],
            linestyle="--" if guarded else "-",
            markersize=0 if is_plain else 4,
            **style,
        )


def _points(axes: Axes, results: Sequence[Result], measure: str, styles: Result) -> None:
    for position, result in enumerate(results):
        value = result["metrics"].get(measure)
        if value is not None:
            axes.plot(position, value, markersize=8, **styles[result["method"]])
    axes.set_xticks(range(len(results)), [r["method"] for r in results], rotation=30, ha="right")
    axes.set_xlim(-0.5, len(results) - 0.5)
