"""Around training: whether it fits in memory, what was read, and whether the model has learnt."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.data.encoders import ArrayEncoder, Encoder, RatingsEncoder
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.data.text import TextEncoder
from fedjax_unlearn.federated import Federation, ServerState
from fedjax_unlearn.federated.federation import Step
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.config import Config

log = logging.getLogger(__name__)

# The state before a round and after it, a client's model, and the sum of the updates.
_MODEL_COPIES = 4
_MOST_STEPS = 2**31 - 1
# A loss this many times an untrained model's has blown up, unless it falls again at once.
_BLOWN_UP, _PATIENCE = 1000, 3
_EXAMPLES_SCORED = 256


def require_room(members: Members) -> None:
    """Refuses a run that is sure not to fit in memory. Nothing is allocated to find out."""
    config, encoder, dataset = members.setup.config, members.encoder, members.population.dataset
    width = math.prod(encoder.input_shape) if isinstance(encoder, ArrayEncoder) else 1
    if isinstance(encoder, TextEncoder):
        width = encoder.length * (encoder.vocabulary + encoder.length)  # Logits and attention.
    if isinstance(encoder, ArrayEncoder) and encoder.schema:
        encoder.schema.require_room(dataset.train.inputs.table)
    shapes = jax.eval_shape(members.model.init_fn, jax.random.key(0))
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
    hidden = config.hidden if config.model == "mlp" else ()
    smaller = "Lower --hidden." if hidden else "Choose a smaller --model."
    what = f"A model of {size:,} parameters"
    limits.require_memory(4 * size * _MODEL_COPIES, what, smaller)
    cohort = min(len(members.ids), config.clients_per_round or len(members.ids))
    if config.history == "full":
        remedy = "Use --history=replay, or lower --clients_per_round."
        limits.require_memory(4 * size * cohort, f"Each update of {cohort:,} clients", remedy)
    if rounds := config.rounds_per_dispatch:
        what, remedy = f"A call of {rounds:,} rounds", "Lower --rounds_per_dispatch."
        limits.require_memory(rounds * (8 * size + 20 * cohort), what, remedy)
    most = _MOST_STEPS // math.ceil(len(dataset.train.labels) / config.batch_size)
    if config.local_epochs > most:
        raise InputError(f"--local_epochs is {config.local_epochs}; the limit here is {most:,}.")
    what = f"A batch of {config.batch_size:,} examples"
    limits.require_memory(
        8 * config.batch_size * (width + sum(hidden)), what, "Lower --batch_size."
    )


def describe(members: Members, config: Config, given: Collection[str]) -> None:
    """Says what was read and held out, and warns of odd columns and of idle options."""
    population, encoder = members.population, members.encoder
    inputs, labels = population.dataset.train
    warnings = config.idle(given, isinstance(encoder, RatingsEncoder))
    if isinstance(encoder, RatingsEncoder):
        log.info(f"Read {len(labels):,} ratings of {len(population.owners):,} users.")
    elif isinstance(encoder, TextEncoder):
        log.info(f"Read {len(labels):,} texts of {len(population.owners):,} clients.")
        if config.data.partition != "natural":
            log.info(f"  Clients: synthetic ({config.data.partition}); see --client_column")
        rows = population.rows_of(members.ids, "train")
        warnings += encoder.warnings(population.dataset.train.take(rows))
    elif encoder.schema is not None:
        classes = encoder.classes
        target = (
            "a number" if classes is None else f"{len(classes):,} classes: {name_some(classes)}"
        )
        log.info(
            f"{encoder.schema.describe(inputs.table, len(population.owners))}\n  Label: {target}"
        )
        if config.data.partition != "natural":
            log.info(f"  Clients: synthetic ({config.data.partition}); see --client_column")
        rows = np.sort(population.rows_of(members.ids, "train"))
        warnings += encoder.schema.warnings(inputs.table.take(rows))
    elif encoder.divisor:
        is_bytes = encoder.divisor == (255,)
        log.info(
            f"The inputs are large, and are {'divided by 255' if is_bytes else 'standardised'}."
        )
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


def require_encodable(encoder: Encoder, population: Population, rows: np.ndarray) -> None:
    """Refuses rows that a public encoder has no class or type for."""
    try:
        encoder.extended(population.dataset, rows)
    except InputError as error:
        raise InputError(
            f"The data does not fit --public_dataset, which must have the same columns and every "
            f"class. {str(error).replace('The new rows', 'The rows').split(' Leave those')[0]}"
        ) from error


def require_private(members: Members, config: Config) -> None:
    """Refuses a private run whose ε would be false, and says what it will spend."""
    train, count = config.train, len(members.ids)
    if not train.noise_multiplier:
        return
    members.federation.recipe._replace(selector=members.selector).algorithm(members.model)
    spent = members.federation.epsilon(config.job.rounds, train.dp_delta)
    log.info(f"{config.job.rounds:,} rounds will spend ε = {spent:.3g} at δ = {train.dp_delta:g}.")
    if train.dp_delta * count >= 1:
        log.warning(f"Among {count:,} clients, that --dp_delta allows one to be given away whole.")


class Divergence:
    """Stops a run whose loss has blown up, which may be long before it overflows."""

    def __init__(
        self, federation: Federation, initial_fn: Callable[[], ServerState], until: int
    ) -> None:
        self._federation, self._initial_fn, self._until = federation, initial_fn, until
        self._num_rounds = 0

    def add(self, step: Step) -> None:
        """Looks at a round. It goes by the median client, since one may have odd data."""
        slots, done = step.info.slots, int(step.after.round)
        if not len(losses := slots.losses[slots.weights > 0]):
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
        clients, state = self._federation.clients, self._initial_fn()
        examples = clients.read(
            np.linspace(0, clients.sizes.sum() - 1, _EXAMPLES_SCORED, dtype=int)
        )
        return float(
            evaluate(self._federation.model, state.params, state.stats, *examples)[1].mean()
        )


def warn_of_trivial_scores(metrics: Mapping[str, Mapping[str, Any]]) -> None:
    """Says so if the model does no better than a constant, on held-out rows if there are any."""
    rows = "held-out" if "held_out" in metrics else "training"
    scores = metrics.get("held_out") or metrics.get("retained") or {}
    accuracy, rmse = scores.get("accuracy"), scores.get("rmse")
    remedy = "Try more --rounds or another --client_lr; or the inputs may tell too little."
    if accuracy is not None and accuracy <= (trivial := scores.get("trivial_accuracy", -1)) < 1:
        log.warning(
            f"The accuracy on the {rows} rows, {accuracy:.1%}, is no better than always "
            f"predicting the commonest class ({trivial:.1%}). {remedy}"
        )
    if rmse is not None and rmse >= (trivial := scores.get("trivial_rmse") or math.inf):
        if rmse > 2 * trivial:
            remedy = "If the loss has been rising, training is diverging: lower --client_lr."
        log.warning(
            f"The RMSE on the {rows} rows, {rmse:.4g}, is no better than always predicting their "
            f"mean ({trivial:.4g}). {remedy}"
        )
