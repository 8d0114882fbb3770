"""Starts a run and trains it, with checks before and checkpoints on the way."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from rich import filesize

from fedjax_unlearn._internal import hosts, limits, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.progress import Interrupted, deferred_interrupts
from fedjax_unlearn.data import arrays
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.federated import Federation, History, ServerState, shares
from fedjax_unlearn.federated.federation import Step, require_enough_clients, segments_of_shares
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.kinds import Encoder
from fedjax_unlearn.kinds.exporting import PARAMS
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members, Setup, own_model
from fedjax_unlearn.runs.config import Config
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, history, receipts
from fedjax_unlearn.runs.storage.checkpoints import save_state
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.metrics import Journal, latest
from fedjax_unlearn.runs.storage.store import Store

log = logging.getLogger(__name__)

# Train for this many times as long as the last checkpoint took, before the next.
_WORK_PER_CHECKPOINT = 40
_FIRST_CHECKPOINT_SECONDS = 10.0
# The state before a round and after it, a client's model, and the sum of the updates.
_MODEL_COPIES = 4
_MOST_STEPS = 2**31 - 1
# A loss this many times an untrained model's has blown up, unless it falls again at once.
_BLOWN_UP = 1000
_PATIENCE = 3
_EXAMPLES_SCORED = 256


def start(
    store: Store, options: Mapping[str, Any], objects: Mapping[str, Any], opening: object
) -> None:
    """Writes a new run at round 0. Bad options fail before the folder is made.

    Args:
        store: The run's folder.
        options: The options of `train` that were given.
        objects: The options that are objects in memory.
        opening: Stands for the `Run`, for which a user's model is built once.
    """
    config, population, membership = enrolment.enrol(options, objects.get("dataset"))
    dataset = population.dataset
    model = objects.get("model", config.train.model)
    fits_task = "task" in dataset.settled and options.get("task") is None
    task = None if fits_task else config.data.task
    setup = Setup(config.train, own_model(model, opening), lambda: population, task)
    public = enrolment.public_encoder(config, population, setup, objects.get("public_dataset"))
    setup = setup._replace(public_encoder=public, excluded=config.data.exclude_clients)
    members = setup.fit(membership, is_strict=True)
    if public:
        _require_encodable(public, population, population.rows_of(membership.members, "all"))
    _require_room(members)
    start = _start(config, objects.get("init_from", config.train.init_from), members)
    members = Members(setup._replace(start=start), members.encoder, membership)
    if fits_task:
        config = config._replace(data=dataclasses.replace(config.data, task=members.encoder.task))
    _describe(members, config, options)
    _require_private(members, config)
    require_enough_clients(members.federation)
    if config.train.selection != "none" or population.noise:
        # Refuses a selector or noise that does not fit the data or the other options.
        members.federation.recipe._replace(selector=members.selector).algorithm(members.model)
    state = members.federation.init(config.training_seed)
    if not trees.is_finite(state):
        raise InputError(f"The initial parameters of --model={config.train.model} are not finite.")
    planned = History(config.train.history, keep_shares=config.train.keep_shares)
    segments_of_shares(members.federation, state, planned.draft())  # Refuses what cannot be kept.
    with store.writing(starting=True):
        manifest = Manifest(config, membership, save_state(store, members.encoder, state))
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
    start = Start(config.train.freeze, config.training_seed, members.encoder.transferable(found))
    start.check(members.model, members.encoder.num_outputs)
    return start


def train(run: Session) -> dict[str, Any]:
    """Trains until the run has `rounds` in all. A signal saves the run, and raises `Interrupted`.

    Args:
        run: The opened run.
    """
    _train(run)
    manifest = run.store.manifest()
    metrics = latest(run.store, manifest)
    _warn_of_trivial_scores(metrics)
    return receipts.status(manifest) | {"metrics": metrics}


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
    here = hosts.describe_machine()
    if here not in manifest.machines:
        manifest = manifest.replace(machines=[*manifest.machines, here])
    journal = Journal(run.store, manifest, job.rounds)
    draft = run.history.draft()
    _announce(run, segments_of_shares(run.federation, run.state, draft))

    def checkpoint(state: ServerState) -> None:
        saved = manifest.replace(checkpoint=save_state(run.store, run.members.encoder, state))
        saved = draft.done(int(state.round)).named_in(saved)
        journal.commit(saved.without_expired_guards())

    steps = run.federation.replace(guards=run.guards).rounds(run.state, job.rounds, into=draft)
    watch = _Divergence(run.federation, lambda: run.initial, job.rounds)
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


def _announce(run: Session, segments: int) -> None:
    """Says what is about to happen, and how much disk it will take."""
    manifest, config = run.manifest, run.config.train
    membership = manifest.membership
    num_rounds = run.config.job.rounds - manifest.round
    cohort = min(len(membership.members), config.clients_per_round or len(membership.members))
    size = num_rounds * history.bytes_per_round(
        run.state, cohort, config.history, config.compress_history
    )
    num_params = optax.tree.size(run.state.params)
    size += shares.most_bytes(len(membership.members), num_params, segments, num_rounds)
    log.info(
        f"Training {num_rounds:,} rounds with {cohort:,} of {len(membership.members):,} clients "
        f"each. History ({config.history}{', with shares' * bool(segments)}) will take about "
        f"{filesize.decimal(size)} of disk."
    )
    horizon = config.schedule_rounds or 0
    if config.decays and run.config.job.rounds > horizon:
        log.warning(
            f"The schedule brings the learning rate to 0 after round {horizon}, so later rounds "
            "learn nothing. A new run can have a later --schedule_rounds, and --init_from this one."
        )
    new = run.population.owners.keys() - membership.known
    if new:
        log.warning(f'The data has {len(new):,} new clients. They train once "update" adds them.')


def _require_room(members: Members) -> None:
    """Refuses a run that is sure not to fit in memory. Nothing is allocated to find out."""
    config = members.setup.config
    encoder = members.encoder
    dataset = members.population.dataset
    width = encoder.example_size(dataset)
    shapes = jax.eval_shape(members.model.init_fn, jax.random.key(0))
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
    hidden = config.hidden if config.model == "mlp" else ()
    smaller = "Lower --hidden." if hidden else "Choose a smaller --model."
    what = f"A model of {size:,} parameters"
    limits.require_memory(4 * size * _MODEL_COPIES, what, smaller)
    cohort = min(len(members.ids), config.clients_per_round or len(members.ids))
    if config.history == "full" or config.aggregator != "mean":
        remedy = "Use --history=replay and --aggregator=mean, or lower --clients_per_round."
        limits.require_memory(4 * size * cohort, f"Each update of {cohort:,} clients", remedy)
    if config.scaffold:
        what = f"A control variate for each of {len(members.ids):,} clients"
        limits.require_memory(12 * size * len(members.ids), what, "Leave --scaffold out.")
    rounds = config.rounds_per_dispatch
    if rounds:
        what = f"A call of {rounds:,} rounds"
        remedy = "Lower --rounds_per_dispatch."
        limits.require_memory(rounds * (8 * size + 20 * cohort), what, remedy)
    most = _MOST_STEPS // math.ceil(len(dataset.train.labels) / config.batch_size)
    if config.local_epochs > most:
        raise InputError(f"--local_epochs is {config.local_epochs}; the limit here is {most:,}.")
    what = f"A batch of {config.batch_size:,} examples"
    limits.require_memory(
        8 * config.batch_size * (width + sum(hidden)), what, "Lower --batch_size."
    )


def _describe(members: Members, config: Config, given: Collection[str]) -> None:
    """Says what was read and held out, and warns of odd columns and of idle options."""
    population, encoder = members.population, members.encoder
    warnings = config.idle(given, encoder.own_options) + encoder.describe(population, members.ids)
    if config.data.partition != "natural" and "client_column" in encoder.own_options:
        log.info(f"  Clients: synthetic ({config.data.partition}); see --client_column")
    if config.data.test_fraction:
        held_out, total = (len(population.rows_of(members.ids, use)) for use in ("test", "all"))
        log.info(f"Held out {held_out:,} of {total:,} rows ({held_out / total:.1%}).")
        if population.dataset.test is not None and "test_fraction" in given:
            warnings.append(
                "The data has a test set, which the held-out scores are of. The rows that "
                "--test_fraction holds out serve only an audit."
            )
    if "table_lr" in given and not members.model.tables:
        warnings.append("--table_lr has no effect: the model has no embedding tables.")
    for warning in warnings:
        log.warning(warning)


def _require_encodable(encoder: Encoder, population: Population, rows: np.ndarray) -> None:
    """Refuses rows that a public encoder has no class or type for."""
    try:
        encoder.require_fit(population.dataset, rows)
    except InputError as error:
        raise InputError(
            f"The data does not fit --public_dataset, which must have the same columns and every "
            f"class. {error}"
        ) from error


def _require_private(members: Members, config: Config) -> None:
    """Refuses a private run whose ε would be false, and says what it will spend."""
    train = config.train
    count = len(members.ids)
    if not train.noise_multiplier:
        return
    members.federation.recipe._replace(selector=members.selector).algorithm(members.model)
    spent = members.federation.epsilon(config.job.rounds, train.dp_delta)
    log.info(f"{config.job.rounds:,} rounds will spend ε = {spent:.3g} at δ = {train.dp_delta:g}.")
    if train.dp_delta * count >= 1:
        log.warning(f"Among {count:,} clients, that --dp_delta allows one to be given away whole.")


class _Divergence:
    """Stops a run whose loss has blown up, which may be long before it overflows."""

    def __init__(
        self, federation: Federation, initial_fn: Callable[[], ServerState], until: int
    ) -> None:
        self._federation = federation
        self._initial_fn = initial_fn
        self._until = until
        self._num_rounds = 0

    def add(self, step: Step) -> None:
        """Looks at a round. It goes by the median client, since one may have odd data."""
        slots = step.info.slots
        done = int(step.after.round)
        losses = slots.losses[slots.weights > 0]
        if not len(losses):
            return
        loss = float(np.quantile(losses, 0.5, method="lower"))
        is_blown_up = loss > _BLOWN_UP and loss > _BLOWN_UP * self._untrained
        self._num_rounds = self._num_rounds + 1 if is_blown_up else 0
        if self._num_rounds >= _PATIENCE or (is_blown_up and done == self._until):
            raise InputError(
                f"Training diverged in round {done}: the clients' loss is {loss:.3g}, and an "
                f"untrained model's is {self._untrained:.3g}. That model was not kept. Start "
                "again with a lower learning rate.",
                about=["client_lr", "server_lr"],
            )

    @functools.cached_property
    def _untrained(self) -> float:
        clients = self._federation.clients
        state = self._initial_fn()
        examples = clients.read(
            np.linspace(0, clients.sizes.sum() - 1, _EXAMPLES_SCORED, dtype=int)
        )
        return float(
            evaluate(self._federation.model, state.params, state.stats, *examples)[1].mean()
        )


def _warn_of_trivial_scores(metrics: Mapping[str, Mapping[str, Any]]) -> None:
    """Says so if the model does no better than a constant, on held-out rows if there are any."""
    rows = "held-out" if "held_out" in metrics else "training"
    scores = metrics.get("held_out") or metrics.get("retained") or {}
    accuracy = scores.get("accuracy")
    rmse = scores.get("rmse")
    remedy = "Try more --rounds or another --client_lr; or the inputs may tell too little."
    trivial = scores.get("trivial_accuracy", -1)
    if accuracy is not None and accuracy <= trivial < 1:
        log.warning(
            f"The accuracy on the {rows} rows, {accuracy:.1%}, is no better than always "
            f"predicting the commonest class ({trivial:.1%}). {remedy}"
        )
    trivial = scores.get("trivial_rmse") or math.inf
    if rmse is not None and rmse >= trivial:
        if rmse > 2 * trivial:
            remedy = "If the loss has been rising, training is diverging: lower --client_lr."
        log.warning(
            f"The RMSE on the {rows} rows, {rmse:.4g}, is no better than always predicting their "
            f"mean ({trivial:.4g}). {remedy}"
        )
