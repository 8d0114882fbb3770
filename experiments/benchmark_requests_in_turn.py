"""Serves many requests in one process, and counts its memory maps and compilations after each.

    python -m experiments.benchmark_requests_in_turn --workload=library --requests=1000

Each request takes one client away with the default method. The clients are ragged: they have 3 to
about 300 rows. The workloads are:

- `library`: `unlearning.forget`, on arrays.
- `run`: `Run.forget`, on the same arrays.
- `table`: `Run.forget`, on a table in which each client has a category of its own.
- `ratings`: `Run.forget`, on ratings in which each user has an item of its own.

It needs Linux's `/proc`.
"""

import logging
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from absl import app, flags

from experiments import recording
from fedjax_unlearn import federated, models, unlearning
from fedjax_unlearn.federated import programs
from fedjax_unlearn.runs import Run

_RETAINED, _ROUNDS, _COHORT, _FEATURES, _PARTS = 100, 24, 80, 6, 10
_TRAINING: dict[str, Any] = {"batch_size": 32, "clients_per_round": _COHORT}


def _rows(num_requests: int) -> pd.DataFrame:
    """The rows of the clients `0`, `1` and so on, of whom the first so many will leave."""
    rng = np.random.default_rng(0)
    sizes = 3 + rng.lognormal(2, 1.2, num_requests + _RETAINED).clip(max=300).astype(int)
    x = rng.normal(size=(sizes.sum(), _FEATURES)).astype(np.float32)
    owners = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    return pd.DataFrame(x).add_prefix("x").assign(y=50 + 9 * (x[:, 0] - x[:, 1]), client=owners)


def _arrays(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return rows.filter(like="x").to_numpy(), (rows.y > 50).to_numpy(np.int32)


def _library(rows: pd.DataFrame, folder: Path) -> Iterator[str]:
    model = models.as_model(
        models.MLP(2, (8,)), models.ModelSpec((_FEATURES,), 2, "classification")
    )
    examples = {name: _arrays(own) for name, own in rows.groupby("client")}
    federation = federated.Federation(model, examples, client_optimizer=optax.sgd(0.1), **_TRAINING)
    state, history = federation.train(federation.init(seed=0), _ROUNDS)
    for name in rows.client.unique():
        removal = unlearning.forget(federation, state, history, [name])
        federation, state, history = removal.federation, removal.state, removal.history
        yield removal.method.name


def _stored(rows: pd.DataFrame, folder: Path, dataset: Path, **options: Any) -> Iterator[str]:
    run = Run.create(folder / "run", dataset=dataset, eval_every=0, **_TRAINING, **options)
    run.train(_ROUNDS)
    for name in rows.client.unique():
        yield run.forget([name])["method"]


def _run(rows: pd.DataFrame, folder: Path) -> Iterator[str]:
    x, y = _arrays(rows)
    np.savez(folder / "data.npz", x=x, y=y, client=rows.client.to_numpy(str))
    return _stored(rows, folder, folder / "data.npz", hidden=(8,))


def _table(rows: pd.DataFrame, folder: Path) -> Iterator[str]:
    rows.assign(town="town " + rows.client).to_csv(folder / "data.csv", index=False)
    columns = {"label_column": "y", "client_column": "client", "category_columns": ["town"]}
    return _stored(rows, folder, folder / "data.csv", hidden=(8,), **columns)


def _ratings(rows: pd.DataFrame, folder: Path) -> Iterator[str]:
    turn = rows.groupby("client").cumcount()
    items = ("own " + rows.client).where(turn == 0, "common " + turn.astype(str))
    stars = (rows.y / 17).round().clip(1, 5)
    table = pd.DataFrame({"user": rows.client, "item": items, "rating": stars})
    table.to_csv(folder / "data.csv", index=False)
    return _stored(rows, folder, folder / "data.csv", model="recommender")


WORKLOADS: dict[str, Callable[[pd.DataFrame, Path], Iterator[str]]] = {
    "library": _library,
    "run": _run,
    "table": _table,
    "ratings": _ratings,
}


def measure(workload: str, num_requests: int, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields for each request its method, its compilations, and the process's size after it."""
    events: Counter[str] = Counter()

    def count(event: str, duration_secs: float, **_: Any) -> None:
        events[event] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    requests = WORKLOADS[workload](_rows(num_requests), folder)
    try:
        for _ in range(num_requests):
            started, method = time.perf_counter(), next(requests)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            yield {
                "method": method,
                "seconds": time.perf_counter() - started,
                "compilations": events.pop("/jax/core/compile/backend_compile_duration", 0),
                "maps": programs.count_maps(),
                "megabytes": pages * resource.getpagesize() // 2**20,
            }
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def main(_: Sequence[str]) -> None:
    logging.getLogger("fedjax_unlearn").setLevel(logging.ERROR)
    workload, num_requests = flags.FLAGS.workload, flags.FLAGS.requests
    with tempfile.TemporaryDirectory() as folder:
        found = pd.DataFrame(measure(workload, num_requests, Path(folder)))
    tenths = found.groupby(found.index * _PARTS // num_requests)
    figures = {
        "requests": num_requests,
        "methods": found.method.value_counts().to_dict(),
        "seconds": found.seconds.sum(),
        "compilations_by_tenth": tenths.compilations.sum().tolist(),
        "most_maps_by_tenth": tenths.maps.max().tolist(),
        "most_megabytes_by_tenth": tenths.megabytes.max().tolist(),
    }
    recording.record("requests_in_turn", workload, figures)


if __name__ == "__main__":
    flags.DEFINE_enum("workload", "library", list(WORKLOADS), "What the requests are made of.")
    flags.DEFINE_integer("requests", 1000, "How many clients leave, one at a time.", _PARTS)
    app.run(main)
