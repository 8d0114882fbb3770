"""`verify` checks a run's files and its retraining, and `selftest` checks the machine at hand."""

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
from fedjax_unlearn.audit.receipts import repeats
from fedjax_unlearn.federated import Federation, History, ServerState, records
from fedjax_unlearn.federated.federation import Step, first_state, train_until
from fedjax_unlearn.models import registry
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.store import Store

log = logging.getLogger(__name__)

_CLIENTS = 16
_COHORT = 8
_ROUNDS = 8
_REPLAY_TOLERANCE = 1e-3
_OVERLAP_TOLERANCE = 1e-5
_SGD = optax.sgd(0.05)

Trained = tuple[Federation, ServerState, History]


def verify(run: Session) -> dict[str, Any]:
    """Returns the JSON of the `verify` command. It uses no stored reference, and writes nothing.

    Args:
        run: The opened run.
    """
    manifest = run.manifest
    files = list(manifest.files())
    damaged = [file.path for file in files if not run.store.is_sound(file)]
    result = {"files": len(files), "damaged": damaged, "same_bits": None, "model_hash": None}
    if damaged:
        reason = "Some files are missing or have changed. Restore them from a copy."
        return {"verified": False, "reason": reason} | result
    state = run.state
    result["model_hash"] = checkpoints.model_hash(state.params, state.stats)
    obstacle = _why_not_again(manifest)
    if obstacle:
        reason = f"The files are as they were written. Nothing was trained again: {obstacle}."
        return {"verified": True, "reason": reason} | result

    def report(step: Step) -> None:
        run.progress("Training again", int(step.after.round), manifest.round)

    enrolment.require_unaltered(manifest, run.population)
    fresh = run.setup.fit(manifest.membership)
    start = first_state(fresh.federation, run.config.training_seed)
    again = train_until(
        fresh.federation, start, manifest.round, report, keep_updates=run.history.takes_updates
    )
    is_same = fresh.encoder == run.members.encoder and trees.same_bits(again[:3], state[:3])
    if is_same:
        reason = "A fresh training without the leavers gives this model, bit for bit."
    elif any(one != hosts.describe_machine() for one in manifest.machines):
        theirs = "; ".join(map(hosts.machine_in_words, manifest.machines))
        reason = f"A fresh training here gives other bits. Repeat it as the run was made: {theirs}."
    else:
        reason = "A fresh training without the leavers gives another model."
    return {"verified": is_same, "reason": reason} | result | {"same_bits": is_same}


def _why_not_again(manifest: Manifest) -> str | None:
    if not manifest.ledger:
        return "nobody has been forgotten"
    if ledger.approximate_requests(manifest):
        return 'the last removal is approximate, which "audit" judges'
    if manifest.config.train.noise_multiplier:
        return "private training draws its noise afresh"
    if not repeats(manifest.ledger[-1]):
        return "the run's devices do not repeat their bits"
    return None


def selftest(folder: Path | None) -> dict[str, Any]:
    """Returns the `devices`, whether each of the `checks` holds, and LeNet's `seconds_per_round`.

    Args:
        folder: Where to try a checkpoint, or `None` for the system's temporary folder.
    """
    x, y = data.read_digits().train
    examples = {n: (x[n::_CLIENTS], y[n::_CLIENTS]) for n in range(_CLIENTS)}
    model = registry.build_model("cnn", models.ModelSpec((8, 8, 1), 10, "classification"))
    federation = Federation(
        model, examples, client_optimizer=_SGD, batch_size=20, clients_per_round=_COHORT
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
    removal = unlearning.forget(*trained, [leaver], "retrain")
    never = federation.without([leaver])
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
    """Compares a projected update, in float64, with the protected outputs' gradients."""
    federation, state, _ = trained
    params = jax.device_get(state.params)
    tx = ogd.project(32)
    examples = federation.clients.read(np.arange(32))
    directions = ogd.output_gradients(federation.model.apply_fn, params, *examples)
    # An update that lies mostly in the span shows any coarse product.
    update = jax.tree.map(lambda x, p: x.sum(0) + 0.1 * p, directions, params)
    projected, _ = tx.update(update, ogd.protect(tx.init(params), directions))
    rows = np.array([trees.ravel(trees.nth(directions, n)) for n in range(32)], np.float64)
    overlaps = rows @ trees.ravel(projected) / np.linalg.norm(rows, axis=1)
    return bool(abs(overlaps).max() <= _OVERLAP_TOLERANCE * np.linalg.norm(trees.ravel(update)))


def _checkpoint_survives(state: ServerState, folder: Path | None) -> bool:
    """Writes a checkpoint under the run's lock, and has every process read it back."""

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
