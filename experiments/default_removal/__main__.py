"""How near `forget` with no options comes to retraining, for one request and for many.

    python -m experiments.default_removal --data_dir=FOLDER

The folder holds `mnist`, `adult`, `bank-marketing` and `ml-1m`. The defaults were chosen on MNIST
and Adult with other seeds. Each part is recorded as it ends, and `--parts=` only prints and plots
what is recorded.
"""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from experiments.default_removal import report
from experiments.default_removal.trials import Figures, Trial, of_removal, train
from fedjax_unlearn import data, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.evaluation.scoreboard import perturbed
from fedjax_unlearn.federated import Federation
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_PARTS = flags.DEFINE_list("parts", None, "What to measure again; all if not given.")
_IMAGES = flags.DEFINE_string("images", "docs/images", "The folder for the plots.")

ROUNDS, LATER_ROUNDS = 50, 20


def _mnist(*args: Any, **keywords: Any) -> Trial:
    return Trial.on_mnist(Path(_DATA_DIR.value) / "mnist", *args, **keywords)


def _leavers(trial: Trial, count: int, seed: int) -> list[str]:
    return hashing.lowest(trial.federation.ids, count, "leavers", seed)


def _gradients(federation: Federation, seed: int, rounds: int) -> float:
    """Those of a retraining from round 0."""
    sizes = federation.clients.sizes
    return float(sum(sizes[cohort].sum() for cohort in federation.cohorts(seed, range(rounds))))


def _single(
    trial: Trial, seed: int, requests: Sequence[Any], rounds: int = ROUNDS
) -> Iterator[Figures]:
    """Each request alone, straight after training and some rounds later."""
    state, history = trial.federation.train(trial.federation.init(seed), rounds)
    for leavers in requests:
        removal = unlearning.forget(trial.federation, state, history, leavers)
        retained, start = removal.federation, removal.federation.init(seed)
        states = removal.state, state, train(retained, start, rounds)
        later = trial.measure(leavers, *(train(retained, one, LATER_ROUNDS) for one in states))
        floor = trial.measure(leavers, train(retained, perturbed(start), rounds), *states[1:])
        yield (
            trial.measure(leavers, *states)
            | of_removal(removal, _gradients(retained, seed, rounds))
            | {"later": later["distance_ratio"], "floor": floor["distance_ratio"]}
        )


def honest(optimizers: str) -> list[Figures]:
    """One of 60 MNIST clients: three leavers for each of two seeds."""
    trials = ((_mnist(seed, 60, 200, optimizers), seed) for seed in (0, 1))
    return [one for trial, seed in trials for one in _single(trial, seed, _leavers(trial, 3, seed))]


def adult(optimizers: str) -> list[Figures]:
    """One of 60 clients of a table."""
    trial = Trial.on_adult(Path(_DATA_DIR.value) / "adult", 9, optimizers)
    return list(_single(trial, 9, _leavers(trial, 3, 9)))


def sampled() -> list[Figures]:
    """One, three and six at once of 200 clients, of which 50 train in each round."""
    trial = _mnist(3, 200, 100, clients_per_round=50)
    ids = _leavers(trial, 10, 3)
    return list(_single(trial, 3, [ids[:1], ids[1:4], ids[4:]], 80))


def rows() -> list[Figures]:
    """Half of a client's examples, under momentum on the server."""
    trial = _mnist(4, 60, 200, "server_momentum")
    return list(_single(trial, 4, [{name: slice(0, None, 2)} for name in _leavers(trial, 3, 4)]))


def _sequence(
    trial: Trial, seed: int, count: int, between: int, every: int, ways: dict[str, dict[str, Any]]
) -> dict[str, list[Figures]]:
    """Requests with rounds after each, in several ways, measured on all the leavers so far."""
    retained, leavers = trial.federation, _leavers(trial, count, seed)
    nothing, history = retained.train(retained.init(seed), ROUNDS)
    now = dict.fromkeys(ways, (retained, nothing, history))
    found: dict[str, list[Figures]] = {name: [] for name in ways}
    for number, leaver in enumerate(leavers, 1):
        retained = retained.without([leaver])
        whole = _gradients(retained, seed, int(nothing.round))
        nothing = train(retained, nothing, between)
        goal = number % every == 0 and train(retained, retained.init(seed), int(nothing.round))
        for name, options in ways.items():
            removal = unlearning.forget(*now[name], [leaver], **options)
            state, history = removal.federation.train(removal.state, between, removal.history)
            now[name] = removal.federation, state, history
            measured = trial.measure(leavers[:number], state, nothing, goal) if goal else {}
            found[name].append(of_removal(removal, whole) | measured)
    return found


