"""Removals among a few clients, whose rows are gone: `secant`, and what the default makes of it.

    python -m experiments.silos --data_dir=FOLDER

The folder holds `mnist`, `adult` and `bank-marketing`. `secant` was tuned on the first two, with
other seeds. Each part is recorded as it ends, and `--parts=` only prints and plots those.
"""

import collections
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from experiments import recording
from experiments.default_removal.trials import Figures, Trial, train
from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.evaluation.scoreboard import perturbed
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_PARTS = flags.DEFINE_list("parts", None, "What to measure again; all if not given.")
_IMAGES = flags.DEFINE_string("images", "docs/images", "The folder for the plot.")


def _mnist(seed: int, optimizers: str = "fedavg", count: int = 10, **keywords: Any) -> Trial:
    size = 200 if count < 20 else 100
    return Trial.on_mnist(
        Path(_DATA_DIR.value) / "mnist", seed, count, size, optimizers, **keywords
    )


def _adult(seed: int) -> Trial:
    return Trial.on_adult(Path(_DATA_DIR.value) / "adult", seed, num_clients=10)


def _bank(seed: int) -> Trial:
    (path,) = (Path(_DATA_DIR.value) / "bank-marketing").glob("*.csv")
    return Trial.on_table(seed, "fedavg", 10, dataset=path, label_column="y", test_fraction=0.2)


def _singly(
    trial_fn: Callable[[int], Trial], rounds: int, seeds: Sequence[int], count: int, each: int = 1
) -> list[Figures]:
    """For each seed, `count` requests of `each` leavers, every one on the same trained model."""
    found = []
    for seed in seeds:
        trial = trial_fn(seed)
        state, history = trial.federation.train(trial.federation.init(seed), rounds)
        ids = hashing.lowest(trial.federation.ids, count * each, "leavers", seed)
        for leavers in (ids[at::count] for at in range(count)):
            retained = trial.federation.without(leavers)
            start = retained.init(seed)
            baselines = state, train(retained, start, rounds)
            floor = trial.measure(leavers, train(retained, perturbed(start), rounds), *baselines)
            default = ours = unlearning.forget(retained, state, history, leavers)
            if "estimated error was" in (default.why or "") or default.method.name != "secant":
                ours = unlearning.forget(retained, state, history, leavers, "secant")
            ratio = trial.measure(leavers, default.state, *baselines)["distance_ratio"]
            found.append(
                trial.measure(leavers, ours.state, *baselines)
                | {"floor": floor["distance_ratio"], "estimated_error": ours.estimated_error}
                | {"rounds": ours.cost["rounds"] / rounds, "default": default.method.name}
                | {"default_ratio": ratio, "default_rounds": default.cost["rounds"] / rounds}
            )
    return found


