"""Follows runs that never had the leavers beside the stored run, for `coupled` and `secant`."""

import functools
from collections.abc import Sequence

import jax
import jax.flatten_util
import numpy as np
import optax

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState, aggregation, optimizers, records
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.federated.shares import shares_in
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.request import Request

# Beside a loss that is all but zero, any change would look large.
_EXAMPLES_CHECKED, _LEAST_LOSS = 64, 0.1
# Without the leavers' examples, two models are compared on so many retained examples.
_EXAMPLES_COMPARED = 512


class Follower:
    """Some runs' distances `d = w − ŵ` from the stored run, on the host.

    The server's optimizer runs on the stored aggregates and on each run's. A distance grows by the
    difference of the moves, so whatever else moved the stored model, such as an earlier correction,
    is carried over. A shallow copy of a follower goes on independently.

    Args:
        state: The trained state.
        request: The request.
        num_runs: How many runs to follow. The last is the answer.

    Attributes:
        distances: `[runs, parameters]`.
    """

    def __init__(self, state: ServerState, request: Request, num_runs: int) -> None:
        self._state = jax.device_get(state)
        self._request = request
        self._retained = request.retained
        self._like = self._state.params
        self._server = self._retained.federation.recipe.server_optimizer
        self._keep: np.ndarray | None = None
        self._fresh = _stacked(self._server, self._like, self._state.opt_state, num_runs + 1)
        self._opt_states = self._fresh
        self.distances = np.zeros((num_runs, optax.tree.size(self._like)), np.float32)

    def pass_over(self, stored: RoundRecord) -> None:
        """Takes note of a round before the leavers' first, which is the same in every run.

        Args:
            stored: The stored round.
        """
        self.note_subsets(stored)
        if jax.tree.leaves(self._fresh):
            aggregates = [self.aggregate(stored)] * len(self.distances)
            self.advance(stored, aggregates, stored.totals.weight > 0)

    def note_subsets(self, rest: RoundRecord) -> None:
        """Notes the examples that selectors picked, on which `train` then trains.

        Args:
            rest: A stored round without the leavers.
        """
        if rest.keep is not None:
            # A client that takes a leaver's slot trains on the subset that it last drew.
            clients = self._retained.clients
            self._keep = np.ones(len(clients.labels), bool) if self._keep is None else self._keep
            self._keep[clients.rows_of(records.find(rest, clients), rest.sizes)] = rest.keep

    def cohorts(self, stored: RoundRecord, rest: RoundRecord) -> tuple[np.ndarray, np.ndarray]:
        """The indices of a round's retained clients, and of those that take the leavers' slots.

        Args:
            stored: The stored round.
            rest: That round without the leavers.
        """
        cohort = records.find(rest, self._retained.clients)
        free = len(stored.cohort) - len(rest.cohort)
        if not free or self._request.training.clients_per_round is None:
            return cohort, cohort[:0]
        (sampled,) = self._retained.federation.cohorts(self._state.seed, [stored.round])
        return cohort, sampled[~np.isin(sampled, cohort)][-free:]

    def train(
        self,
        stored: RoundRecord,
        distance: np.ndarray | int,
        cohort: np.ndarray,
        starts: Sequence[PyTree] | None = None,
    ) -> RoundRecord:
        """Has clients train on a stored round's batches, from another model.

        Args:
            stored: The stored round.
            distance: How far from that round's model they start.
            cohort: Their indices among the retained clients.
            starts: Each client's own parameters to start from.
        """
        params = self.model_at(stored, distance)
        state = self._state._replace(params=params, stats=stored.stats, round=stored.round)
        is_needed = any(x is not None for x in (stored.updates, starts, self._request.shares))
        return self._retained.train(
            state, cohort, keep=self._keep, starts=starts, updates=is_needed
        )

    def log(self, stored: RoundRecord, new: RoundRecord, theirs: RoundRecord | None) -> None:
        """Puts a round of the last run in the new history. Call it before `advance`.

        Args:
            stored: The stored round.
            new: The round as it would have been without the leavers.
            theirs: A round with the updates of any clients that took the leavers' slots.
        """
        request = self._request
        if theirs is not None and request.shares is not None:
            found = shares_in(theirs._replace(totals=new.totals))
            added = {c: own for c, own in found.items() if c not in stored.cohort.tolist()}
            request.shares = request.shares.joined_by(stored.round, added)
        params = self.model_at(stored, self.distances[-1])
        updates = None if stored.updates is None else new.updates
        request.log_fn(new._replace(params=params, updates=updates, estimated=True))

    def advance(
        self, stored: RoundRecord, aggregates: Sequence[np.ndarray], has_trained: bool
    ) -> None:
        """Takes the server's step in the stored run, and in each run that is followed.

        Args:
            stored: The stored round.
            aggregates: Each run's `[parameters]` aggregate.
            has_trained: Whether those runs' cohort had any client.
        """
        if stored.round in self._request.history.optimizer_resets:
            self._opt_states = optimizers.reset(self._opt_states, self._fresh)
        aggregate = self.aggregate(stored)
        moves, self._opt_states = _server_moves(
            self._server,
            self._like,
            trees.ravel(stored.params) - np.stack([0 * aggregate, *self.distances]),
            self._opt_states,
            np.stack([aggregate, *aggregates]),
            np.array([stored.totals.weight > 0, *[has_trained] * len(aggregates)]),
        )
        moves = np.asarray(moves)
        self.distances = self.distances + (moves[0] - moves[1:])

    def result(self) -> ServerState:
        """The state that the last run ends in."""
        params = self.tree(trees.ravel(self._like) - self.distances[-1])
        opt_state = trees.nth(jax.device_get(self._opt_states), -1)
        return jax.device_put(self._state._replace(params=params, opt_state=opt_state))

    def spread(self) -> float:
        """The difference between the first two runs, over the change that the last run makes.

        Both are measured in the outputs on the leavers' examples, or else on retained examples.
        """
        moves = [*self.distances[:2], self.distances[-1], 0 * self.distances[0]]
        request = self._request
        if self._retained.federation.backend.holds_examples:
            if request.leavers is None:
                clients = self._retained.clients
                inputs, labels = sampling.sample_examples(clients, _EXAMPLES_COMPARED, request.key)
            else:
                clients = request.leavers.clients
                inputs, labels = clients.read(clients.rows_of(request.leavers.indices))
            models = [self.tree(trees.ravel(self._like) - d) for d in moves]
            moves = [
                evaluate(request.model, x, self._state.stats, inputs, labels)[0] for x in models
            ]
            # A model with a loss of its own may have any outputs, which then count as they are.
            task = tasks.task_of(labels)
            has_logits = moves[0].ndim > labels.ndim and moves[0].shape[-1] > 1
            if task is not tasks.REGRESSION and has_logits:
                moves = [task.prediction_fn(logits, labels) for logits in moves]
        difference = np.linalg.norm(moves[0] - moves[1])
        change = float(np.linalg.norm(moves[2] - moves[3]))
        return float(np.nan_to_num(difference / max(change, 1e-30), nan=2.0).clip(max=1e3))

    def harm(self) -> dict[str, float]:
        """On text, the share by which the last run has raised the loss on retained examples.

        What one client has memorised shows in no other client's updates, so `spread` can miss it.
        """
        model = self._request.model
        if model.loss_fn is not tasks.next_token_loss:
            return {}
        clients = self._retained.clients
        examples = sampling.sample_examples(clients, _EXAMPLES_CHECKED, self._request.key)
        old, new = (
            evaluate(model, one.params, one.stats, *examples)[1].mean()
            for one in (self._state, self.result())
        )
        harm = np.nan_to_num((new - old) / max(old, _LEAST_LOSS), nan=1.0).clip(max=1e3)
        return {"harm": float(harm)}

    def aggregate(self, record: RoundRecord) -> np.ndarray:
        """A round's mean update, as `[parameters]`.

        Args:
            record: The round.
        """
        tables = self._request.model.tables
        if tables:
            return trees.ravel(aggregation.aggregate(record.totals, tables))
        return trees.ravel(record.totals.updates) / (record.totals.weight or np.float32(1))

    def model_at(self, stored: RoundRecord, distance: np.ndarray | int) -> PyTree:
        """The parameters at some distance from a stored round's.

        Args:
            stored: The stored round.
            distance: `[parameters]`.
        """
        return self.tree(trees.ravel(stored.params) - distance)

    def tree(self, vector: np.ndarray) -> PyTree:
        """Turns a vector into parameters, in the model's own types.

        Args:
            vector: `[parameters]`.
        """
        leaves = trees.unravel(vector, self._like)
        return jax.tree.map(lambda new, old: new.astype(old.dtype, copy=False), leaves, self._like)