def eight() -> dict[str, list[Figures]]:
    """Eight of 30 clients, ten rounds apart, with and without a guard."""
    ways: dict[str, dict[str, Any]] = {"default": {}, "with the ogd guard": {"guard": "ogd"}}
    return _sequence(_mnist(5, 30, 300), 5, count=8, between=10, every=4, ways=ways)


def fifty() -> dict[str, list[Figures]]:
    """Fifty of 300 clients, of which 100 train in each round, two rounds apart."""
    trial = _mnist(6, 300, 60, clients_per_round=100)
    return _sequence(trial, 6, count=50, between=2, every=5, ways={"default": {}})


def _stored(leavers: Callable[[list[str]], list[str]], *others: str, **options: Any) -> Figures:
    """A stored run's default removal, with the main measures of it and of other methods."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(folder, eval_every=0, **options)
        found = run.compare(leavers(run.train()["clients"]), ["retrain", "auto", *others])[
            "results"
        ]
    goal, ours = found[1:3]
    keys = ("gap_closed", "distance_ratio", "accuracy", "rmse", "backdoor_success")
    measures = {
        one["method"]: {k: one["metrics"][k] for k in keys if k in one["metrics"]} for one in found
    }
    cost = np.divide(*(one["cost"]["example_gradients"] for one in (ours, goal)))
    own = {"method": ours["ran"], "cost": cost, "estimated_error": ours["estimated_error"]}
    return measures.pop("auto") | own | {"others": measures}


def bank() -> list[Figures]:
    """Bank marketing, with jobs as clients."""
    (path,) = (Path(_DATA_DIR.value) / "bank-marketing").glob("*.csv")
    columns = {"label_column": "y", "client_column": "job"}
    return [_stored(lambda ids: ["retired"], dataset=path, hidden=[32], rounds=30, **columns)]


def _images(count: int) -> dict[str, Any]:
    mnist = data.read_mnist(Path(_DATA_DIR.value) / "mnist")
    assert mnist.test is not None
    x, y = mnist.train.take(slice(count))
    return {"x": x, "y": y, "x_test": mnist.test.inputs, "y_test": mnist.test.labels}


def compact() -> list[dict[str, Figures]]:
    """The same requests with a whole history and a compact one, with and without server Adam."""
    options = {"dataset": _images(12_000), "num_clients": 60, "partition": "dirichlet:0.3"}
    return [
        {
            form: _stored(
                lambda ids: ["0"],
                compress_history=form == "compact",
                rounds=ROUNDS,
                seed=seed,
                **options | server,
            )
            for form in ("whole", "compact")
        }
        for server in ({}, {"server_optimizer": "adam", "server_lr": 0.003})
        for seed in (10, 11, 12)
    ]


def backdoor() -> list[Figures]:
    """One of 30 MNIST clients has planted a backdoor."""
    options = {"dataset": _images(9000), "num_clients": 30, "backdoor_clients": ["0"], "rounds": 80}
    return [
        _stored(lambda ids: ["0"], "residual", partition=partition, seed=seed, **options)
        for seed, partition in ((7, "iid"), (8, "dirichlet:0.3"))
    ]


def movielens() -> list[Figures]:
    """Twenty of 520 users of MovieLens 1M, as in the study."""
    source = {"dataset": "movielens-1m", "data_dir": Path(_DATA_DIR.value) / "ml-1m"}
    return [_stored(lambda ids: hashing.lowest(ids, 20, "leavers", 0), **source)]


PARTS: dict[str, Callable[[], Any]] = {
    **{name: functools.partial(honest, name) for name in ("fedavg", "server_adam", "client_adam")},
    "scheduled": functools.partial(honest, "scheduled"),
    **{f"adult_{name}": functools.partial(adult, name) for name in ("fedavg", "server_adam")},
    **{part.__name__: part for part in (sampled, rows, eight, fifty, bank, backdoor, movielens)},
    "compact": compact,
}


def main(_: Sequence[str]) -> None:
    for name in PARTS if _PARTS.value is None else _PARTS.value:
        recording.record("default_removal", name, PARTS[name]())
    recorded = json.loads((recording.RESULTS / "default_removal.json").read_text())
    print(report.markdown(recorded))
    report.plot(recorded).savefig(Path(_IMAGES.value) / "default-removal.png", dpi=100)


if __name__ == "__main__":
    app.run(main)
