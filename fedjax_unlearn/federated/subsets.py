"""Runs a selector over a cohort: draws each client's subset, and passes the rewards back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import placement, schedule
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.cohort import CohortResult, CohortTrainer
from fedjax_unlearn.federated.local import Broadcast
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server, as_probabilities

# Wide enough for efficient matrix products, and narrow enough to waste little on a small client.
_BLOCK_SIZE = 64


class Subsets(NamedTuple):
    """A cohort's draws. Rows of other clients have a score of 0 and are not kept.

    Attributes:
        scores: `[rows]`, the probability of keeping each example.
        keep: `[rows]`, whether it was kept.
        states: `[slots, ...]`, the selectors that gave these scores.
    """

    scores: jax.Array
    keep: jax.Array
    states: PyTree


@dataclasses.dataclass(frozen=True)
class SubsetTrainer:
    """Trains a cohort on the examples that its clients' selectors pick."""

    selector: Selector
    trainer: CohortTrainer

    def init(self, sent: Broadcast, clients: Clients) -> PyTree:
        """`[clients, ...]` initial states, each keyed by the seed and by its client's id.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
        """
        server = self._server(sent)
        keys = schedule.selector_keys(sent.seed, clients.hashes)
        blank = optax.tree.zeros_like(_Chunk(clients, jnp.zeros(1, int), {}).block(jnp.int32(0), 0))
        states = jax.vmap(lambda key: self.selector.init_fn(key, server, blank))(keys)
        return jax.tree.map(lambda x: x.astype(x.dtype), states)  # Drops weak types.

    def scores(self, sent: Broadcast, clients: Clients, states: PyTree) -> jax.Array:
        """`[rows]`, the probabilities that this round would use if everyone took part.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            states: The selectors' states, with `[clients, ...]` leaves.
        """
        self._check(sent, clients, states)
        everyone = schedule.choose_cohort(clients, sent.seed, sent.round, None)
        message = self.selector.broadcast_fn(self._server(sent))
        return self._on_devices(
            SubsetTrainer._draw, sent, clients, everyone, states, message
        ).scores

    def train(
        self, sent: Broadcast, clients: Clients, cohort: jax.Array, states: PyTree
    ) -> tuple[CohortResult, jax.Array, PyTree]:
        """Draws each client's subset, trains on it, and updates the selectors.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
            states: The selectors' states, with `[clients, ...]` leaves.

        Returns:
            The cohort's result, the `[rows]` mask of the examples trained on, and the new states.
        """
        self._check(sent, clients, states)
        message = self.selector.broadcast_fn(self._server(sent))
        before = _take(states, cohort)
        subsets = self._on_devices(SubsetTrainer._draw, sent, clients, cohort, before, message)
        subsets = subsets._replace(keep=subsets.keep > 0)
        chosen = clients._replace(keep=subsets.keep)
        after = subsets.states
        judge_fn = self.selector.judge_fn
        if judge_fn:
            trainer = dataclasses.replace(
                self.trainer, judge_fn=lambda trained: judge_fn(self._server(trained))
            )
            result = trainer.train(sent, chosen, cohort)
            full = dataclasses.replace(trainer, keep_updates=False).train(sent, clients, cohort)
            rewards = jax.tree.map(jnp.subtract, result.slots.judged, full.slots.judged)
            after = self._on_devices(
                SubsetTrainer._learn, sent, clients, cohort, subsets, message, rewards
            )
        else:
            result = self.trainer.train(sent, chosen, cohort)

        finite = cohort != NOBODY
        for leaf in jax.tree.leaves(after):
            finite &= jnp.isfinite(leaf).reshape(len(cohort), -1).all(1)
        return result, subsets.keep, _put(states, jnp.where(finite, cohort, NOBODY), after)

    def _check(self, sent: Broadcast, clients: Clients, states: PyTree) -> None:
        def shapes(tree: PyTree) -> list[tuple[int, ...]]:
            return [leaf.shape for leaf in jax.tree.leaves(tree)]

        if shapes(states) != shapes(jax.eval_shape(self.init, sent, clients)):
            raise ValueError(
                "The state does not hold one selector for each of these clients. "
                "Make it with `algorithm.init(seed, clients)`."
            )

    def _server(self, sent: Broadcast) -> Server:
        local = dataclasses.replace(self.trainer.local, local_epochs=1)

        def train_fn(server: Server, own: Clients, num_examples: Any) -> Server:
            work = jnp.float32(num_examples) / jnp.maximum(own.sizes[0], 1).astype(jnp.float32)
            start = sent._replace(params=server.params, stats=server.stats, work=work)
            end = local.train(start, own, jnp.zeros(1, jnp.int32))
            update, stats = jax.tree.map(lambda x: x[0], (end.update, end.stats))
            return server._replace(params=start.moved_by(update), stats=stats)

        data = jax.tree.map(jnp.asarray, self.selector.data if sent.data is None else sent.data)
        return Server(local.model, sent.params, sent.stats, sent.round, data, train_fn)

    def _draw(
        self,
        sent: Broadcast,
        clients: Clients,
        cohort: jax.Array,
        states: PyTree,
        message: PyTree,
        slots: jax.Array,
    ) -> Subsets:
        """Measures, fits, scores and draws, from `[slots, ...]` states."""
        selector, num_rows = self.selector, len(clients.labels)

        def measure(block: Block, *_: Any) -> PyTree:
            return selector.measure_fn(message, block)

        def score(block: Block, bits: jax.Array, state: PyTree) -> tuple[jax.Array, jax.Array]:
            scores = as_probabilities(selector.score_fn(state, message, block))
            scores = jnp.broadcast_to(scores, block.mask.shape)
            return scores, (schedule.keep_draws(bits, block.positions) < scores).astype(jnp.uint8)

        def add_chunk(at: jax.Array, chunk: jax.Array, so_far: Any) -> Any:
            (drawn, fitted), measured = so_far
            measured = _Chunk(clients, chunk, {}).write(measured, measure)
            examples = _Chunk(clients, chunk, {"measured": measured})
            own = examples.map(
                lambda client, state: selector.fit_fn(state, message, client), _take(states, at)
            )
            bits = schedule.client_bits(sent.seed, sent.round, clients.hashes[chunk])
            return (examples.write(drawn, score, bits, own), _put(fitted, at, own)), measured

        like = jax.eval_shape(lambda: measure(_Chunk(clients, cohort, {}).block(cohort[0], 0)))
        measured = jax.tree.map(lambda x: jnp.zeros((num_rows, *x.shape[1:]), x.dtype), like)
        drawn = jnp.zeros(num_rows, jnp.float32), jnp.zeros(num_rows, jnp.uint8)
        start = (drawn, jax.tree.map(jnp.zeros_like, states)), measured
        ((scores, keep), fitted), _ = _fold_chunks(add_chunk, start, cohort, slots)
        return Subsets(scores, keep, fitted)

    def _learn(
        self,
        sent: Broadcast,
        clients: Clients,
        cohort: jax.Array,
        subsets: Subsets,
        message: PyTree,
        rewards: PyTree,
        slots: jax.Array,
    ) -> PyTree:
        """The `[slots, ...]` states after each has had its reward."""

        def add_chunk(at: jax.Array, chunk: jax.Array, so_far: Any) -> Any:
            examples = _Chunk(clients, chunk, {"scores": subsets.scores, "keep": subsets.keep})
            own = examples.map(
                lambda client, state, gain: self.selector.update_fn(state, message, client, gain),
                *_take((subsets.states, rewards), at),
            )
            return _put(so_far, at, own)

        start = jax.tree.map(jnp.zeros_like, subsets.states)
        return _fold_chunks(add_chunk, start, cohort, slots)

    def _on_devices(
        self, fn: Callable[..., Any], sent: Broadcast, clients: Clients, cohort: Any, *args: Any
    ) -> Any:
        """Sums `fn` over the devices. Each is given its own slots, and leaves the rest at zero."""

        def with_trainer(trainer: CohortTrainer, *args: Any) -> Any:
            return fn(dataclasses.replace(self, trainer=trainer), *args)

        return self.trainer.on_devices(with_trainer, sent, clients, cohort, *args)


