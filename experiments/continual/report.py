"""Tables and plots of the continual-learning results."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.continual.methods import Point
from experiments.continual.tasks import BENCHMARKS

# The accuracy on each task (columns) after each task (rows).
Results = dict[Point, np.ndarray]

_NAMES = {
    "multitask": "Multi-task",
    "ogd-gtl": "OGD-GTL",
    "ogd-all": "OGD-ALL",
    "ogd-ave": "OGD-AVE",
    "agem": "A-GEM",
    "ewc": "EWC",
    "sgd": "SGD",
}
_COLORS = dict(zip(_NAMES, ("black", "C0", "C9", "C4", "C2", "C1", "C3"), strict=True))


def read_results(path: Path) -> Results:
    """The runs in a results file; none if it does not exist."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    results = {}
    for record in records:
        accuracies = np.array(record.pop("accuracies"))
        results[Point(**record)] = accuracies
    return results


def _where(results: Results, **wanted: Any) -> Results:
    """The reported runs that have these settings."""
    return {
        point: accuracies
        for point, accuracies in results.items()
        if not point.tuning and all(getattr(point, k) == v for k, v in wanted.items())
    }


def _five_task_rows(results: Results) -> dict[tuple[str, int], Results]:
    """Five-task runs by method and steps between projections."""
    runs = _where(results, num_tasks=5)
    steps = sorted({point.project_every for point in runs})
    rows = {(m, n): _where(runs, method=m, project_every=n) for m in _NAMES for n in steps}
    return {key: row for key, row in rows.items() if row}


def _cell(runs: Results) -> str:
    means = [accuracies[-1].mean() for accuracies in runs.values()]
    if len(means) > 1:
        return f"{np.mean(means):.1f} ± {np.std(means, ddof=1):.1f} ({len(means)} seeds)"
    return f"{means[0]:.1f}" if means else ""


def tables(results: Results) -> str:
    """Markdown: the five-task means, then both accuracies of every two-task run."""
    lines = ["| Method | Permuted | Rotated | Split |", "|---|---|---|---|"]
    for (method, steps), row in _five_task_rows(results).items():
        name = _NAMES[method] + (f", every {steps} steps" if steps > 1 else "")
        cells = [_cell(_where(row, benchmark=benchmark)) for benchmark in BENCHMARKS]
        lines.append(f"| {' | '.join([name, *cells])} |")
    lines += ["", "| Tasks | Method | Directions | Rate | First, before | First | Second |"]
    lines.append("|---" * 7 + "|")
    for point, accuracies in _where(results, num_tasks=2).items():
        tasks = f"rotated {point.degrees:g}°" if point.benchmark == "rotated" else point.benchmark
        memory = point.memory if point.method != "sgd" else ""
        lines.append(
            f"| {tasks} | {_NAMES[point.method]} | {memory} | {point.learning_rate:g} "
            f"| {accuracies[0, 0]:.1f} | {accuracies[-1, 0]:.1f} | {accuracies[-1, 1]:.1f} |"
        )
    return "\n".join(lines)


def _draw_tasks(results: Results) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    # Where a method was run at several spacings, the widest is the one that all variants share.
    rows = {method: row for (method, _), row in _five_task_rows(results).items()}
    # One seed for all, so that the methods start from the same first task.
    seed = min((point.seed for row in rows.values() for point in row), default=0)
    for axes, benchmark in zip(figure.subplots(1, 3), BENCHMARKS, strict=True):
        for method, row in rows.items():
            for accuracies in _where(row, benchmark=benchmark, seed=seed).values():
                final = accuracies[-1]
                axes.plot(range(1, 6), final, "o-", color=_COLORS[method], label=_NAMES[method])
        axes.set(title=f"{benchmark.capitalize()} MNIST", xlabel="Task", xticks=range(1, 6))
    figure.axes[0].set_ylabel("Accuracy after all five tasks (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _draw_sweep(axes: Any, runs: Results, setting: str, methods: tuple[str, ...]) -> None:
    """The first task's accuracy after the second, against one setting."""
    for method in methods:
        curve = {getattr(p, setting): a[-1, 0] for p, a in _where(runs, method=method).items()}
        values = sorted(curve)
        heights = [curve[value] for value in values]
        axes.plot(values, heights, "o-", color=_COLORS[method], label=_NAMES[method])
    axes.set_ylabel("First task after the second (%)")


def _draw_gradients(results: Results) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    titles = {"permuted": "Permuted", "rotated": "Rotated by 40°"}
    for axes, benchmark in zip(figure.subplots(1, 2), titles, strict=True):
        runs = _where(results, benchmark=benchmark, num_tasks=2, degrees=40)
        _draw_sweep(axes, runs, "memory", ("ogd-gtl", "ogd-all", "ogd-ave"))
        for accuracies in _where(runs, method="sgd").values():
            axes.axhline(accuracies[-1, 0], color=_COLORS["sgd"], linestyle="--", label="SGD")
        axes.set(title=titles[benchmark], xlabel="Protected directions", xscale="log")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _draw_limits(results: Results) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    runs, methods = _where(results, num_tasks=2, memory=200), ("ogd-gtl", "sgd")
    rates = _where(runs, benchmark="permuted", project_every=1)
    before = sorted({point.learning_rate: a[0, 0] for point, a in rates.items()}.items())
    left.plot(*zip(*before, strict=True), "o--", color="grey", label="Before the second task")
    _draw_sweep(left, rates, "learning_rate", methods)
    left.set(title="Permuted", xlabel="Learning rate", xscale="log")
    _draw_sweep(right, _where(runs, benchmark="rotated"), "degrees", methods)
    right.set(title="Rotated", xlabel="Second task's angle (degrees)", xticks=range(0, 181, 30))
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def draw(results: Results, folder: Path) -> None:
    """Writes the three plots."""
    folder.mkdir(parents=True, exist_ok=True)
    plots = {"tasks": _draw_tasks, "gradients": _draw_gradients, "limits": _draw_limits}
    for name, draw_fn in plots.items():
        draw_fn(results).savefig(folder / f"ogd-{name}.png", dpi=85)
