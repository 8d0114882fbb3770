"""Every method and control beside retraining, over three seeds.

    python -m experiments.leaderboard --data_dir=FOLDER

The folder holds `mnist` and `ml-1m`. Each rival gets the best of its grid for each setting, found
on a seed and on leavers that are not reported. `residual` runs with its defaults everywhere. The
tables are printed as Markdown.
"""

import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

from experiments import recording
from fedjax_unlearn import data
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.runs import Run, plans
from fedjax_unlearn.runs.comparison import Comparison
from fedjax_unlearn.runs.departure import Departure, Target
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.progress import silent
from fedjax_unlearn.runs.store import Store

Figures = dict[str, Any]
TUNING_SEED, SEEDS = 100, (0, 1, 2)

GRIDS: dict[str, list[dict[str, Any]]] = {
    "fedrecovery": [{"scale": k, "project": p} for k in (1, 5, 10, 20, 40) for p in (False, True)],
    "federaser": [{"interval": i, "work": w} for i, w in ((2, 0.5), (1, 0.5), (1, 0.25))],
    "fedrecover": [{}, {"warmup": 5, "period": 5, "final": 2}],
    "ascent": [{"lr": lr, "stop": stop} for lr in (0.001, 0.01) for stop in (0.05, 0.2, 0.6, 1, 2)],
    "fedosd": [
        {"rounds": r, "lr": lr} for r, lr in ((1, 0.03), (1, 0.3), (3, 0.3), (3, 1), (10, 1))
    ],
}
# The noise comes last, to be as large as the largest correction.
METHODS = ("retrain", "drop", "reset_rows", *GRIDS, "residual", "noise")


class Setting(NamedTuple):
    """A federation, the methods tried on it, and the rounds that follow a backdoor's removal."""

    options: dict[str, Any]
    methods: tuple[str, ...] = METHODS
    continue_rounds: int = 30


_TEN = {"num_clients": 10, "rounds": 50, "history": "full"}
SETTINGS = {
    "iid": Setting(_TEN | {"partition": "iid"}),
    "dirichlet": Setting(_TEN | {"partition": "dirichlet:0.3"}),
    "partial": Setting(
        {"num_clients": 100, "clients_per_round": 10, "rounds": 200, "partition": "dirichlet:0.3"},
        ("retrain", "drop", "residual"),
    ),
    "movielens": Setting({"num_clients": 110, "num_unknown": 20, "rounds": 20, "history": "full"}),
}

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder with mnist and ml-1m.", required=True)
_SETTINGS = flags.DEFINE_list("settings", list(SETTINGS), "Those to run; the others are reprinted.")


