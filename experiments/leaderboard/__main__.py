"""`residual`, its rivals and the controls beside retraining, over three seeds.

    python -m experiments.leaderboard --data_dir=FOLDER

The folder holds `mnist` and `ml-1m`. Each rival gets the best of its grid for each setting, found
on a seed and on leavers that are not reported. `residual` runs with its defaults everywhere. The
tables are printed as Markdown.
"""

import functools
import json
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

from experiments import recording
from experiments.leaderboard.tables import COLUMNS, markdown
from fedjax_unlearn import data, unlearning
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.evaluation.scoreboard import Trained
from fedjax_unlearn.options import RemovalConfig
from fedjax_unlearn.runs import Run
from fedjax_unlearn.unlearning import Removal, methods

Figures = dict[str, Any]
TUNING_SEED, SEEDS = 100, (0, 1, 2)
LATER_ROUNDS = 30

GRIDS: dict[str, list[dict[str, Any]]] = {
    "fedrecovery": [{"scale": k, "project": p} for k in (1, 5, 10, 20, 40) for p in (False, True)],
    "federaser": [{"interval": i, "work": w} for i, w in ((2, 0.5), (1, 0.5), (1, 0.25))],
    "fedrecover": [{}, {"warmup": 5, "period": 5, "final": 2}],
    "ascent": [{"lr": lr, "stop": stop} for lr in (0.001, 0.01) for stop in (0.05, 0.2, 0.6, 1, 2)],
    "fedosd": [
        {"rounds": r, "lr": lr} for r, lr in ((1, 0.03), (1, 0.3), (3, 0.3), (3, 1), (10, 1))
    ],
}


class Entry(NamedTuple):
    """A row: a method, and the ordinary rounds in which the others then repair the model."""

    method: str
    repair: int = 0

    def __str__(self) -> str:
        return f"{self.method} + {self.repair} rounds" if self.repair else self.method


# The noise follows the methods, to be as large as the largest correction.
EVERY_ENTRY = (
    *map(Entry, ("retrain", "drop", "reset_rows", *GRIDS, "residual", "noise")),
    *(Entry(method, 5) for method in ("drop", "fedrecovery", "ascent", "fedosd")),
)
OURS = tuple(map(Entry, ("retrain", "drop", "residual")))


class Setting(NamedTuple):
    """A federation, and what is tried on it."""

    options: dict[str, Any]
    entries: tuple[Entry, ...] = EVERY_ENTRY
    seeds: tuple[int, ...] = SEEDS


_NON_IID = {"num_clients": 10, "partition": "dirichlet:0.3"}
SETTINGS = {
    "iid": Setting({"num_clients": 10, "partition": "iid", "rounds": 50}),
    "dirichlet": Setting(_NON_IID | {"rounds": 50}),
    # Seeds 0 to 5 of this setting informed the design of `residual`, so it reports others.
    "long": Setting(_NON_IID | {"rounds": 300}, OURS, seeds=(6, 7, 8)),
    "partial": Setting(
        _NON_IID | {"num_clients": 100, "clients_per_round": 10, "rounds": 200}, OURS
    ),
    "movielens": Setting({"num_clients": 110, "num_unknown": 20, "rounds": 20}),
}

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder with mnist and ml-1m.", required=True)
_SETTINGS = flags.DEFINE_list("settings", list(SETTINGS), "Those to run; the others are reprinted.")
_METHODS = flags.DEFINE_list("methods", None, "Measure only these again, and keep the other rows.")


