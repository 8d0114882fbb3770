"""Figures 4 to 9 of He, "The Study of Orthogonal Gradient Descent in Unlearning Algorithms".

    python -m experiments.he_figures --data_dir=ML-1M --workdir=runs/he --figures=4,5,6,7,8,9

All share one trained run of 500 UC and 20 UF users, which stays in `--workdir`. The top row is the
paper's RateLoss, and the bottom row is RMSE. `benchmark_movielens` measures the cost of OGD.
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from experiments import recording
from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.cli import process

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MovieLens 1M.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", "runs/he", "Keeps the trained run.")
_FIGURES = flags.DEFINE_list("figures", list("456789"), "Which to measure again; all are plotted.")
_OUTPUT = flags.DEFINE_string("output", "he-figures.png", "The plot.")

Curve = list[dict[str, Any]]
GROUPS = {
    "retained": ("UC", "#009E73"),
    "forgotten": ("UF", "#D55E00"),
    "unknown": ("UN", "#0072B2"),
}
SCALES, SCALE, DELTAS, ROUNDS = (0, 1, 5, 10, 15, 20), 10, (0.001, 0.003, 0.01, 0.03), 8
MEASURES = {"rate_loss": "RateLoss", "rmse": "RMSE"}
FIGURES = {
    "4": ("Training", "round"),
    "5": ("FedRecovery", "K"),
    "6": ("Training on, SGD", "round"),
    "7": ("Training on, OGD", "round"),
    "8": (f"Penalty, {ROUNDS} rounds on", "δ"),
    "9": (f"Penalty, δ = {DELTAS[1]}", "round"),
}


class Study:
    """The trained run, and what FedRecovery makes of it."""

    def __init__(self) -> None:
        from fedjax_unlearn.runs import Run

        workdir = Path(_WORKDIR.value)
        if not (workdir / "run.json").exists():
            Run.create(workdir, dataset="movielens-1m", data_dir=_DATA_DIR.value)
        leavers = hashing.lowest(Run.open(workdir).train()["clients"], 20, "leavers", 0)
        self.comparison = recording.comparison(workdir, leavers, [*GROUPS, "held_out"])
        self.later = functools.cache(self._later)

    def remove(self, scale: float, **options: Any) -> Any:
        """The outcome of FedRecovery with so many forgetting rounds."""
        from fedjax_unlearn import unlearning

        return self.comparison.remove(unlearning.fedrecovery(scale), RemovalConfig(**options))

    def _later(self, guard: str, rounds: int = ROUNDS, **options: Any) -> Curve:
        return self.comparison.go_on("", guard, self.remove(SCALE, guard=guard, **options), rounds)[
            "curve"
        ]

    def points(self, number: str) -> Curve:
        """The points of one figure."""
        if number == "4":
            return self.comparison.trained()["curve"]
        if number == "5":
            found = (self.comparison.forgotten("", self.remove(k, guard="none")) for k in SCALES)
            return [one["metrics"] | {"K": k} for k, one in zip(SCALES, found, strict=True)]
        if number in ("6", "7"):
            return self.later("none" if number == "6" else "ogd")
        if number == "8":
            return [self.later("penalty", penalty_delta=d)[-1] | {"δ": d} for d in DELTAS]
        return self.later("penalty", 2 * ROUNDS, penalty_delta=DELTAS[1])


def plot(recorded: dict[str, dict[str, list[float]]]) -> Figure:
    """One column for each recorded figure. A cross at the top marks a model that has blown up."""
    figure = Figure(figsize=(2.4 * len(recorded) + 0.6, 5), layout="constrained")
    grid = figure.subplots(2, len(recorded), sharex="col", sharey="row", squeeze=False)
    for (number, values), column in zip(sorted(recorded.items()), grid.T, strict=True):
        title, key = FIGURES[number]
        x, sound = np.array(values[key]), np.array(values["rmse"]) < 2
        for axes, measure in zip(column, MEASURES, strict=True):
            for group, (label, colour) in GROUPS.items():
                y = np.array(values[f"{group}_{measure}"])
                axes.plot(x[sound], y[sound], ".-", color=colour, label=label)
            top = axes.get_xaxis_transform()
            axes.plot(x[~sound], np.full((~sound).sum(), 0.97), "kx", transform=top)
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(f"{number}. {title}", loc="left", fontsize=10)
        column[1].set(xlabel=key, xscale="log" if key == "δ" else "linear")
    for axes, label in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(label)
    grid[1, 0].legend(frameon=False)
    return figure


def main(_: Sequence[str]) -> None:
    process.use_all_cores()
    study = Study()
    for number in _FIGURES.value:
        points = study.points(number)
        keys = [FIGURES[number][1], "rmse", *(f"{g}_{m}" for m in MEASURES for g in GROUPS)]
        recording.record("he", number, {key: [point[key] for point in points] for key in keys})
    plot(json.loads((recording.RESULTS / "he.json").read_text())).savefig(_OUTPUT.value, dpi=90)


if __name__ == "__main__":
    app.run(main)