class _Chunk(NamedTuple):
    """`[width]` clients side by side, with `[rows, ...]` values for more fields of a `Block`."""

    clients: Clients
    members: jax.Array
    columns: dict[str, PyTree]

    def block(self, member: jax.Array, index: Any) -> Block:
        positions = index * _BLOCK_SIZE + jnp.arange(_BLOCK_SIZE)
        mask = (positions < self.clients.sizes[member]) & (member != NOBODY)
        # Padding repeats the client's own first row, so nobody else's NaN can reach it.
        rows = self.clients.offsets[member] + jnp.where(mask, positions, 0)
        if self.clients.keep is not None:
            mask &= self.clients.keep[rows]
        return Block(*self.clients.take(rows), positions, mask, **_take(self.columns, rows))

    def map(self, fn: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
        """`fn(client, *its own of stacked)` for each member."""
        num_blocks = self._num_blocks()

        def one(member: jax.Array, *own: PyTree) -> PyTree:
            block_fn = functools.partial(self.block, member)
            return fn(Client(self.clients.hashes[member], num_blocks, block_fn), *own)

        return placement.side_by_side(one, self.members, *stacked)

    def write(self, columns: PyTree, fn: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
        """Sets the members' rows of `columns` to `fn(block, *its own of stacked)`."""

        def add_block(index: jax.Array, columns: PyTree) -> PyTree:
            def one(member: jax.Array, *own: PyTree) -> tuple[jax.Array, PyTree]:
                block = self.block(member, index)
                rows = self.clients.offsets[member] + block.positions
                return jnp.where(block.mask, rows, NOBODY), fn(block, *own)

            return _put(columns, *placement.side_by_side(one, self.members, *stacked))

        return jax.lax.fori_loop(0, self._num_blocks(), add_block, columns)

    def _num_blocks(self) -> jax.Array:
        sizes = jnp.where(self.members == NOBODY, 0, self.clients.sizes[self.members])
        return schedule.num_batches(sizes.max(), _BLOCK_SIZE)


def _fold_chunks(fn: Callable[..., Any], start: Any, cohort: jax.Array, slots: jax.Array) -> Any:
    """Folds `fn(slot numbers, clients, so_far)` over one device's `[chunks, width]` slots."""

    def add_chunk(index: jax.Array, so_far: Any) -> Any:
        at = slots[index]
        return fn(at, jnp.where(at == NOBODY, NOBODY, cohort[at]), so_far)

    return jax.lax.fori_loop(0, jnp.sum(slots[:, 0] != NOBODY), add_chunk, start)


def _take(tree: PyTree, at: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x).at[at].get(mode="clip"), tree)


def _put(tree: PyTree, at: jax.Array, values: PyTree) -> PyTree:
    """Sets entries along the first axis, except where `at` is `NOBODY`."""

    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.asarray(old).at[jnp.where(at == NOBODY, len(old), at)].set(new, mode="drop")

    return jax.tree.map(put, tree, values)