def pushed(record: RoundRecord, push: np.ndarray) -> RoundRecord:
    """Adds a vector to every client's update in a round.

    Args:
        record: The round.
        push: `[parameters]`.
    """
    if record.updates is not None:
        return records.with_matrix(record, records.as_matrix(record) + push)
    totals = record.totals
    updates = trees.map_named(
        lambda path, total, each: total + aggregation.weight_of(totals, path, total) * each,
        totals.updates,
        trees.unravel(push, totals.updates),
    )
    return record._replace(totals=totals._replace(updates=updates))


def _stacked(server: optax.GradientTransformation, like: PyTree, now: PyTree, count: int) -> PyTree:
    """The server optimizer's state before round 0, with today's OGD bases, once for each run."""
    fresh = server.init(like)
    fresh = optimizers.with_bases(
        fresh, optimizers.without_bases(fresh), optimizers.only_bases(now)
    )
    return jax.tree.map(lambda x: np.stack([x] * count), fresh)


@functools.partial(jax.jit, static_argnums=0)
def _server_moves(
    server: optax.GradientTransformation, like: PyTree, *stacked: PyTree
) -> tuple[jax.Array, PyTree]:
    """The server's `[runs, parameters]` moves, from flat models, states, aggregates and a mask."""
    _, unravel = jax.flatten_util.ravel_pytree(trees.widen(like))

    def move(model: jax.Array, state: PyTree, aggregate: jax.Array, trained: jax.Array) -> PyTree:
        params = jax.tree.map(lambda new, old: new.astype(old.dtype), unravel(model), like)
        moved, new_state = server_step(server, params, state, unravel(aggregate))
        step = jax.flatten_util.ravel_pytree(trees.minus(moved, params))[0]
        return trees.select(trained, (step, new_state), (0 * step, state))

    return jax.vmap(move)(*stacked)
