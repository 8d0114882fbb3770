"""Federations of non-IID clients in memory, and how near a removal comes to retraining."""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax

from fedjax_unlearn import data, federated, models, unlearning
from fedjax_unlearn._internal.progress import silent
from fedjax_unlearn.data import partitions
from fedjax_unlearn.evaluation import groups
from fedjax_unlearn.evaluation.scoreboard import Scoreboard
from fedjax_unlearn.federated import Federation, ServerState
from fedjax_unlearn.federated.optimizers import over_rounds
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning.forget_set import Leavers, split

Figures = dict[str, Any]

MODEL = models.as_model(
    models.MLP(10, (100, 100)), models.ModelSpec((28, 28, 1), 10, "classification")
)
_SGD = optax.sgd(0.05)
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "fedavg": {"client_optimizer": _SGD},
    "server_adam": {"client_optimizer": _SGD, "server_optimizer": optax.adam(0.003)},
    "client_adam": {"client_optimizer": optax.adam(0.001)},
    "server_momentum": {"client_optimizer": _SGD, "server_optimizer": optax.sgd(0.5, 0.8)},
    "heavy_momentum": {"client_optimizer": _SGD, "server_optimizer": optax.sgd(1.0, 0.9)},
    "scheduled": {
        "client_optimizer": optax.sgd(0.1),
        "client_lr_schedule": over_rounds("cosine", 5, 70),
        "clip_norm": 0.3,
    },
}
_read_mnist = functools.cache(data.read_mnist)


class Trial(NamedTuple):
    """A federation, with the test images."""

    federation: Federation
    held_out: Any

    @classmethod
    def on_mnist(
        cls,
        folder: Path,
        seed: int,
        num_clients: int,
        size: int,
        optimizers: str = "fedavg",
        **keywords: Any,
    ) -> "Trial":
        """Clients of `size` images on average, whose classes are Dirichlet with α = 0.3."""
        mnist = _read_mnist(folder)
        x, y = mnist.train.take(
            np.random.default_rng(seed).permutation(60_000)[: num_clients * size]
        )
        owners = partitions.partition("dirichlet:0.3", y, num_clients, seed)
        examples = {name: (x[rows], y[rows]) for name, rows in owners.items()}
        keywords |= OPTIMIZERS[optimizers]
        return cls(Federation(MODEL, examples, batch_size=20, **keywords), mnist.test)

    @classmethod
    def on_adult(
        cls, folder: Path, seed: int, optimizers: str = "fedavg", num_clients: int = 60
    ) -> "Trial":
        """The Adult table as clients whose classes are Dirichlet with α = 0.3."""
        return cls.on_table(seed, optimizers, num_clients, dataset="adult", data_dir=folder)

    @classmethod
    def on_table(cls, seed: int, optimizers: str, num_clients: int, **options: Any) -> "Trial":
        """Likewise any table that these options of `train` name."""
        with tempfile.TemporaryDirectory() as workdir:
            options |= {"num_clients": num_clients, "num_unknown": 0, "partition": "dirichlet:0.3"}
            Run.create(workdir, seed=seed, **options)
            members = Session(Store(Path(workdir)), silent, {}, {}).members
            clients = members.clients
        examples = {
            c: clients.read(clients.rows_of(np.array([n]))) for n, c in enumerate(members.ids)
        }
        held_out = members.population.held_out("test", members.ids, members.encoder)
        return cls(
            Federation(members.model, examples, batch_size=20, **OPTIMIZERS[optimizers]), held_out
        )

    def measure(self, leavers: Leavers, *states: ServerState) -> Figures:
        """Of a model, doing nothing and retraining: how near the first is to the last."""
        board = Scoreboard(
            groups.of_forget_set(split(self.federation, leavers), held_out=self.held_out)
        )
        model, nothing, retrained = ((self.federation, state) for state in states)
        found = board.closeness(model, nothing, retrained)
        accuracy = [board.metrics(one, ["held_out"])["accuracy"] for one in (model, retrained)]
        return {key: found[key] for key in ("gap_closed", "distance_ratio")} | dict(
            zip(("accuracy", "retrained_accuracy"), accuracy, strict=True)
        )


def train(federation: Federation, state: ServerState, rounds: int) -> ServerState:
    """So many more rounds, with no history."""
    now = int(state.round)
    return federation.train(state, rounds, federated.History("none", now, now))[0]


def of_removal(removal: unlearning.Removal, retraining: float) -> Figures:
    """What ran, its own estimate, and its share of a retraining's gradients."""
    return {
        "method": removal.method.name,
        "witnesses": removal.method.settings.get("coupled_witnesses"),
        "estimated_error": removal.estimated_error,
        "cost": removal.cost["example_gradients"] / retraining,
    }
