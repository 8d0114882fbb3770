"""Uses a run's model, as it is now or as it was: export, predictions and recommendations."""

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.kinds.encoder import Encoder, Served
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.session import Session


def model_at(run: Session, at: int | str | None) -> tuple[Encoder, Served]:
    """Gives a run's model at some moment, with the encoder that knows how to use it."""
    members, state = _members_at(run, at)
    served = Served(
        members.model,
        state,
        run.setup.options,
        enrolment.columns_of(run.config),
        run.manifest.reading,
        members.ids,
        run.manifest.forgotten,
        lambda: run.population,
    )
    return members.encoder, served


def _members_at(run: Session, at: int | str | None) -> tuple[Members, ServerState]:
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
