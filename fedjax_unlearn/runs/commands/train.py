"""Starts a run, trains it with checkpoints on the way, and lets new clients join."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich import filesize

from fedjax_unlearn import hosts, interrupts
from fedjax_unlearn.data.encoders import Encoder, RatingsEncoder
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.errors import InputError, in_order, name_some
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Setup
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import history
from fedjax_unlearn.runs.storage.checkpoints import save_state
from fedjax_unlearn.runs.storage.manifest import Manifest, Roster
from fedjax_unlearn.runs.storage.metrics import Journal
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.trees import is_finite

log = logging.getLogger(__name__)

# Train for this many times as long as the last checkpoint took, before the next.
_WORK_PER_CHECKPOINT = 40
_FIRST_CHECKPOINT_SECONDS = 10.0


def start(store: Store, options: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
    """Writes a new run at round 0. Bad options fail before the folder is made."""
    config, population, roster = enrolment.enrol(options, objects.get("dataset"))
    setup = Setup(config.train, objects.get("model", config.train.model), lambda: population)
    members, dataset = setup.fit({0: roster}), population.dataset
    _describe(population, roster, members.encoder, str(config.data.partition))
    if config.train.selection != "none" or population.noise:
        _ = members.selector  # Refuses a selector or noise that does not fit the data.
    state = members.init(config.training_seed)
    if not is_finite(state):
        raise InputError(f"The initial parameters of --model={config.train.model} are not finite.")
    with store.writing(starting=True):
        manifest = Manifest(config, roster, save_state(store, members.encoder, state))
        if config.data.partition != "natural":
            hashes = {name: dataset.row_hashes[rows] for name, rows in population.owners.items()}
            manifest = manifest.replace(partition=enrolment.save_partition(store, hashes))
        store.commit(manifest)


def train(run: Session) -> None:
    """Trains until the run has `rounds` in all. A signal saves, and raises `Interrupted`."""
    manifest, job = run.manifest, run.config.job
    if job.rounds < manifest.round:
        raise InputError(
            f"--rounds is {job.rounds}, and the run already has {manifest.round}. It counts the "
            f"rounds in all: for {job.rounds} more, use --rounds={manifest.round + job.rounds}."
        )
    enrolment.require_unaltered(manifest, run.population)
    if job.rounds == manifest.round:
        if manifest != run.stored:
            run.store.commit(manifest)
        return
    _announce(run)
    journal, draft = Journal(run.store, manifest, job.rounds), run.history.draft()

    def checkpoint(state: ServerState) -> None:
        saved = manifest.replace(checkpoint=save_state(run.store, run.federation.encoder, state))
        saved = draft.done(int(state.round)).named_in(saved)
        run.store.commit(journal.written(saved.without_expired_guards()))
        journal.committed()

    kind = run.config.train.history
    steps = run.federation.guarded(run.guards).rounds(run.state, job.rounds, kind == "full")
    due = time.monotonic() + _FIRST_CHECKPOINT_SECONDS
    with interrupts.deferred() as signals:
        for done, step in enumerate(steps, manifest.round + 1):
            if kind != "none":
                draft.put(step.record())
            journal.add(step)
            run.progress("Training", done, job.rounds)
            now = time.monotonic()
            stopping, is_due = hosts.any_of(max(signals, default=0), now >= due)
            on_time = done % job.checkpoint_every == 0 if job.checkpoint_every else is_due
            if on_time or stopping or done == job.rounds:
                checkpoint(step.after)
                due = time.monotonic() + _WORK_PER_CHECKPOINT * (time.monotonic() - now)
            if stopping:
                message = (
                    f"Saved at round {done} of {job.rounds}. The same command goes on from there."
                )
                raise interrupts.Interrupted(stopping, message)


def update(run: Session) -> Mapping[str, Any]:
    """Lets the new clients of a newer copy of the data join from the next round on."""
    roster, newcomers = enrolment.admit_newcomers(run.manifest, run.population)
    manifest = run.manifest.replace(roster=roster)
    if newcomers:
        encoder = run.population.extend_encoder(run.federation.encoder, newcomers)
        if encoder != run.federation.encoder:
            grown = run.members(encoder, roster).fitted(run.state)
            manifest = manifest.replace(checkpoint=save_state(run.store, encoder, grown))
    run.store.commit(manifest)
    return {
        "round": manifest.round,
        "joined": in_order(newcomers),
        "clients": in_order(roster.members),
    }


def _describe(population: Population, roster: Roster, encoder: Encoder, partition: str) -> None:
    """Says what was read from a table."""
    inputs, labels = population.dataset.train
    if isinstance(encoder, RatingsEncoder):
        log.info(f"Read {len(labels):,} ratings of {len(population.owners):,} users.")
    elif encoder.schema is not None:
        classes = encoder.classes
        target = (
            "a number" if classes is None else f"{len(classes):,} classes: {name_some(classes)}"
        )
        log.info(
            f"{encoder.schema.describe(inputs.table, len(population.owners))}\n  Label: {target}"
        )
        if partition != "natural":
            log.info(f"  Clients: synthetic ({partition}); see --client_column")
        rows = np.concatenate([population.rows(name, "train") for name in roster.members])
        for warning in encoder.schema.warnings(inputs.table.take(rows)):
            log.warning(warning)


def _announce(run: Session) -> None:
    """Says what is about to happen, and how much disk it will take."""
    manifest, config = run.manifest, run.config.train
    roster, num_rounds = manifest.roster, run.config.job.rounds - manifest.round
    cohort = min(len(roster.members), config.clients_per_round or len(roster.members))
    size = num_rounds * history.bytes_per_round(run.state, cohort, config.history)
    log.info(
        f"Training {num_rounds:,} rounds with {cohort:,} of {len(roster.members):,} clients each. "
        f"History ({config.history}) will take about {filesize.decimal(size)} of disk."
    )
    met = {*roster.members, *roster.unknown, *roster.passed_over, *manifest.forgotten}
    if new := run.population.owners.keys() - met:
        log.warning(f'The data has {len(new):,} new clients. They train once "update" adds them.')
