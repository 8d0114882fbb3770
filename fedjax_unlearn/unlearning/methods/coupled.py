"""Coupled replay: follows the run that never had the leavers, beside the stored one."""

import functools
from collections.abc import Sequence

import jax
import jax.flatten_util
import numpy as np
import optax

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Clients, Model, ServerState, aggregation, optimizers, records
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

REPLICATES = 2
# A probe spans at least so many typical updates. A narrower one measures the kinks of ReLU and
# max pooling, and not curvature.
_PROBE = 8
# Where an update has more local steps than this, so wide a probe would be biased, and is narrowed.
_SHORT_UPDATE = 20
# A push may be this share of the distance in any direction, and more only along the distance.
_FREE_PUSH = 0.4
# Beside a loss that is all but zero, any change would look large.
_EXAMPLES_CHECKED, _LEAST_LOSS = 64, 0.1


@factory
def coupled(witnesses: int = 1, last_rounds: int = 1) -> Method:
    """Estimates each round of the retraining from the stored round and a few clients.

    The method is our own. Retraining with the same seed sees the same batches, so its model `ŵ`
    stays near the stored `w`, and the stored aggregate is a control variate. With `d = w − ŵ`, a
    round's aggregate without the leavers is `A(w) + p`. The push `p = A(ŵ) − A(w)` is measured on a
    few retained clients, the witnesses, by a central difference of their updates:
    `p ≈ (Δ_k(w − d/2 − s·d/2) − Δ_k(w − d/2 + s·d/2)) / s`.

    A client that takes a leaver's cohort slot trains from `ŵ`, and the federation's own server
    optimizer takes the result. So any loss and any optax chains work. Two replicates have different
    witnesses: their mean is the answer, and half their difference gives `estimated_error`, which
    sees noise but not bias. The new history holds `ŵ`, so the next request starts from a run
    without these leavers.

    Bae et al., "Training Data Attribution via Approximate Unrolled Differentiation", also follow a
    training trajectory, by derivatives where we use finite differences.

    Args:
        witnesses: Retained clients that stand for a round's cohort, in each replicate.
        last_rounds: The last rounds, which every retained client of the cohort trains again.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(coupled()))
        C1's loss: 1.11 -> 2.20 (retrained: 2.06)
    """
    if witnesses < 1 or last_rounds < 0:
        raise InputError("witnesses must be 1 or more, and last_rounds 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        coupling = _Coupling(state, request, witnesses)
        num_rounds = 0
        for stored in request.records_fn():
            rest = request.replay.without_leavers(stored)
            if num_rounds or rest is not stored:
                # Witnesses train twice in each replicate, so a small cohort is cheaper whole.
                is_small = len(rest.cohort) <= 2 * REPLICATES * witnesses
                is_last = stored.round >= request.history.stop - last_rounds
                request.log_fn(coupling.follow(stored, rest, exactly=is_small or is_last))
                num_rounds += 1
            else:
                coupling.share(stored)
        if not num_rounds:
            return state, {"rounds": 0, "estimated_error": 0.0}
        moved = coupling.result()
        info = {"rounds": num_rounds, "estimated_error": coupling.error()}
        if request.model.loss_fn is tasks.next_token_loss:
            info["harm"] = _harm(request.model, request.retained.clients, request.key, state, moved)
        return moved, info

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True)


def _harm(
    model: Model, retained: Clients, key: jax.Array, before: ServerState, after: ServerState
) -> float:
    """The share by which a removal has raised the loss on a sample of retained examples.

    A witness says nothing of what another client has memorised, so both replicates can miss this
    harm.
    """
    examples = sampling.sample_examples(retained, _EXAMPLES_CHECKED, key)
    old, new = (evaluate(model, x.params, x.stats, *examples)[1].mean() for x in (before, after))
    return float(np.nan_to_num((new - old) / max(old, _LEAST_LOSS), nan=1.0).clip(max=1e3))


