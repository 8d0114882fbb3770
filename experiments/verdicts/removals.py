"""Leavers of real runs, each removed in five ways whose truth is known."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import data, unlearning
from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn._internal.progress import silent
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.audit import metrics
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained, perturbed
from fedjax_unlearn.federated.federation import train_until
from fedjax_unlearn.runs import Run, requests
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning.forget import remove

SETTINGS = ("adult", "mnist", "mnist-writers", "movielens-100k")
_NON_IID = {"num_clients": 60, "num_unknown": 0, "partition": "dirichlet:0.3"}


class Case(NamedTuple):
    """One leaver, with the outputs of each removal, and of the shaken retraining, by group."""

    kind: str
    client: str
    size: int
    ran: str
    outputs: dict[str, dict[str, Outputs]]


def cases(setting: str, folder: Path, seed: int) -> Iterator[Case]:
    """A run's largest and smallest client, one at random, and its backdoor's planter if any."""
    with tempfile.TemporaryDirectory() as root:
        options = _options(setting, folder, Path(root))
        options |= {"seed": seed, "test_fraction": 0.2, "eval_every": 0}
        workdir = Path(root) / "sizes"
        Run.create(workdir, **options)
        members = Session(Store(workdir), silent, {}, {}).federation
        sizes = dict(zip(members.ids, members.clients.sizes.tolist(), strict=False))
        *between, largest = sorted(filter(sizes.get, sizes), key=sizes.__getitem__)
        leavers = {"largest": largest, "smallest": between.pop(0)}
        leavers["ordinary"], other = hashing.lowest(between, 2, "leavers", seed)
        if task_of(members.clients.labels).has_classes:
            leavers["backdoor"] = between[-1]
            options["backdoor_clients"] = [between[-1]]
        else:
            leavers["another"] = other
        workdir = Path(root) / "run"
        Run.create(workdir, **options).train()
        run = Session(Store(workdir), silent, {}, {})
        for kind, client in leavers.items():
            yield Case(kind, client, sizes[client], *_removals(run, client))


def _options(setting: str, folder: Path, scratch: Path) -> dict[str, Any]:
    if setting == "adult":
        return {"dataset": setting, "data_dir": folder / setting, "rounds": 40} | _NON_IID
    if setting == "mnist":
        x, y = data.read_mnist(folder / setting).train.take(slice(12_000))
        path = scratch / "mnist.npz"
        np.savez(path, x=x, y=y)
        return {"dataset": path, "rounds": 50} | _NON_IID
    if setting == "mnist-writers":
        sample = {"num_clients": 100, "clients_per_round": 50, "model": "mlp", "rounds": 80}
        return {"dataset": setting, "data_dir": folder / setting} | sample
    sample = {"num_clients": 100, "num_unknown": 10}
    return {"dataset": setting, "data_dir": folder / "ml-100k"} | sample


def _removals(run: Session, client: str) -> tuple[str, dict[str, dict[str, Outputs]]]:
    target = requests.resolve(run, [client])
    board, retained, state = target.scoreboard(), target.retained.federation, run.state

    def removed(method: unlearning.Method | unlearning.Policy, **given: Any) -> unlearning.Removal:
        options = RemovalConfig(**given)
        return remove(target.forget_set, state, run.history, method, options, rewrite=False)

    approximate = default = removed(unlearning.auto())
    exact = default if default.method.exact else removed(unlearning.retrain())
    refit = retained.backend.refit(state)  # An approximate removal fits the encoder again.
    if retained.model.tables:
        # That alone would erase the leaver's rows, so a guard keeps the old encoder.
        approximate, refit = removed(unlearning.residual(), guard="direction"), None
    elif default.method.exact:
        approximate = removed(unlearning.coupled())
    before = refit.state_fn(state) if refit else state
    move, fresh = trees.minus(approximate.state.params, before.params), exact.federation
    half = before._replace(params=trees.add_scaled(before.params, 0.5, move))
    start = perturbed(fresh.init(int(state.seed)))
    models: dict[str, Trained] = {
        "drop": (retained, state),
        "half": (approximate.federation, half),
        "default": (default.federation, default.state),
        "retrain": (fresh, exact.state),
        "shaken": (fresh, train_until(fresh, start, run.manifest.round, id)),
    }
    models["noise"] = _tuned_noise(board, models["drop"], models["retrain"])
    return default.method.name, {name: board.outputs(one) for name, one in models.items()}


def _tuned_noise(board: Scoreboard, nothing: Trained, retrained: Trained) -> Trained:
    """Doing nothing, with Gaussian noise that is scaled until the leaver's loss is retraining's."""
    federation, state = nothing
    noise = optax.tree.random_like(jax.random.key(int(state.seed)), state.params)
    before, goal = (board.outputs(one, ["forgotten"])["forgotten"] for one in (nothing, retrained))
    low, high = 1e-5, 1.0
    for _ in range(20):
        scale = (low * high) ** 0.5
        noisy = federation, state._replace(params=trees.add_scaled(state.params, scale, noise))
        found = board.outputs(noisy, ["forgotten"])["forgotten"]
        ours, start, end = metrics.misfits([found, before, goal])[1]
        # Noise hardly lowers a loss. Where retraining does, it gets the gap's size the other way.
        low, high = (scale, high) if ours - start < abs(end - start) else (low, scale)
    return noisy
