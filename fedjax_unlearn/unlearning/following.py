"""Follows runs that never had the leavers beside the stored run, for our own methods.

The runs stay on the device, and the new history is written a block of rounds behind them. So the
host waits for the device only once a block.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState, Table, aggregation, optimizers, records
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.backlog import Backlog, fetch
from fedjax_unlearn.federated.history import size_of
from fedjax_unlearn.federated.pending import Pending
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.federated.shares import ByClient, rounded, shares_in
from fedjax_unlearn.unlearning.request import Request


class Runs(NamedTuple):
    """Where some runs are. The last is the answer, and the others serve to estimate its error.

    Attributes:
        distances: `[runs, parameters]`, each run's `d = w − ŵ` from the stored model.
        opt_states: The server optimizer's states of the stored run, and then of each run.
    """

    distances: jax.Array
    opt_states: PyTree


class Round(NamedTuple):
    """What stands for a stored round in the runs without the leavers.

    A run's push is added to each update of `rest` or, if that is `None`, of `trained`.

    Attributes:
        stored: The stored round.
        rest: That round without the leavers, if its updates are used.
        trained: The clients that trained again, from the last run's model.
    """

    stored: RoundRecord
    rest: RoundRecord | None = None
    trained: Pending | None = None


class Follower:
    """Moves some runs through the stored rounds, and logs the last run in the new history.

    The server's optimizer runs on the stored aggregates and on each run's. A distance grows by the
    difference of the moves, so whatever else moved the stored model, such as an earlier correction,
    is carried over.

    Args:
        state: The trained state.
        request: The request.
        num_runs: How many runs to follow.

    Attributes:
        runs: The runs, after the rounds that have been followed.
        like: The trained parameters, on the device.
    """

    def __init__(self, state: ServerState, request: Request, num_runs: int) -> None:
        self._state = fetch(state)
        self._request = request
        self._federation = federation = request.retained.federation
        self._keep: np.ndarray | None = None
        self._backlog = Backlog[Round]()
        self._measured: dict[int, ByClient] = {}
        params = self._state.params
        zeros: Any = np.zeros((num_runs, optax.tree.size(params)), trees.ravel(params).dtype)
        fresh = _stacked(federation.recipe.server_optimizer, self._state, num_runs + 1)
        self._nobody = fetch(_zero_totals(params, federation.model.tables))
        self.like, self._fresh, self._idle = self.place((params, Runs(zeros, fresh), self._nobody))
        self.runs = self._fresh

    def place(self, tree: PyTree) -> PyTree:
        """Puts arrays on the devices that the runs are on.

        Args:
            tree: A pytree of arrays.
        """
        return self._federation.backend.place(self._federation.recipe, tree)

    def pass_over(self, stored: RoundRecord) -> None:
        """Takes note of a round before the leavers' first, which is the same in every run.

        Args:
            stored: The stored round.
        """
        self.note_subsets(stored)
        if jax.tree.leaves(self.runs.opt_states):
            self.runs = self.advanced(self.runs, Round(stored, stored), self._fresh.distances)[0]

    def note_subsets(self, rest: RoundRecord) -> None:
        """Notes the examples that selectors picked, on which `train` then trains.

        Args:
            rest: A stored round without the leavers.
        """
        if rest.keep is not None:
            # A client that takes a leaver's slot trains on the subset that it last drew.
            clients = self._federation.clients
            keep = np.ones(len(clients.labels), bool) if self._keep is None else self._keep.copy()
            keep[clients.rows_of(records.find(rest, clients), rest.sizes)] = rest.keep
            self._keep = keep

    def train(
        self, stored: RoundRecord, runs: Runs, cohort: np.ndarray, starts: PyTree = None
    ) -> Pending:
        """Has clients train on a stored round's batches, from the model of the last run.

        Args:
            stored: The stored round.
            runs: The runs at the start of that round.
            cohort: The clients' indices among the retained clients.
            starts: `[len(cohort), ...]`, each client's own parameters to start from instead.
        """
        params = stored.params
        if starts is None:
            params = _model_at(self.like, trees.ravel(params), runs.distances)
        state = self._state._replace(params=params, stats=stored.stats, round=stored.round)
        is_needed = any(x is not None for x in (stored.updates, starts, self._request.shares))
        return self._request.retained.start(
            state, cohort, keep=self._keep, starts=starts, updates=is_needed, aggregated=True
        )

    def advanced(self, runs: Runs, round: Round, pushes: jax.Array) -> tuple[Runs, jax.Array]:
        """Takes the server's step in the stored run and in each run. Nothing is logged.

        Args:
            runs: The runs at the start of the round.
            round: The round.
            pushes: `[runs, parameters]`, what each run adds to every update.

        Returns:
            The runs after the round, and the last run's distance before it, with its push.
        """
        stored, rest, trained = round
        if stored.round in self._request.history.optimizer_resets:
            states = optimizers.reset(runs.opt_states, self._fresh.opt_states)
            runs = runs._replace(opt_states=states)
        sums = stored.totals, self._nobody if rest is None else rest.totals
        return _advanced(
            self._federation.recipe.server_optimizer,
            self._federation.model.tables,
            self.like,
            runs,
            np.stack([trees.ravel(one) for one in (stored.params, *(x.updates for x in sums))]),
            [own._replace(updates=None, weight=np.float32(own.weight)) for own in sums],
            trained.totals if trained else self._idle,
            np.bool_(rest is None),
            pushes,
        )

    def follow(self, round: Round, pushes: jax.Array) -> None:
        """Advances `runs` by a round, and logs that round.

        Args:
            round: The round.
            pushes: `[runs, parameters]`, what each run adds to every update.
        """
        self.runs, last = self.advanced(self.runs, round, pushes)
        if not self._request.rewrite:
            self._request.log_fn(round.stored)
            return
        arrays = last, round.trained and round.trained.parts
        self._log(self._backlog.put(arrays, round, size_of(round[:2])))

    def finish(self) -> tuple[ServerState, list[PyTree]]:
        """Completes the new history. Gives the last run's state, and each run's parameters."""
        self._log(self._backlog.drain())
        if self._request.shares is not None:
            self._request.shares = self._request.shares.remeasured(self._measured)
        distances, opt_states = fetch(self.runs)
        models = [self._moved(self._state.params, distance) for distance in distances]
        state = self._state._replace(params=models[-1], opt_state=trees.nth(opt_states, -1))
        return jax.device_put(state), models

    def _log(self, due: Sequence[tuple[Any, Round]]) -> None:
        request = self._request
        for ((distance, push), parts), (stored, rest, trained) in due:
            fresh = trained and trained.record_fn(parts)
            if rest is None:
                new = _pushed(fresh, push)
            else:
                new = _pushed(rest, push)
                new = new if fresh is None else records.join([new, fresh])
            if fresh is not None and request.shares is not None:
                found = shares_in(fresh if rest is None else fresh._replace(totals=new.totals))
                added = {c: own for c, own in found.items() if c not in stored.cohort.tolist()}
                if added:
                    request.shares = request.shares.joined_by(stored.round, added)
                if rest is None and stored.round in request.shares.marks:
                    self._measured[stored.round] = rounded(found)
            params = self._moved(stored.params, distance)
            updates = None if stored.updates is None else new.updates
            request.log_fn(new._replace(params=params, updates=updates, estimated=True))

    def _moved(self, params: PyTree, distance: np.ndarray) -> PyTree:
        like = self._state.params
        return trees.cast_like(trees.unravel(trees.ravel(params) - distance, like), like)


def _pushed(record: Any, push: np.ndarray) -> RoundRecord:
    """Adds a vector to every client's update in a round."""
    if not push.any():
        return record
    totals = _with_push(record.totals, push)
    if record.updates is not None:
        record = records.with_matrix(record, records.as_matrix(record) + push)
    return record._replace(totals=totals)