class _Coupling:
    """The replicates' distances from the stored run, as `[replicates, parameters]` on the host.

    The server's optimizer runs on the stored aggregates, on each replicate's and on their mean. A
    distance grows by the difference of the moves, so whatever else moved the stored model, such as
    an earlier correction, is carried over.
    """

    def __init__(self, state: ServerState, request: Request, witnesses: int) -> None:
        self._state = jax.device_get(state)
        self._request = request
        self._witnesses = witnesses
        self._retained = request.retained
        self._like = self._state.params
        self._server = self._retained.federation.recipe.server_optimizer
        self._sampler = sampling.RoundRobin(self._retained.clients, request.key)
        self._distances = np.zeros((REPLICATES, optax.tree.size(self._like)), np.float32)
        self._squares = np.zeros_like(self._distances[0])
        self._num_seen = 0
        self._keep: np.ndarray | None = None
        self._fresh = self._opt_states = _stacked(self._server, self._like, self._state.opt_state)

    def share(self, stored: RoundRecord) -> None:
        """Takes note of a round before the leavers' first, which is the same in both runs."""
        aggregate = self._see(stored, stored)
        if jax.tree.leaves(self._fresh):
            self._advance(stored, aggregate, [stored] * (REPLICATES + 1))

    def follow(self, stored: RoundRecord, rest: RoundRecord, exactly: bool) -> RoundRecord:
        """Advances the replicates by a round, and returns that round of the new history."""
        aggregate = self._see(stored, rest)
        clients = self._retained.clients
        start = self._moved(stored, self._distances.mean(0))
        full = stored.updates is not None
        cohort = records.find(rest, clients)
        newcomers = cohort[:0]
        free = len(stored.cohort) - len(rest.cohort)
        if free and self._request.training.clients_per_round is not None:
            (sampled,) = self._retained.federation.cohorts(start.seed, [stored.round])
            newcomers = sampled[~np.isin(sampled, cohort)][-free:]
        if exactly:
            everyone = np.concatenate([cohort, newcomers])
            # The replicates are equal until the first round that witnesses estimate.
            distinct = (
                self._distances if np.ptp(self._distances, axis=0).any() else self._distances[:1]
            )
            rounds = [
                self._retained.train(
                    self._moved(stored, d), everyone, keep=self._keep, updates=full
                )
                for d in distinct
            ]
            rounds = [*rounds * (REPLICATES // len(rounds)), _mean(rounds)]
        else:
            pushes = self._pushes(rest)
            rounds = [_pushed(rest, push) for push in (*pushes, pushes.mean(0))]
            if len(newcomers):
                theirs = self._retained.train(start, newcomers, keep=self._keep, updates=full)
                rounds = [records.join([one, theirs]) for one in rounds]
        self._advance(stored, aggregate, rounds)
        return rounds[-1]._replace(params=start.params, estimated=True)

    def result(self) -> ServerState:
        """The state that the mean of the replicates ends in."""
        params = self._tree(trees.ravel(self._like) - self._distances.mean(0))
        opt_state = trees.nth(jax.device_get(self._opt_states), -1)
        return jax.device_put(self._state._replace(params=params, opt_state=opt_state))

    def error(self) -> float:
        """Half the replicates' difference over the size of the change, in the leavers' outputs."""
        moves = [*self._distances, self._distances.mean(0), 0 * self._distances[0]]
        leavers = self._request.leavers
        if leavers is not None:
            model = self._request.model
            task = tasks.task_of(leavers.clients.labels)
            now = trees.ravel(self._like)
            inputs, labels = leavers.clients.read(leavers.clients.rows_of(leavers.indices))
            stats = self._state.stats
            moves = [evaluate(model, self._tree(now - d), stats, inputs, labels)[0] for d in moves]
            # A model with a loss of its own may have any outputs, which then count as they are.
            has_logits = moves[0].ndim > labels.ndim and moves[0].shape[-1] > 1
            if task is not tasks.REGRESSION and has_logits:
                moves = [task.prediction_fn(logits, labels) for logits in moves]
        noise = np.linalg.norm(moves[0] - moves[1]) / 2
        change = np.linalg.norm(moves[2] - moves[3])
        return float(np.nan_to_num(noise / max(change, 1e-30), nan=1.0).clip(max=1e3))

    def _see(self, stored: RoundRecord, rest: RoundRecord) -> np.ndarray:
        """A stored round's aggregate. It also notes the examples that selectors picked."""
        if rest.keep is not None:
            # A client that takes a leaver's slot trains on the subset that it last drew.
            clients = self._retained.clients
            self._keep = np.ones(len(clients.labels), bool) if self._keep is None else self._keep
            self._keep[clients.rows_of(records.find(rest, clients), rest.sizes)] = rest.keep
        aggregate = self._aggregate(stored)
        self._squares += aggregate**2
        self._num_seen += 1
        return aggregate

    def _pushes(self, rest: RoundRecord) -> np.ndarray:
        """`[replicates, parameters]`, what the cohort's mean update gains at each replicate."""
        distances, count = self._distances, self._witnesses
        lengths = np.linalg.norm(distances, axis=1, keepdims=True)
        if not lengths.all():
            return np.zeros_like(distances)
        recipe = self._retained.federation.recipe
        steps = (
            recipe.local_epochs * np.average(rest.sizes, weights=rest.weights) / recipe.batch_size
        )
        width = _PROBE * np.median(rest.norms) * min(1, _SHORT_UPDATE / float(steps))
        spans = np.maximum(1, width / lengths)
        middles = trees.ravel(rest.params) - distances / 2
        ends = np.stack([middles - spans * distances / 2, middles + spans * distances / 2], 1)
        starts = [self._tree(end) for own in ends for _ in range(count) for end in own]
        cohort = np.repeat(self._sampler.take(rest, REPLICATES * count), 2)
        found = self._retained.train(self._moved(rest, 0), cohort, keep=self._keep, starts=starts)
        if len(found.cohort) < len(cohort):  # A probe diverged.
            return np.zeros_like(distances)
        updates = records.as_matrix(found).reshape(REPLICATES, count, 2, -1).mean(1)
        pushes = (updates[:, 0] - updates[:, 1]) / spans

        # A witness is far less stable than its cohort's mean. Unclipped, its noise in dead units
        # is blown up by an adaptive server; unscaled, one unstable round spoils every later one.
        limit = np.sqrt(self._squares / self._num_seen)
        pushes = pushes.clip(-limit, limit)
        sizes = np.maximum(np.linalg.norm(pushes, axis=1, keepdims=True), 1e-15)
        along = np.sum(pushes * distances, 1, keepdims=True) / sizes
        return pushes * np.minimum(1, np.maximum(_FREE_PUSH * lengths, along) / sizes)

    def _advance(
        self, stored: RoundRecord, aggregate: np.ndarray, rounds: Sequence[RoundRecord]
    ) -> None:
        """Takes the server's step in the stored run, in each replicate, and in their mean."""
        if stored.round in self._request.history.optimizer_resets:
            self._opt_states = optimizers.reset(self._opt_states, self._fresh)
        distances = [0 * aggregate, *self._distances, self._distances.mean(0)]
        moves, self._opt_states = _server_moves(
            self._server,
            self._like,
            trees.ravel(stored.params) - np.stack(distances),
            self._opt_states,
            np.stack([aggregate, *map(self._aggregate, rounds)]),
            np.array([one.totals.weight > 0 for one in (stored, *rounds)]),
        )
        moves = np.asarray(moves)
        self._distances += moves[0] - moves[1:-1]

    def _aggregate(self, record: RoundRecord) -> np.ndarray:
        tables = self._request.model.tables
        if tables:
            return trees.ravel(aggregation.aggregate(record.totals, tables))
        return trees.ravel(record.totals.updates) / (record.totals.weight or np.float32(1))

    def _moved(self, record: RoundRecord, distance: np.ndarray | int) -> ServerState:
        params = self._tree(trees.ravel(record.params) - distance)
        return self._state._replace(params=params, stats=record.stats, round=record.round)

    def _tree(self, vector: np.ndarray) -> PyTree:
        leaves = trees.unravel(vector, self._like)
        return jax.tree.map(lambda new, old: new.astype(old.dtype, copy=False), leaves, self._like)


def _pushed(record: RoundRecord, push: np.ndarray) -> RoundRecord:
    """The record with `push` added to every client's update."""
    if record.updates is not None:
        return records.with_matrix(record, records.as_matrix(record) + push)
    totals = record.totals
    updates = trees.map_named(
        lambda path, total, each: total + aggregation.weight_of(totals, path, total) * each,
        totals.updates,
        trees.unravel(push, totals.updates),
    )
    return record._replace(totals=totals._replace(updates=updates))


def _mean(rounds: Sequence[RoundRecord]) -> RoundRecord:
    """Averages one round over several starts. If the cohorts differ, it gives the first."""
    if len({one.cohort.tobytes() for one in rounds}) > 1:
        return rounds[0]
    parts = [(one.totals, one.updates and one.updates.values) for one in rounds]
    totals, values = jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *parts)
    first = rounds[0]
    return first._replace(
        totals=totals, updates=first.updates and first.updates._replace(values=values)
    )


def _stacked(server: optax.GradientTransformation, like: PyTree, now: PyTree) -> PyTree:
    """The server optimizer's state before round 0, with today's OGD bases, once for each run."""
    fresh = server.init(like)
    fresh = optimizers.with_bases(
        fresh, optimizers.without_bases(fresh), optimizers.only_bases(now)
    )
    return jax.tree.map(lambda x: np.stack([x] * (REPLICATES + 2)), fresh)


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
