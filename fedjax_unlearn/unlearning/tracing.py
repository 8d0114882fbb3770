"""Finds the clients that are to blame for some mistakes of a model."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import hashing, tasks, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Federation, History, Model, ServerState, records
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.federated.records import RoundRecord

# The training is cut into at most so many periods, whose updates take at most so many numbers.
_MOST_PERIODS, _MOST_NUMBERS = 8, 2**27
_RARITY_POWER = 4
# A suspect's alignment is at least this, and at least this share of the highest.
_LEAST_ALIGNMENT, _SHARE_OF_HIGHEST = 0.01, 0.2
_FEWEST_CLIENTS = 3


class Blame(NamedTuple):
    """One client's part in some mistakes.

    Attributes:
        client: Its id.
        score: How well its unopposed updates align with the mistakes, from −1 to 1.
        suspect: Whether that is far more than an honest client reaches.
        over_time: The part of `score` from each period of training.
    """

    client: str
    score: float
    suspect: bool
    over_time: tuple[float, ...]


class Ranking(list[Blame]):
    """Each client's `Blame`, most to blame first.

    Args:
        blames: The clients' blames, in any order.
        periods: The rounds of each period.

    Attributes:
        periods: The rounds of each period.
    """

    def __init__(self, blames: Sequence[Blame], periods: Sequence[range]) -> None:
        super().__init__(sorted(blames, key=lambda one: -one.score))
        self.periods = list(periods)

    @property
    def suspects(self) -> list[str]:
        """The ids of the suspects. It is empty if no client stands out."""
        return [one.client for one in self if one.suspect]


class Period(NamedTuple):
    """Some consecutive `rounds`.

    Attributes:
        rounds: The rounds.
        gradient: `[parameters]`, that of the mistakes at a model of these rounds.
        updates: `[clients, parameters]`, the sum of each client's updates.
        weights: `[clients]`, the sum of each client's weights in the aggregates.
        counts: `[clients]`, the number of rounds that each client trained in.
    """

    rounds: range
    gradient: np.ndarray
    updates: np.ndarray
    weights: np.ndarray
    counts: np.ndarray


GradientFn = Callable[[RoundRecord], np.ndarray]


def trace(
    federation: Federation, state: ServerState, history: History, inputs: PyTree, labels: Any
) -> Ranking:
    """Ranks the clients by their blame for some mistakes, and marks those that stand out.

    After Jia et al., "Tracing Back the Malicious Clients in Poisoning Attacks to Federated
    Learning": with `g` the gradient of the wrong logit minus the right one, a client's blame is
    `Σ_t g_t · Δ_k,t`. That alone accuses an honest client that is rich in the wrong class. But the
    others pull against such a client, while nobody opposes a backdoor. So we weigh each parameter
    by how far the clients' summed updates agree in it, and by how few clients move it:
    `|mean Δ| / mean |Δ| · (1 − median |Δ| / mean |Δ|)⁴`. The score is the weighted blame over the
    lengths of `g` and of the client's summed update.

    With shares, no client's data is read. Otherwise each client trains once in each of eight
    periods. The poisoners must be under half of the clients.

    Args:
        federation: The federation that trained the model. With shares it may lack some clients.
        state: The trained state.
        history: The history that came with the state.
        inputs: `[n, ...]` leaves, on which the model is wrong. Any that it gets right are skipped.
        labels: `[n]`, their right labels.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation, state, history = samples.trained()
        >>> inputs, labels = np.ones((2, 12), np.float32), np.array([0, 1])  # One must be wrong.
        >>> ranking = trace(federation, state, history, inputs, labels)
        >>> len(ranking), ranking.suspects
        (8, [])
    """
    history.require_state(state)
    if history.kind == "none" or history.stop <= history.start:
        raise InputError(
            "Tracing needs stored rounds, and this model has none: it was trained with "
            "`history=none`, or purged.",
            ["history"],
        )
    model = federation.model
    inputs, labels, wrong = _mistakes(model, state, inputs, labels)

    def gradient_fn(record: RoundRecord) -> np.ndarray:
        return np.asarray(_gradient(model, record.params, record.stats, inputs, labels, wrong))

    lineage = history.lineage
    gone = {c for c, own in lineage.removed.items() if own.kept is None} if lineage else ()
    ids = sorted({*federation.ids, *((lineage and lineage.trained) or ())}.difference(gone))
    if has_shares(history):
        return ranked(ids, list(from_shares(history, ids, gradient_fn)))
    return ranked(federation.ids, list(_from_training(federation, state, history, gradient_fn)))


def has_shares(history: History) -> bool:
    """Whether every client's shares in all the stored rounds are known.

    Args:
        history: The history.
    """
    shares = history.shares
    return shares is not None and shares.covers((), history.start) and not shares.lacking


def ranked(ids: Sequence[str], periods: Sequence[Period]) -> Ranking:
    """Scores the clients, as `trace` describes.

    Args:
        ids: The clients' ids, in the order of the periods' arrays.
        periods: From `from_shares`.
    """
    totals = functools.reduce(np.add, (one.updates for one in periods))
    weights, counts = np.sum([(one.weights, one.counts) for one in periods], 0)
    trained = counts > 0
    mean_weights = np.float32(weights / np.maximum(counts, 1))
    mean_weights /= mean_weights.sum()
    sizes = abs(totals)
    typical = np.maximum(mean_weights @ sizes, 1e-30)
    agreement = abs(mean_weights @ totals) / typical
    rarity = (1 - np.median(sizes[trained], 0) / typical).clip(0)
    emphasis = agreement * rarity**_RARITY_POWER

    blames = np.array([one.updates @ (emphasis * one.gradient) for one in periods]).T
    gradient = np.average(
        [one.gradient for one in periods], 0, [len(one.rounds) for one in periods]
    )
    lengths = np.linalg.norm(totals, axis=1, keepdims=True) * np.linalg.norm(gradient)
    blames = np.nan_to_num(blames / np.maximum(lengths, 1e-30))
    scores = blames.sum(1)
    is_suspect = scores >= max(_LEAST_ALIGNMENT, _SHARE_OF_HIGHEST * scores.max())
    # If most clients stand out, then none does.
    is_suspect &= trained.sum() >= max(_FEWEST_CLIENTS, 2 * is_suspect.sum() + 1)
    rows = zip(ids, scores.tolist(), is_suspect.tolist(), map(tuple, blames.tolist()), strict=True)
    return Ranking([Blame(*row) for row in rows], [one.rounds for one in periods])


def from_shares(history: History, ids: Sequence[str], gradient_fn: GradientFn) -> Iterator[Period]:
    """Yields the periods of a history that has shares.

    Args:
        history: The history.
        ids: The clients' ids.
        gradient_fn: Gives the mistakes' `[parameters]` gradient at a round's model.
    """
    assert history.shares is not None
    spans = history.shares.spans
    slots = {hashing.hash_of(name): slot for slot, name in enumerate(ids)}
    stored = history.read(range(spans[0].start, history.stop))
    record = next(stored, None)
    size = optax.tree.size(record.params) if record else 1
    for rounds in _periods(
        range(spans[0].start, history.stop), len(ids) * size, [s.stop for s in spans]
    ):
        updates = np.zeros((len(ids), size), np.float32)
        weights, counts, gradient = np.zeros(len(ids)), np.zeros(len(ids)), None
        for span in (one for one in spans if one.start in rounds):
            aggregate, trained = np.zeros(size, np.float32), collections.Counter[int]()
            while record is not None and record.round < span.stop:
                weight = record.totals.weight or np.float32(1)
                aggregate += trees.ravel(record.totals.updates) / (
                    weight * (span.stop - span.start)
                )
                for client, own in zip(record.cohort.tolist(), record.weights, strict=True):
                    if client in slots:
                        trained[client] += 1
                        weights[slots[client]] += own / weight
                if gradient is None and record.round >= rounds[len(rounds) // 2]:
                    gradient = gradient_fn(record)
                record = next(stored, None)
            shares = span.shares
            for client in filter(shares.__contains__, trained):
                update = np.add(shares[client].mean, aggregate, dtype=np.float32)
                update *= trained[client]
                updates[slots[client]] += update
                counts[slots[client]] += trained[client]
        if gradient is not None:
            yield Period(rounds, gradient, updates, weights, counts)


def _from_training(
    federation: Federation, state: ServerState, history: History, gradient_fn: GradientFn
) -> Iterator[Period]:
    """Yields periods in which one round of every client stands for all of that client's rounds."""
    if not federation.backend.holds_examples:
        raise InputError("Tracing clients that train elsewhere needs a history with shares.")
    clients, size = federation.clients, optax.tree.size(state.params)
    count = len(federation.ids)
    for rounds in _periods(range(history.start, history.stop), count * size):
        weights, counts, middle = np.zeros(count), np.zeros(count), None
        for record in history.read(rounds):
            found = records.find(record, clients)
            weights[found[found >= 0]] += record.weights[found >= 0] / record.totals.weight
            counts[found[found >= 0]] += 1
            if middle is None or record.round <= rounds[len(rounds) // 2]:
                middle = record
        if middle is not None and counts.any():
            then = state._replace(params=middle.params, stats=middle.stats, round=middle.round)
            trained = federation.train_cohort(then, np.flatnonzero(counts))
            updates, found = np.zeros((count, size), np.float32), records.find(trained, clients)
            updates[found] = np.float32(counts[found, None]) * records.as_matrix(trained)
            yield Period(rounds, gradient_fn(middle), updates, weights, counts)


def _periods(rounds: range, numbers: int, cuts: Sequence[int] | None = None) -> list[range]:
    """Cuts rounds about evenly, at some of the given places."""
    count = int(np.clip(_MOST_NUMBERS // numbers, 1, _MOST_PERIODS))
    places = np.array(cuts or range(rounds.start + 1, rounds.stop + 1))
    wanted = np.linspace(rounds.start, rounds.stop, count + 1)[1:]
    ends = np.unique(places[np.searchsorted(places, wanted).clip(max=len(places) - 1)]).tolist()
    return list(map(range, [rounds.start, *ends], ends))


def _mistakes(model: Model, state: ServerState, inputs: PyTree, labels: Any) -> tuple[Any, ...]:
    """The examples that the model gets wrong, with the wrong class of each if it has classes."""
    inputs, labels = jax.tree.map(
        np.asarray, (inputs, labels), is_leaf=lambda x: isinstance(x, list)
    )
    lengths = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves((inputs, labels))}
    if len(lengths) > 1 or not min(lengths):
        raise InputError("Give one or more inputs, and a right label for each.")
    try:
        outputs, losses = evaluate(model, state.params, state.stats, inputs, labels)
    except Exception as error:  # Flax has errors of its own.
        raise InputError(f"The model does not take these inputs: {error}") from error
    if not np.isfinite(losses).all():
        raise InputError("An input is not finite, or its label is none of the model's classes.")
    if not (tasks.task_of(labels) is tasks.CLASSIFICATION and outputs.shape[1:] > (1,)):
        return inputs, labels, None
    wrong = outputs.argmax(1).astype(np.int32)
    if (wrong == labels).all():
        raise InputError(
            "The model is right on all of these inputs. Give inputs that it gets wrong, each with "
            "its right label."
        )
    return trees.nth((inputs, labels, wrong), wrong != labels)


@jax.jit
def _gradient(
    model: Model, params: PyTree, stats: PyTree, inputs: PyTree, labels: jax.Array, wrong: Any
) -> jax.Array:
    """Of the wrong logits minus the right ones or, for a model without classes, of the loss."""

    def badness(params: PyTree) -> jax.Array:
        outputs = model.bind(stats)(params, inputs)
        if wrong is None:
            return model.loss_fn(outputs, labels).sum(dtype=jnp.float32)
        rows = jnp.arange(len(labels))
        return (outputs[rows, wrong] - outputs[rows, labels]).sum(dtype=jnp.float32)

    return trees.ravel_on_device(jax.grad(badness)(params))