def _studies(name: str, seed: int) -> Iterator[tuple[str, Comparison]]:
    """Trains a run, and yields a comparison for each kind of leaver."""
    source = Path(_DATA_DIR.value)
    options: dict[str, Any] = SETTINGS[name].options | {"eval_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        if name == "movielens":
            # One sample of users serves every seed, each of which has leavers of its own.
            options |= {
                "dataset": "movielens-1m",
                "data_dir": source / "ml-1m",
                "training_seed": seed,
            }
        else:
            mnist = data.read_mnist(source / "mnist")
            assert mnist.test is not None
            x, y = mnist.train.take(slice(600 * options["num_clients"]))
            np.savez(f"{folder}/data.npz", x=x, y=y, x_test=mnist.test[0], y_test=mnist.test[1])
            options |= {"dataset": f"{folder}/data.npz", "seed": seed, "backdoor_clients": ["0"]}
        clients = Run.create(f"{folder}/run", **options).train()["clients"]
        run = LoadedRun(Store(Path(folder) / "run"), silent, {})
        kinds = {"backdoor": ["0"], "honest": ["1"]}
        if name == "movielens":
            kinds = {"users": clients[min(seed, len(SEEDS)) :: 11]}
        for kind, leavers in kinds.items():
            yield kind, Comparison(Departure(run, Target(leavers)), curve_groups=())


def _plan(method: str, settings: Figures) -> plans.Plan:
    return plans.make_plan(method, {f"{method}_{key}": value for key, value in settings.items()})


def _tune(study: Comparison, methods: Sequence[str]) -> dict[str, Figures]:
    """Missing the gap by 10 points weighs as much as 1 point of accuracy, or 0.01 of RMSE."""
    goal = study.forgotten("retrain", study.remove(_plan("retrain", {})))["metrics"]

    def miss(method: str, settings: Figures) -> float:
        plan = _plan(method, settings)
        try:
            outcome = study.remove(
                plan._replace(config=plans.make_plan(method, {"guard": "none"}).config)
            )
        except InputError:  # It diverged.
            return np.inf
        found = study.forgotten(method, outcome)["metrics"]
        harm = (
            found["rmse"] - goal["rmse"] if "rmse" in goal else goal["accuracy"] - found["accuracy"]
        )
        return abs(1 - found["gap_closed"]) + 10 * max(harm, 0)

    return {m: min(GRIDS[m], key=lambda settings: miss(m, settings)) for m in methods if m in GRIDS}


def _measure(study: Comparison, setting: Setting, tuned: Figures, kind: str) -> dict[str, Figures]:
    outcomes: dict[str, Any] = {}
    figures = {}
    for method in setting.methods:
        plan = _plan(method, tuned.get(method, {}))
        outcomes[method] = outcome = study.remove(plan, outcomes.values())
        result = study.forgotten(method, outcome)
        figures[method] = result["metrics"] | result["cost"]
        if kind == "backdoor" and method != "reset_rows":
            later = study.go_on(method, plan.guard, outcome, setting.continue_rounds)["metrics"]
            figures[method] |= {f"later_{key}": value for key, value in later.items()}
    return figures


_COLUMNS = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "rmse": ("Held-out RMSE", "{:.4f}"),
    "backdoor_success": ("Backdoor", "{:.1%}"),
    "gap_closed": ("Gap closed", "{:.0%}"),
    "distance": ("Distance", "{:.3f}"),
    "later_accuracy": ("Accuracy later", "{:.1%}"),
    "later_backdoor_success": ("Backdoor later", "{:.1%}"),
    "example_gradients": ("Gradients", "{:,.0f}"),
    "seconds": ("Seconds", "{:.1f}"),
}


def _run_setting(name: str) -> Figures:
    setting = SETTINGS[name]
    found: Figures = {}
    tuning = _studies(name, TUNING_SEED) if set(GRIDS) & set(setting.methods) else ()
    tuned = {kind: _tune(study, setting.methods) for kind, study in tuning}
    for seed in SEEDS:
        for kind, study in _studies(name, seed):
            for method, figures in _measure(study, setting, tuned.get(kind, {}), kind).items():
                own = found.setdefault(kind, {}).setdefault(
                    method, {"settings": tuned.get(kind, {}).get(method, {})}
                )
                for key in _COLUMNS.keys() & figures.keys():
                    own.setdefault(key, []).append(figures[key])
        logging.info("Finished %s with seed %d.", name, seed)
    return found


def _markdown(methods: Figures, kind: str) -> str:
    """Means over the seeds, with the range of the gap. Seconds are the median, which is warm."""
    keys = [
        key
        for key in _COLUMNS
        if key in methods["retrain"] and (kind == "backdoor" or "backdoor" not in key)
    ]

    def cell(key: str, values: list[float] | None) -> str:
        if not values:
            return ""
        show = _COLUMNS[key][1].format
        spread = (
            f" ({100 * min(values):.0f} to {100 * max(values):.0f})"
            if key == "gap_closed" and np.ptp(values)
            else ""
        )
        return show(np.median(values) if key == "seconds" else np.mean(values)) + spread

    rows = [["Method", *(_COLUMNS[key][0] for key in keys)], ["---", *["---:"] * len(keys)]]
    for method, own in methods.items():
        settings = ", ".join(f"{key} {value}" for key, value in own["settings"].items())
        rows.append([f"`{method}` {settings}".strip(), *(cell(key, own.get(key)) for key in keys)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(_: Sequence[str]) -> None:
    for name in _SETTINGS.value:
        recording.record("leaderboard", name, _run_setting(name))
    for name, kinds in json.loads((recording.RESULTS / "leaderboard.json").read_text()).items():
        for kind, methods in kinds.items():
            print(f"\n### {name}, {kind}\n\n{_markdown(methods, kind)}")


if __name__ == "__main__":
    app.run(main)