def _with_push(totals: Totals, push: Any) -> Totals:
    updates = trees.map_named(
        lambda path, total, each: total + aggregation.weight_of(totals, path, total) * each,
        totals.updates,
        trees.unravel(push, totals.updates),
    )
    return totals._replace(updates=updates)


def _stacked(server: optax.GradientTransformation, state: ServerState, count: int) -> PyTree:
    """The server optimizer's state before round 0, with today's OGD bases, once for each run."""
    fresh = server.init(state.params)
    fresh = optimizers.with_bases(
        fresh, optimizers.without_bases(fresh), optimizers.only_bases(state.opt_state)
    )
    return jax.tree.map(lambda x: np.stack([x] * count), fresh)


_zero_totals = jax.jit(aggregation.zero_totals, static_argnums=1)


@jax.jit
def _model_at(like: PyTree, model: jax.Array, distances: jax.Array) -> PyTree:
    return trees.cast_like(trees.unravel(model - distances[-1], like), like)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advanced(
    server: optax.GradientTransformation,
    tables: tuple[Table, ...],
    like: PyTree,
    runs: Runs,
    vectors: jax.Array,
    weights: Sequence[Totals],
    trained: Totals,
    is_real: jax.Array,
    pushes: jax.Array,
) -> tuple[Runs, jax.Array]:
    """`vectors` are the stored model and the sums that belong to `weights`, in one transfer."""
    stored, rest = (
        own._replace(updates=trees.unravel(sums, like))
        for own, sums in zip(weights, vectors[1:], strict=True)
    )

    def totals_of(push: jax.Array) -> Totals:
        moved, kept = trees.select(is_real, (trained, rest), (rest, trained))
        return optax.tree.add(_with_push(moved, push), kept)

    def step(distance: jax.Array, state: PyTree, totals: Totals) -> PyTree:
        params = trees.cast_like(trees.unravel(vectors[0] - distance, like), like)
        moved, new_state = server_step(server, params, state, aggregation.aggregate(totals, tables))
        move = trees.ravel_on_device(trees.minus(moved, params))
        return trees.select(totals.weight > 0, (move, new_state), (jnp.zeros_like(move), state))

    everyone = jax.tree.map(
        lambda first, others: jnp.concatenate([first[None], others]),
        (jnp.zeros_like(vectors[0]), stored),
        (runs.distances, jax.vmap(totals_of)(pushes)),
    )
    moves, opt_states = jax.vmap(step)(everyone[0], runs.opt_states, everyone[1])
    last = jnp.stack([runs.distances[-1], pushes[-1]])
    return Runs(runs.distances + (moves[:1] - moves[1:]), opt_states), last