def _in_turn(seed: int) -> list[Figures]:
    """Four of twelve clients of a stored run leave, with a purge and ten rounds after each."""
    federation = _mnist(seed, count=12).federation
    clients, leavers = federation.clients, hashing.lowest(federation.ids, 4, "leavers", seed)
    examples = {
        c: clients.read(clients.rows_of(np.array([n]))) for n, c in enumerate(federation.ids)
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder, found = Path(temporary), []
        (folder / "data").mkdir()
        for name, (x, y) in examples.items():
            np.savez(folder / "data" / f"{name}.npz", x=x, y=y)
        options: dict[str, Any] = {"dataset": folder / "data", "seed": seed, "eval_every": 0}
        ours = Run.create(folder / "ours", **options)
        ours.train(100)
        nothing = Run.open(shutil.copytree(folder / "ours", folder / "nothing"))
        for number, leaver in enumerate(leavers, 1):
            (folder / "data" / f"{leaver}.npz").unlink()
            entry, rounds = ours.forget([leaver]), 100 + 10 * number
            ours.purge(keep_history=True)
            nothing.forget([leaver], "drop")
            goal = Run.create(folder / f"goal-{number}", **options)
            x = np.concatenate([examples[name][0] for name in leavers[:number]])
            for run in (ours, nothing, goal):
                run.train(rounds)
            own, unmoved, exact = (run.predict(x) for run in (ours, nothing, goal))
            ratio = float(np.linalg.norm(own - exact) / np.linalg.norm(unmoved - exact))
            found.append(
                {
                    "distance_ratio": ratio,
                    "method": entry["method"],
                    "rounds": entry["cost"]["rounds"],
                }
            )
    return found


def _with(optimizers: str, **keywords: Any) -> Callable[[int], Trial]:
    return functools.partial(_mnist, optimizers=optimizers, **keywords)


SETTINGS: dict[str, Callable[[], list[Figures]]] = {
    "FedAvg, 100 rounds": lambda: _singly(_mnist, 100, (300, 301, 302), 3),
    "FedAvg, 500 rounds": lambda: _singly(_mnist, 500, (303,), 3),
    "Server momentum, 200 rounds": lambda: _singly(_with("heavy_momentum"), 200, (304, 305), 2),
    "Server Adam, 200 rounds": lambda: _singly(_with("server_adam"), 200, (306, 307), 2),
    "Client Adam, 100 rounds": lambda: _singly(_with("client_adam"), 100, (308,), 4),
    "Two leavers, 100 rounds": lambda: _singly(_mnist, 100, (309,), 4, each=2),
    "10 of 50 a round, 100 rounds": lambda: _singly(
        _with("fedavg", count=50, clients_per_round=10), 100, (310, 311), 3
    ),
    "Adult, 60 rounds": lambda: _singly(_adult, 60, (312, 313), 3),
    "Bank marketing, 100 rounds": lambda: _singly(_bank, 100, (317, 318), 3),
    "Median, 100 rounds": lambda: _singly(
        _with("fedavg", aggregator=federated.median()), 100, (316,), 4
    ),
}
PARTS: dict[str, Callable[[], Any]] = SETTINGS | {
    "in_turn": lambda: [_in_turn(seed) for seed in (314, 315)]  # type: ignore[dict-item]
}
_COLUMNS = {
    "gap_closed": ("Gap closed", "{:.0%}"),
    "distance_ratio": ("Distance ratio", "{:.2f}"),
    "floor": ("Floor", "{:.2f}"),
    "rounds": ("Rounds", "{:.0%}"),
}


def markdown(recorded: dict[str, Any]) -> str:
    """For each setting, the range of each of `secant`'s measures, and what the default ran."""
    lines = [["Setting", *(title for title, _ in _COLUMNS.values()), "The default"], ["---"] * 6]
    for name in filter(recorded.__contains__, SETTINGS):
        cells = []
        for key, (_, form) in _COLUMNS.items():
            values = [one[key] for one in recorded[name]]
            cells.append(" to ".join(dict.fromkeys(map(form.format, (min(values), max(values))))))
        ran = collections.Counter(one["default"] for one in recorded[name])
        lines.append([name, *cells, ", ".join(f"{n} `{method}`" for method, n in ran.items())])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(recorded: dict[str, Any]) -> Figure:
    """Each removal's own estimate against its distance above the floor."""
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(filter(recorded.__contains__, SETTINGS), "os^>vDPX<*", strict=False):
        estimates = [one["estimated_error"] for one in recorded[name]]
        errors = [one["distance_ratio"] - one["floor"] for one in recorded[name]]
        axes.scatter(estimates, np.maximum(errors, 0.01), label=name, marker=marker, alpha=0.8)
    axes.plot([0.01, 3], [0.01, 3], color="0.7", linewidth=1, label="An estimate that is right")
    axes.axvline(0.75, color="0.4", linestyle=":", label="The default's tolerance")
    axes.set(xscale="log", yscale="log", xlabel="estimated_error")
    axes.set_ylabel("Distance ratio above the floor, at least 0.01")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=8, loc="outside right upper")
    return figure


def main(_: Sequence[str]) -> None:
    for name in PARTS:
        if _PARTS.value is None or any(name.startswith(part) for part in _PARTS.value):
            recording.record("silos", name, PARTS[name]())
    recorded = json.loads((recording.RESULTS / "silos.json").read_text())
    print(markdown(recorded))
    plot(recorded).savefig(Path(_IMAGES.value) / "silos.png", dpi=100)


if __name__ == "__main__":
    app.run(main)
