"""Starts a run, and trains it with checkpoints on the way."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from fedjax_unlearn._internal import hosts, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.progress import Interrupted, deferred_interrupts
from fedjax_unlearn.data import arrays
from fedjax_unlearn.data.encoders import RatingsEncoder
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members, Setup, own_model
from fedjax_unlearn.runs.commands import checks
from fedjax_unlearn.runs.config import Config
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, history
from fedjax_unlearn.runs.storage.checkpoints import save_state
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.metrics import Journal
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.serving.exported import PARAMS

log = logging.getLogger(__name__)

# Train for this many times as long as the last checkpoint took, before the next.
_WORK_PER_CHECKPOINT = 40
_FIRST_CHECKPOINT_SECONDS = 10.0


def start(
    store: Store, options: Mapping[str, Any], objects: Mapping[str, Any], opening: object
) -> None:
    """Writes a new run at round 0. Bad options fail before the folder is made."""
    config, population, roster = enrolment.enrol(options, objects.get("dataset"))
    dataset, model = population.dataset, objects.get("model", config.train.model)
    fits_task = "task" in dataset.settled and options.get("task") is None
    task = None if fits_task else config.data.task
    setup = Setup(config.train, own_model(model, opening), lambda: population, task)
    public = enrolment.public_encoder(config, population, setup, objects.get("public_dataset"))
    setup = setup._replace(public_encoder=public, excluded=config.data.exclude_clients)
    members = setup.fit(roster, is_strict=True)
    if public and not dataset.is_text:
        checks.require_encodable(public, population, population.rows_of(roster.members, "all"))
    checks.require_room(members)
    start = _start(config, objects.get("init_from", config.train.init_from), members)
    members = Members(setup._replace(start=start), members.encoder, roster)
    if fits_task:
        config = config._replace(data=dataclasses.replace(config.data, task=members.encoder.task))
    checks.describe(members, config, options)
    checks.require_private(members, config)
    if config.train.selection != "none" or population.noise:
        _ = members.selector  # Refuses a selector or noise that does not fit the data.
    state = members.federation.init(config.training_seed)
    if not trees.is_finite(state):
        raise InputError(f"The initial parameters of --model={config.train.model} are not finite.")
    with store.writing(starting=True):
        manifest = Manifest(config, roster, save_state(store, members.encoder, state))
        manifest = manifest.replace(
            reading=dataset.reading, fits_task=fits_task, encoder_is_public=public is not None
        )
        if start.arrays:
            copy = checkpoints.save(store, "checkpoints", "start", dict(start.arrays), {})
            manifest = manifest.replace(start=copy)
        if config.data.partition != "natural":
            hashes = {name: dataset.row_hashes[rows] for name, rows in population.owners.items()}
            manifest = manifest.replace(partition=enrolment.save_partition(store, hashes))
        store.commit(manifest)


def _start(config: Config, source: Any, members: Members) -> Start:
    """Reads the starting weights, from a file or a tree, and checks that they fit."""
    found: dict[str, np.ndarray] = {}
    if isinstance(source, str):
        path = Path(source)
        found = arrays.read_all(path / PARAMS if path.is_dir() else path)
    elif source is not None:
        found = {key or "params": np.asarray(x) for key, x in trees.flatten(source).items()}
    if source is not None and not found:
        raise InputError("--init_from holds no array.")
    if isinstance(members.encoder, RatingsEncoder):
        # Another run's rows stand for other ids.
        found = {path: one for path, one in found.items() if not path.startswith("embeddings/")}
    start = Start(config.train.freeze, config.training_seed, found)
    start.check(members.model, len(getattr(members.encoder, "classes", None) or [0]))
    return start


def train(run: Session) -> dict[str, Any]:
    """Trains until the run has `rounds` in all. A signal saves, and raises `Interrupted`."""
    _train(run)
    manifest = run.store.manifest()
    metrics = run.store.latest_metrics(manifest)
    checks.warn_of_trivial_scores(metrics)
    return manifest.status() | {"metrics": metrics}


def _train(run: Session) -> None:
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
    if (here := hosts.describe_machine()) not in manifest.machines:
        manifest = manifest.replace(machines=[*manifest.machines, here])
    journal, draft = Journal(run.store, manifest, job.rounds), run.history.draft()

    def checkpoint(state: ServerState) -> None:
        saved = manifest.replace(checkpoint=save_state(run.store, run.members.encoder, state))
        saved = draft.done(int(state.round)).named_in(saved)
        journal.commit(saved.without_expired_guards())

    steps = run.federation.replace(guards=run.guards).rounds(run.state, job.rounds, into=draft)
    watch = checks.Divergence(run.federation, lambda: run.initial, job.rounds)
    due = time.monotonic() + _FIRST_CHECKPOINT_SECONDS
    with deferred_interrupts() as signals:
        for done, step in enumerate(steps, manifest.round + 1):
            watch.add(step)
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
                raise Interrupted(stopping, message)


def _announce(run: Session) -> None:
    """Says what is about to happen, and how much disk it will take."""
    manifest, config = run.manifest, run.config.train
    roster, num_rounds = manifest.roster, run.config.job.rounds - manifest.round
    cohort = min(len(roster.members), config.clients_per_round or len(roster.members))
    size = num_rounds * history.bytes_per_round(
        run.state, cohort, config.history, config.compress_history
    )
    log.info(
        f"Training {num_rounds:,} rounds with {cohort:,} of {len(roster.members):,} clients each. "
        f"History ({config.history}) will take about {filesize.decimal(size)} of disk."
    )
    if config.decays and run.config.job.rounds > (horizon := config.schedule_rounds or 0):
        log.warning(
            f"The schedule brings the learning rate to 0 after round {horizon}, so later rounds "
            "learn nothing. A new run can have a later --schedule_rounds, and --init_from this one."
        )
    met = {*roster.members, *roster.unknown, *roster.passed_over, *manifest.forgotten}
    if new := run.population.owners.keys() - met:
        log.warning(f'The data has {len(new):,} new clients. They train once "update" adds them.')
