"""The leaderboard's settings: for each seed a federation in memory, and who leaves it."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import models
from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.progress import silent
from fedjax_unlearn.data import images, partitions
from fedjax_unlearn.data.dataset import Dataset, Examples
from fedjax_unlearn.data.noise import Backdoor
from fedjax_unlearn.federated import Federation, Model
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.store import Store

TUNING_SEEDS, SEEDS = (200, 201), (20, 21, 22, 23, 24)

_MODEL = models.as_model(models.MLP(10, (64,)), models.ModelSpec((14, 14, 1), 10, "classification"))
_LENET = models.as_model(models.LeNet(10), models.ModelSpec((28, 28, 1), 10, "classification"))
_TRAINING = {"client_optimizer": optax.sgd(0.1), "batch_size": 20}
_LENET_TESTS = 1000
_BACKDOOR = Backdoor(label=0, fraction=0.5)


class Case(NamedTuple):
    """One seed of a setting.

    Attributes:
        federation: Everyone, before any request.
        requests: The leavers of each request.
        non_members: The leavers' held-out examples, which no model trains on.
        test: The examples for accuracy or RMSE.
        probes: Test examples with the trigger, if the leavers planted a backdoor.
    """

    federation: Federation
    requests: list[list[str]]
    non_members: Examples
    test: Examples
    probes: Examples | None = None


class Setting(NamedTuple):
    """A kind of federation.

    Attributes:
        title: Its name in the tables and the plot.
        case_fn: `(data_dir, seed) -> case`.
        rounds: How long it trains before the first request.
        backdoor: Whether its leavers plant one.
        tables: Whether its model has embedding tables.
        tuned_on: Another setting, whose tuning it takes over.
    """

    title: str
    case_fn: Callable[[Path, int], Case]
    rounds: int
    backdoor: bool = False
    tables: bool = False
    tuned_on: str | None = None


def _leavers(ids: Iterable[str], count: int, seed: int) -> list[str]:
    """No two seeds have a leaver in common."""
    turn = (*TUNING_SEEDS, *SEEDS).index(seed)
    return hashing.lowest(ids, count * (turn + 1), "leaderboard")[count * turn :]


@functools.cache
def _mnist(folder: Path, is_whole: bool = False) -> Dataset:
    """MNIST by writer: whole images, or with each 2 × 2 block of pixels averaged."""
    with tempfile.TemporaryDirectory() as both:
        for path in (*(folder / "mnist").iterdir(), *(folder / "qmnist").iterdir()):
            (Path(both) / path.name).symlink_to(path.absolute())
        mnist = images.read_mnist_writers(Path(both))
    assert mnist.test is not None
    if is_whole:
        return Dataset(mnist.train, mnist.owners, mnist.test.take(slice(_LENET_TESTS)))
    train, test = (
        Examples(x.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)), y)
        for x, y in (mnist.train, mnist.test)
    )
    return Dataset(train, mnist.owners, test)


def _case(
    mnist: Dataset,
    owners: Mapping[str, np.ndarray],
    requests: list[list[str]],
    backdoor: bool = False,
    model: Model = _MODEL,
    **keywords: Any,
) -> Case:
    """Each client holds every third of its images out."""
    examples, held_out = {}, []
    for name, rows in owners.items():
        own, leaves = mnist.train.take(rows), any(name in request for request in requests)
        if backdoor and leaves:
            own = _BACKDOOR.plant(own, hashing.random_words(len(rows), "backdoor", name))
        is_held = hashing.permutation(len(rows), "held out", name) % 3 == 2
        examples[name] = own.take(np.flatnonzero(~is_held))
        held_out += [own.take(np.flatnonzero(is_held))] * leaves
    assert mnist.test is not None
    return Case(
        Federation(model, examples, **_TRAINING, **keywords),
        requests,
        jax.tree.map(lambda *parts: np.concatenate(parts), *held_out),
        mnist.test,
        _BACKDOOR.probes(mnist.test) if backdoor else None,
    )


def _synthetic(
    scheme: str, num_clients: int, size: int, num_requests: int = 1, **keywords: Any
) -> Callable[[Path, int], Case]:
    """Clients that train on `size` images on average, of which one leaves in each request."""

    def case(folder: Path, seed: int) -> Case:
        mnist = _mnist(folder, is_whole="model" in keywords)
        drawn = hashing.permutation(60_000, "leaderboard", seed)[: num_clients * size * 3 // 2]
        shares = partitions.partition(scheme, mnist.train.labels[drawn], num_clients, seed)
        requests = [[name] for name in _leavers(shares, num_requests, seed)]
        return _case(mnist, {name: drawn[at] for name, at in shares.items()}, requests, **keywords)

    return case


def _writers(folder: Path, seed: int) -> Case:
    mnist = _mnist(folder)
    assert mnist.owners is not None
    return _case(mnist, mnist.owners, [_leavers(mnist.owners, 3, seed)], clients_per_round=50)


@functools.cache
def _users(folder: Path) -> Any:
    """One sample of users for all seeds, since another vocabulary is another model to compile."""
    options: dict[str, Any] = {"num_clients": 50, "num_unknown": 0, "clients_per_round": 10}
    with tempfile.TemporaryDirectory() as workdir:
        Run.create(workdir, dataset="movielens-1m", data_dir=folder / "ml-1m", seed=20, **options)
        members = Session(Store(Path(workdir)), silent, {}, {}).members
        clients = members.clients
    rows = {name: clients.rows_of(np.array([at])) for at, name in enumerate(members.ids)}
    examples = {name: clients.read(own) for name, own in rows.items()}
    return members, Federation(members.model, examples, **members.federation.recipe._asdict())


def _movielens(folder: Path, seed: int) -> Case:
    members, federation = _users(folder)
    leavers = _leavers(federation.ids, 3, seed)
    theirs, others = (
        members.population.held_out("test", ids, members.encoder)
        for ids in (leavers, sorted(set(federation.ids) - set(leavers)))
    )
    return Case(federation, [leavers], theirs, others)


_NON_IID = "dirichlet:0.3"
SETTINGS = {
    "silos": Setting("Ten silos", _synthetic("dirichlet:0.5", 10, 120, model=_LENET), 50),
    "silos_backdoor": Setting(
        "Ten silos, backdoor",
        _synthetic("dirichlet:0.5", 10, 120, model=_LENET, backdoor=True),
        50,
        backdoor=True,
    ),
    "backdoor": Setting(
        "Backdoor",
        _synthetic(_NON_IID, 30, 200, backdoor=True),
        50,
        backdoor=True,
    ),
    "non_iid": Setting("Non-IID", _synthetic(_NON_IID, 30, 200), 50),
    "sequence": Setting(
        "Four requests", _synthetic(_NON_IID, 30, 200, num_requests=4), 50, tuned_on="non_iid"
    ),
    "partial": Setting("Partial", _synthetic(_NON_IID, 100, 200, clients_per_round=10), 150),
    "writers": Setting("Writers", _writers, 60),
    "long": Setting("Long", _synthetic(_NON_IID, 30, 100), 200),
    "movielens": Setting("MovieLens", _movielens, 40, tables=True),
}
