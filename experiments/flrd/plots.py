"""One plot for each FLRD study."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from experiments.flrd.studies import CLEAN, KINDS, Point, Result

Runs = dict[Point, Result]

# Colours of Okabe and Ito, which colour-blind readers can tell apart.
_STYLES: dict[str, dict[str, Any]] = {
    "none": {"color": "#555555", "label": "FedAvg"},
    "finetune_last": {"color": "#56B4E9", "label": "finetune_last", "linestyle": "-."},
    "finetune_each": {"color": "#D55E00", "label": "finetune_each", "linestyle": "-."},
    "small_loss": {"color": "#E69F00", "label": "small_loss"},
    "flrd_published": {"color": "#CC79A7", "label": "flrd_published"},
    "flrd": {"color": "#0072B2", "label": "flrd", "linewidth": 2.2},
    "oracle": {"color": "#009E73", "label": "oracle", "linestyle": "--"},
}
_ACCURACY = "Test accuracy, %"


def draw(study: str, runs: Runs, folder: Path) -> None:
    """Writes `flrd-STUDY.png`, for a study that has a plot."""
    if study not in _PLOTS:
        return
    figure = Figure(layout="constrained")
    _PLOTS[study](figure, runs)
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(
        list(entries.values()),
        list(entries),
        loc="outside lower center",
        ncols=min(len(entries), 7 if figure.get_figwidth() > 9 else 4),
        frameon=False,
    )
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"flrd-{study}.png", dpi=90)


def _where(runs: Runs, **wanted: Any) -> Runs:
    return {p: result for p, result in runs.items() if p._replace(**wanted) == p}


def _curves(axes: Axes, runs: Runs, **style: Any) -> None:
    """Each method's accuracy over the rounds, as the mean over seeds."""
    for method in dict.fromkeys(point.method for point in runs):
        own = _where(runs, method=method)
        curve = np.mean([result["accuracies"] for result in own.values()], axis=0)
        rounds = np.linspace(0, next(iter(own)).rounds, len(curve) + 1)[1:]
        axes.plot(rounds, curve, **_STYLES[method] | style)
    axes.set(xlabel="Round", ylabel=_ACCURACY)


def _sweep(figure: Figure, runs: Runs, x_fn: Callable[[Point], float]) -> Any:
    """Accuracy and AUROC against some setting. A method with one run is a level line."""
    figure.set_size_inches(10, 3.8)
    pair = figure.subplots(1, 2, sharex=True)
    for method in dict.fromkeys(point.method for point in runs):
        own = _where(runs, method=method)
        xs, accuracies = list(map(x_fn, own)), [one["accuracies"][-1] for one in own.values()]
        if len(own) == 1:
            pair[0].axhline(accuracies[0], **_STYLES[method])
            continue
        pair[0].plot(xs, accuracies, marker="o", **_STYLES[method])
        aurocs = [result.get("auroc", np.nan) for result in own.values()]
        pair[1].plot(xs, aurocs, marker="o", **_STYLES[method])
    pair[0].set_ylabel(_ACCURACY)
    pair[1].set_ylabel("AUROC for finding wrong labels")
    return pair


def _iris(figure: Figure, runs: Runs) -> None:
    figure.set_size_inches(8, 3.8)
    axes = figure.subplots()
    _curves(axes, {point: result for point, result in runs.items() if point.noise != CLEAN})
    _curves(axes, _where(runs, noise=CLEAN), linestyle=":", label="FedAvg, clean labels")
    axes.set_title("Iris, 2 clients, 20% of labels wrong", loc="left")


def _relevance(figure: Figure, runs: Runs) -> None:
    figure.set_size_inches(14, 4.2)
    grid = figure.subplots(len(runs), 10, sharex=True, sharey=True)
    for row, (point, result) in zip(grid, runs.items(), strict=True):
        for client, (right, wrong) in enumerate(result["histograms"]):
            edges = np.linspace(0, 1, len(right) + 1)
            shared = {"fill": True, "orientation": "horizontal"}
            row[client].stairs(right, edges, color="#0072B2", label="Right label", **shared)
            mirrored = np.negative(wrong)
            row[client].stairs(mirrored, edges, color="#D55E00", label="Flipped label", **shared)
            share = sum(wrong) / (sum(right) + sum(wrong))
            grid[0, client].set_title(f"Client {client}\n{share:.0%} flipped", fontsize=10)
        row[0].set(ylabel=f"{point.method}\nscore", xticks=[-500, 0, 1000])
    for axes in grid[-1]:
        axes.set_xlabel("Examples")
        axes.xaxis.set_major_formatter(lambda count, _: f"{abs(count):.0f}")
        axes.tick_params(labelsize=8)


def _removal(figure: Figure, runs: Runs) -> None:
    figure.set_size_inches(10, 3.8)
    pair = figure.subplots(1, 2, sharex=True)
    for axes, sign, end in zip(pair, (-1, 1), ("lowest", "highest"), strict=True):
        for method in ("flrd_published", "flrd"):
            points = sorted(
                (abs(point.removed), result["accuracies"][-1])
                for point, result in runs.items()
                if point.method == "none" or (point.method == method and sign * point.removed > 0)
            )
            axes.plot(*zip(*points, strict=True), marker="o", **_STYLES[method])
        axes.set(xlabel="Share of each client's examples removed", ylabel=_ACCURACY)
        axes.set_title(f"Adult: FedAvg without the {end} scores", loc="left")
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _kinds(figure: Figure, runs: Runs) -> None:
    figure.set_size_inches(12, 6.4)
    for axes, ((name, noise), title) in zip(figure.subplots(2, 3).flat, KINDS.items(), strict=True):
        own = _where(runs, dataset=name, noise=noise)
        _curves(axes, own)
        # The first rounds would squash the differences at the end.
        late = [value for result in own.values() for value in result["accuracies"][3:]]
        axes.set_ylim(min(late) - 0.2, max(late) + 0.2)
        axes.set_title(title, loc="left")


def _rate(figure: Figure, runs: Runs) -> None:
    for axes in _sweep(figure, runs, lambda point: float(point.noise.partition(":")[2])):
        axes.set_xlabel("MNIST labels swapped in pairs")
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _validation(figure: Figure, runs: Runs) -> None:
    for axes in _sweep(figure, runs, lambda point: point.num_validation):
        axes.set(xlabel="Validation examples (MNIST, 40% swapped)", xscale="log")
        axes.set_xticks(sorted({point.num_validation for point in runs}))
        axes.xaxis.set_major_formatter(ScalarFormatter())


_PLOTS = {
    "iris": _iris,
    "relevance": _relevance,
    "removal": _removal,
    "kinds": _kinds,
    "rate": _rate,
    "validation": _validation,
}
