"""Small data sets and runs that many tests share."""

import hashlib

import jax
import numpy as np
import optax

from fedjax_unlearn import federated
from fedjax_unlearn._internal import trees
from fedjax_unlearn.runs import Run

# One model and one shape for most tests, so that they share their compiled functions.
SMALL = {"hidden": (16,), "batch_size": 8, "client_lr": 0.1, "eval_every": 0}


def rows_of(client, regression=False):
    """A client's rows, which depend on its id alone."""
    rng = np.random.default_rng(list(client.encode()))
    y = rng.permutation(np.arange(rng.integers(17, 22)) % 3)
    x = np.float32(rng.normal(size=(len(y), 6)) + 2 * np.eye(6)[y])
    return x, x[:, 0] - x[:, 1] if regression else y


def save_clients(path, clients, regression=False, changed=None):
    """Writes an `.npz` file of these clients. `changed` gives some of them other rows."""
    rows = {name: rows_of(name, regression) for name in clients} | (changed or {})
    x, y = map(np.concatenate, zip(*rows.values(), strict=True))
    client = np.repeat(list(rows), [len(own) for _, own in rows.values()])
    np.savez(path, x=x, y=y, client=client)
    return path


def save_ratings(folder, users):
    """Writes a folder in the layout of MovieLens 1M. Only user 1 has seen movie 99."""
    folder.mkdir(exist_ok=True)
    movies = [f"{i}::Film {'AB'[i % 2]} {i} (1990)::Drama|Comedy" for i in range(1, 13)]
    (folder / "movies.dat").write_text("\n".join([*movies, "99::Rare Gem (2000)::Western\n"]))
    (folder / "users.dat").write_text("".join(f"{u}::{'FM'[u % 2]}::25::{u}::0\n" for u in users))
    lines = []
    for user in users:
        rng = np.random.default_rng(user)
        seen = [*rng.choice(np.arange(1, 13), 8, replace=False), *[99] * (user == 1)]
        lines += [f"{user}::{item}::{rng.integers(1, 6)}::0\n" for item in seen]
    (folder / "ratings.dat").write_text("".join(lines))
    return folder


def train(workdir, dataset, rounds=6, **options):
    run = Run.create(workdir, dataset=dataset, **SMALL | options)
    run.train(rounds)
    return run


def assert_same_model(one, other):
    """Bit for bit, for runs or what they export."""
    one, other = (x.export() if isinstance(x, Run) else x for x in (one, other))
    assert {k: v.tobytes() for k, v in one.items()} == {k: v.tobytes() for k, v in other.items()}


def contents(folder):
    """A hash of each file of a run."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "run.lock"]
    return {path.relative_to(folder): hashlib.md5(path.read_bytes()).digest() for path in files}


LINE = federated.Model(
    lambda key: 0.3 * jax.random.normal(key, (7,)),
    lambda w, x: x @ w[:6] + w[6],
    federated.squared_error,
)
SGD = optax.sgd(0.1)


def line_federation(clients, model=LINE, **keywords):
    """Least squares with full batches, on clients by id or on `{id: (x, y)}`."""
    if not isinstance(clients, dict):
        clients = {name: rows_of(name, regression=True) for name in clients}
    return federated.Federation(
        model, clients, **{"client_optimizer": SGD, "batch_size": 32} | keywords
    )


def trained(federation, rounds, history="replay"):
    """The first three arguments of `forget`."""
    return federation, *federation.train(federation.init(0), rounds, federated.History(history))


def distance_ratio(ours, nothing, retrained):
    """Between the parameters of three states."""
    ours, nothing, goal = (trees.ravel(one.params) for one in (ours, nothing, retrained))
    return np.linalg.norm(ours - goal) / np.linalg.norm(nothing - goal)
