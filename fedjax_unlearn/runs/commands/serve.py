"""Uses a run's model, as it is now or as it was: export, predictions and recommendations."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal import outputs
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.data.dataset import Catalogue, Examples, Item
from fedjax_unlearn.data.encoders import RatingsEncoder
from fedjax_unlearn.data.text import TextEncoder
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.models.language import checkpoints
from fedjax_unlearn.runs.clients import enrolment, language
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.serving import exporting, inputs

log = logging.getLogger(__name__)


def model_at(run: Session, at: int | str | None) -> tuple[Members, ServerState]:
    """The model now, after `at` rounds, or for `before:N` just before request N."""
    manifest, text = run.manifest, str(at)
    if at is None or text == str(manifest.round):
        return run.members, run.state
    if text.startswith("before:"):
        if (number := text.removeprefix("before:")) in manifest.snapshots:
            federation, state = run.load(manifest.snapshots[number])
            return federation.backend, state
        was_made = number in {str(entry["request"]) for entry in manifest.ledger}
        cause = (
            "that model was purged" if was_made else f"the run has {len(manifest.ledger)} requests"
        )
        raise InputError(f'--at={at}: {cause}. "receipt" lists them.')
    if not text.isdecimal() or (wanted := int(text)) > manifest.round:
        raise InputError(
            f"--at={at} is neither a round from 0 to {manifest.round} nor before:N, for request N."
        )
    for record in run.history.read([wanted]):
        return run.members, run.state._replace(params=record.params, stats=record.stats)
    cause = "--history=none" if run.config.train.history == "none" else "a purge or a retraining"
    raise InputError(f"--at={at}: the history does not hold that round, because of {cause}.")


def parameters(run: Session, at: int | str | None) -> dict[str, np.ndarray]:
    """One array for each leaf, keyed by path. Statistics, if any, are under `stats/`."""
    members, state = model_at(run, at)
    return exporting.parameters(
        members.model, state, adapters_only=bool(run.config.train.pretrained)
    )


def export(run: Session, folder: Path, at: int | str | None) -> None:
    """Writes the folder that predicts without the run."""
    members, state = model_at(run, at)
    if isinstance(members.encoder, TextEncoder):
        if (source := members.encoder.source) is None:
            raise InputError("Of text, only adapters go to a folder. Use --output=F.npz.")
        decoder = language.decoder(run.config.train, members.encoder)
        outputs.write_folder(
            folder, checkpoints.adapter_files(decoder, source, parameters(run, at))
        )
        return
    facts: dict[str, Any] = {"reading": run.manifest.reading}
    if not isinstance(members.encoder, RatingsEncoder):
        exporting.export_arrays(folder, members.model, state, members.encoder, facts)
        return
    # Of the data's catalogue, it takes nothing that is there only for someone who does not train.
    known, rated = _catalogue(run), run.population.dataset.train.inputs["item"]
    ids, own = np.array(list(known.items)), rated[run.population.rows_of(members.ids, "all")]
    trained = dict(members.encoder.vocabularies)["item"]
    foreign = set(ids[np.setdiff1d(rated, own)].tolist()).difference(trained)
    catalogue = Catalogue(
        {user: known.users.get(user, {}) for user in members.ids},
        {item: one for item, one in known.items.items() if item not in foreign},
    )
    facts["columns"] = _columns(run)
    exporting.export_ratings(folder, members.model, state, members.encoder, catalogue, facts)


def predict(run: Session, given: Any, at: int | str | None) -> tuple[np.ndarray, Any]:
    """Class probabilities `[n, classes]` with the classes, or values `[n]` with `None`."""
    given = inputs.read(given, run.manifest.reading)
    members, state = model_at(run, at)
    if isinstance(encoder := members.encoder, RatingsEncoder):
        return _ratings(run, members, state, *inputs.pairs(given, _columns(run))), None
    if isinstance(encoder, TextEncoder):
        raise InputError('This run was trained on text. Use "generate".')
    encoded = inputs.encode(encoder, given)
    labels = np.zeros(len(encoded), np.float32 if encoder.classes is None else np.int32)
    found, _ = evaluate(members.model, state.params, state.stats, encoded, labels)
    if encoder.classes is None:
        return found.reshape(len(encoded)), None
    return np.asarray(jax.jit(jax.nn.softmax)(found)), encoder.classes


def recommend(run: Session, user: str, count: int, at: int | str | None) -> list[dict[str, Any]]:
    """The items with the highest predicted ratings, among those that the user has not rated."""
    members, state = model_at(run, at)
    if not isinstance(members.encoder, RatingsEncoder):
        raise InputError(f"This run's model is {run.config.train.model}, not a recommender.")
    if count < 1:
        raise InputError(f"--top is {count}; it must be 1 or more.")
    dataset, catalogue = run.population.dataset, _catalogue(run)
    if user not in catalogue.users and user not in run.manifest.forgotten:
        raise InputError(
            f"User '{user}' is not in the data (ids: {name_some(catalogue.users, 3)})."
        )
    ids = np.array(list(catalogue.items))
    rated = set(ids[dataset.train.inputs["item"][run.population.owners.get(user, [])]].tolist())
    items = [item for item in dict(members.encoder.vocabularies)["item"] if item not in rated]
    predicted = _ratings(run, members, state, [user] * len(items), items) if items else np.empty(0)
    return [
        {
            "item": items[at],
            "title": catalogue.items.get(items[at], Item()).title,
            "rating": float(predicted[at]),
        }
        for at in np.argsort(-predicted, kind="stable")[:count]
    ]


def scores(run: Session) -> dict[str, np.ndarray]:
    """The columns `row`, `client` and `score` for the training examples, in the data's order."""
    if run.config.train.selection == "none":
        raise InputError("This run has no selector to score with. Train with --selection=flrd.")
    enrolment.require_unaltered(run.manifest, run.population)
    ids = run.federation.ids
    rows = [run.population.rows(client, "train") for client in ids]
    columns = {
        "row": np.concatenate(rows),
        "client": np.repeat(ids, [len(own) for own in rows]),
        "score": run.members.scores(run.members.model, run.federation.recipe, run.state),
    }
    return {name: column[np.argsort(columns["row"])] for name, column in columns.items()}


def _columns(run: Session) -> dict[str, str | None]:
    return {"user": run.config.data.client_column, "item": run.config.data.item_column}


def _catalogue(run: Session) -> Catalogue:
    catalogue = run.population.dataset.catalogue
    assert catalogue is not None
    return catalogue


def _ratings(
    run: Session, members: Members, state: ServerState, users: Sequence[str], items: Sequence[str]
) -> np.ndarray:
    """Predicted ratings. An id that the model has not trained on is known by its features alone."""
    assert isinstance(members.encoder, RatingsEncoder)
    known, vocabularies = _catalogue(run), dict(members.encoder.vocabularies)
    catalogue = Catalogue(
        {user: {} for user in users} | dict(known.users),
        dict.fromkeys(items, Item()) | dict(known.items),
    )
    pairs = {}
    for side, ids, table in (("user", users, catalogue.users), ("item", items, catalogue.items)):
        if strangers := sorted(set(ids) - set(vocabularies[side])):
            log.warning(
                f"The model has no row for {side} {name_some(strangers)}; it goes by features."
            )
        position = {name: at for at, name in enumerate(table)}
        pairs[side] = np.array([position[name] for name in ids])
    examples = members.encoder.encode(Examples(pairs, np.zeros(len(users), np.float32)), catalogue)
    return evaluate(members.model, state.params, state.stats, *examples)[0]
