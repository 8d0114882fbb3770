"""Figures 4 to 9 of He, "The Study of Orthogonal Gradient Descent in Unlearning Algorithms".

    python -m experiments.he_figures --data_dir=ML-1M --workdir=runs/he --figures=4,5,6,7,8,9

All share one trained run of 500 UC and 20 UF users, which stays in `--workdir`. The top row is the
paper's RateLoss, and the bottom row is RMSE. `benchmark_movielens` measures the cost of OGD.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags
from matplotlib.figure import Figure

from experiments import recording
from fedjax_unlearn import hashing
from fedjax_unlearn.cli import process

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MovieLens 1M.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", "runs/he", "Keeps the trained run.")
_FIGURES = flags.DEFINE_list("figures", list("456789"), "Which to make.")
_OUTPUT = flags.DEFINE_string("output", "he-figures.png", "The plot.")

Curve = list[dict[str, Any]]
GROUPS = {
    "retained": ("UC", "#009E73"),
    "forgotten": ("UF", "#D55E00"),
    "unknown": ("UN", "#0072B2"),
}
SCALES, SCALE, DELTAS, ROUNDS = (0, 1, 5, 10, 15, 20), 10, (0.001, 0.003, 0.01, 0.03), 8


class Study:
    """The trained run, and what FedRecovery makes of it."""

    def __init__(self) -> None:
        from fedjax_unlearn.runs import Run, comparison, departure, loaded, progress, store

        folder = store.Store(Path(_WORKDIR.value))
        if not folder.holds_run():
            Run.create(folder.folder, dataset="movielens-1m", data_dir=_DATA_DIR.value)
        leavers = hashing.lowest(Run.open(folder.folder).train()["clients"], 20, "leavers", 0)
        leaving = departure.Departure(
            loaded.LoadedRun(folder, progress.silent, {}), departure.Target(leavers)
        )
        self.comparison = comparison.Comparison(leaving, [*GROUPS, "held_out"])
        self.later = functools.cache(self._later)

    def remove(self, scale: float, **options: Any) -> Any:
        """The outcome of FedRecovery with so many forgetting rounds."""
        from fedjax_unlearn.runs import plans

        return self.comparison.remove(
            plans.make_plan("fedrecovery", {"fedrecovery_scale": scale, **options})
        )

    def _later(self, guard: str, rounds: int = ROUNDS, **options: Any) -> Curve:
        return self.comparison.go_on("", guard, self.remove(SCALE, guard=guard, **options), rounds)[
            "curve"
        ]

    def figure(self, number: str) -> tuple[str, str, Curve]:
        """A figure's title, the key along its x axis, and its points."""
        if number == "4":
            return "Training", "round", self.comparison.trained()["curve"]
        if number == "5":
            found = (self.comparison.forgotten("", self.remove(k, guard="none")) for k in SCALES)
            return (
                "FedRecovery",
                "K",
                [one["metrics"] | {"K": k} for k, one in zip(SCALES, found, strict=True)],
            )
        if number in ("6", "7"):
            guard = "none" if number == "6" else "ogd"
            return f"Training on, guard {guard}", "round", self.later(guard)
        if number == "8":
            ends = [
                self.later("penalty", penalty_delta=delta)[-1] | {"δ": delta} for delta in DELTAS
            ]
            return f"Penalty, after {ROUNDS} rounds", "δ", ends
        return (
            f"Penalty at δ = {DELTAS[2]}, longer",
            "round",
            self.later("penalty", 2 * ROUNDS, penalty_delta=DELTAS[2]),
        )


def main(_: Sequence[str]) -> None:
    process.use_all_cores()
    study, numbers = Study(), _FIGURES.value
    figure = Figure(figsize=(2.6 * len(numbers) + 0.6, 5.2), layout="constrained")
    grid = figure.subplots(2, len(numbers), sharex="col", sharey="row", squeeze=False)
    measures = {"rate_loss": "RateLoss", "rmse": "RMSE"}
    for number, column in zip(numbers, grid.T, strict=True):
        title, x, points = study.figure(number)
        keys = [x, "rmse", *(f"{group}_{measure}" for measure in measures for group in GROUPS)]
        recording.record("he", number, {key: [point[key] for point in points] for key in keys})
        for axes, measure in zip(column, measures, strict=True):
            for group, (label, colour) in GROUPS.items():
                values = [point[f"{group}_{measure}"] for point in points]
                axes.plot([point[x] for point in points], values, ".-", color=colour, label=label)
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(f"{number}. {title}", loc="left", fontsize=10)
        column[1].set(xlabel=x, xscale="log" if x == "δ" else "linear")
    for axes, label in zip(grid[:, 0], measures.values(), strict=True):
        axes.set_ylabel(label)
    grid[1, 0].legend(frameon=False)
    figure.savefig(_OUTPUT.value, dpi=90)


if __name__ == "__main__":
    app.run(main)