class Study:
    """One kind of leaver in one run, which is stored once with each kind of history."""

    def __init__(self, runs: dict[str, Path], leavers: Sequence[str]) -> None:
        self._comparisons = {kind: recording.comparison(run, leavers) for kind, run in runs.items()}
        self._usual, self._removals = self._comparisons["replay"], list[Removal]()
        self._retrained = self._usual.remove(unlearning.retrain(), RemovalConfig())
        self._num_examples = self._retrained.federation.clients.sizes.sum()
        self._goal = functools.cache(lambda rounds: self._after(self._retrained, rounds))

    def measure(self, entry: Entry, settings: Figures, later_rounds: int = 0) -> Figures:
        """An entry's figures, against a retraining that has had as many rounds."""
        name, repair = entry
        method = methods.build(name, {f"{name}_{key}": x for key, x in settings.items()})
        options = RemovalConfig(guard="ogd" if name == "residual" else None)
        comparison = self._comparisons["full" if name == "fedrecover" else "replay"]
        removal = (
            self._retrained if method.exact else comparison.remove(method, options, self._removals)
        )
        self._removals.append(removal)
        started, cost = time.perf_counter(), dict(removal.cost)
        model = self._after(removal, repair)
        cost["seconds"] += time.perf_counter() - started
        cost["example_gradients"] += repair * int(self._num_examples)
        figures = self._usual.measure(model, self._goal(repair)) | cost
        if later_rounds:
            later = self._usual.measure(self._after(removal, later_rounds), None)
            figures |= {f"later_{key}": value for key, value in later.items()}
        return figures

    def miss(self, entry: Entry, settings: Figures) -> float:
        """Missing the gap by 10 points weighs as much as 1 point of accuracy, or 0.01 of RMSE."""
        try:
            found = self.measure(entry, settings)
        except InputError:  # It diverged.
            return np.inf
        goal = self._usual.measure(self._goal(entry.repair), None)
        sign, key = (1, "rmse") if "rmse" in goal else (-1, "accuracy")
        return abs(1 - found["gap_closed"]) + 10 * max(sign * (found[key] - goal[key]), 0)

    def _after(self, removal: Removal, rounds: int) -> Trained:
        models = self._usual.train_on(removal.guard["kind"], removal, rounds)
        return [(removal.federation, removal.state), *models][-1]


def _studies(name: str, entries: Sequence[Entry], seed: int) -> Iterator[tuple[str, Study]]:
    """Trains a run, and yields a study for each kind of leaver."""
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
        runs = {}
        for history in ("replay", "full") if Entry("fedrecover") in entries else ("replay",):
            clients = Run.create(f"{folder}/{history}", history=history, **options).train()[
                "clients"
            ]
            runs[history] = Path(folder) / history
        kinds = {"backdoor": ["0"], "honest": ["1"]}
        if name == "movielens":
            kinds = {"users": clients[min(seed, len(SEEDS)) :: 11]}
        for kind, leavers in kinds.items():
            yield kind, Study(runs, leavers)


def _run_setting(name: str) -> Figures:
    entries = [
        one for one in SETTINGS[name].entries if one.method in (_METHODS.value or [one.method])
    ]
    found: Figures = {}
    rivals = [entry for entry in entries if entry.method in GRIDS]
    tuned = {
        (kind, entry): min(GRIDS[entry.method], key=functools.partial(study.miss, entry))
        for kind, study in (_studies(name, entries, TUNING_SEED) if rivals else ())
        for entry in rivals
    }
    for seed in SETTINGS[name].seeds:
        for kind, study in _studies(name, entries, seed):
            for entry in entries:
                settings = tuned.get((kind, entry), {})
                figures = study.measure(entry, settings, LATER_ROUNDS if kind == "backdoor" else 0)
                own = found.setdefault(kind, {}).setdefault(str(entry), {"settings": settings})
                for key in sorted(COLUMNS.keys() & figures.keys()):
                    own.setdefault(key, []).append(figures[key])
        logging.info("Finished %s with seed %d.", name, seed)
    return found


def _stored() -> Figures:
    return json.loads((recording.RESULTS / "leaderboard.json").read_text())


def main(_: Sequence[str]) -> None:
    for name in _SETTINGS.value:
        kept = _stored().get(name, {}) if _METHODS.value else {}
        found = {kind: kept.get(kind, {}) | rows for kind, rows in _run_setting(name).items()}
        recording.record("leaderboard", name, found)
    for name, kinds in _stored().items():
        for kind, rows in kinds.items():
            print(f"\n### {name}, {kind}\n\n{markdown(rows, kind)}")


if __name__ == "__main__":
    app.run(main)
