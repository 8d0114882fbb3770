"""Checks the package's promises on the devices and the file system at hand."""

import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn import data, models, ogd, unlearning
from fedjax_unlearn._internal import hosts, trees
from fedjax_unlearn.federated import Federation, History, ServerState, records
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.store import Store

log = logging.getLogger(__name__)

_CLIENTS, _COHORT, _ROUNDS = 16, 8, 8
_REPLAY_TOLERANCE, _OVERLAP_TOLERANCE = 1e-3, 1e-5
_LENET = models.as_model(models.LeNet(10), models.ModelSpec((8, 8, 1), 10, "classification"))
_SGD = optax.sgd(0.05)

Trained = tuple[Federation, ServerState, History]


def selftest(folder: Path | None) -> dict[str, Any]:
    """The `devices`, whether each of the `checks` holds, and the `seconds_per_round` of LeNet."""
    x, y = data.read_digits().train
    examples = {n: (x[n::_CLIENTS], y[n::_CLIENTS]) for n in range(_CLIENTS)}
    federation = Federation(
        _LENET, examples, client_optimizer=_SGD, batch_size=20, clients_per_round=_COHORT
    )
    trained = federation, *federation.train(federation.init(0), _ROUNDS)
    started = time.perf_counter()
    again, _ = federation.train(federation.init(0), _ROUNDS)
    seconds = (time.perf_counter() - started) / _ROUNDS
    checks: dict[str, Callable[[], Any]] = {
        "round_repeats": lambda: trees.same_bits(again, trained[1]),
        "retraining_is_exact": lambda: _retraining_is_exact(trained),
        "replay_matches": lambda: _replay_matches(trained),
        "ogd_is_orthogonal": lambda: _ogd_is_orthogonal(trained),
        "checkpoint_survives": lambda: _checkpoint_survives(trained[1], folder),
    }
    return {
        "devices": [str(one) for one in jax.devices()],
        "machine": hosts.describe_machine(),
        "checks": {name: _holds(name, check_fn) for name, check_fn in checks.items()},
        "seconds_per_round": seconds,
    }


def _holds(name: str, check_fn: Callable[[], Any]) -> bool:
    try:
        return bool(check_fn())
    except (ValueError, OSError, RuntimeError) as error:
        log.warning(f"{name}: {error}")
        return False


def _retraining_is_exact(trained: Trained) -> bool:
    """The leaver is the last to take part, so the retraining can start from a stored round."""
    federation, _, history = trained
    order = np.concatenate([records.find(record, federation.clients) for record in history])
    leaver = federation.ids[[*dict.fromkeys(order.tolist())][-1]]
    removal, never = unlearning.forget(*trained, [leaver], "retrain"), federation.without([leaver])
    return trees.same_bits(removal.state, never.train(never.init(0), _ROUNDS)[0])


def _replay_matches(trained: Trained) -> bool:
    """A stored round's sum comes back from the program that removals use."""
    federation, state, history = trained
    *_, stored = history
    then = state._replace(params=stored.params, round=stored.round)
    found = federation.train_cohort(then, records.find(stored, federation.clients), updates=False)
    ours, theirs = (trees.ravel(one.totals.updates) for one in (found, stored))
    return bool(np.linalg.norm(ours - theirs) <= _REPLAY_TOLERANCE * np.linalg.norm(theirs))


def _ogd_is_orthogonal(trained: Trained) -> bool:
    """In float64, against the gradients of the protected outputs."""
    federation, state, _ = trained
    params, tx = jax.device_get(state.params), ogd.project(32)
    examples = federation.clients.read(np.arange(32))
    directions = ogd.output_gradients(federation.model.apply_fn, params, *examples)
    # An update that lies mostly in the span shows any coarse product.
    update = jax.tree.map(lambda x, p: x.sum(0) + 0.1 * p, directions, params)
    projected, _ = tx.update(update, ogd.protect(tx.init(params), directions))
    rows = np.array([trees.ravel(trees.nth(directions, n)) for n in range(32)], np.float64)
    overlaps = rows @ trees.ravel(projected) / np.linalg.norm(rows, axis=1)
    return bool(abs(overlaps).max() <= _OVERLAP_TOLERANCE * np.linalg.norm(trees.ravel(update)))


def _checkpoint_survives(state: ServerState, folder: Path | None) -> bool:
    """It is written under the run's lock, and every process reads it back."""

    def new_folder() -> str:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="selftest-", dir=folder)

    store = Store(Path(hosts.by_writer(new_folder)))
    try:
        with store.writing(starting=True):
            file = checkpoints.save(store, "checkpoints", "selftest", state, {})
            return trees.same_bits(trees.fill(state, checkpoints.load(store, file)[0]), state)
    finally:
        hosts.by_writer(lambda: shutil.rmtree(store.folder))
