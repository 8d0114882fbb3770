"""Local training: a client is a pure function, vmapped over a chunk of clients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import optimizers, placement, schedule
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model


class Broadcast(NamedTuple):
    """What the server sends to a round's clients.

    Attributes:
        params: The global model.
        stats: The model's running statistics.
        bases: The OGD bases of the client optimizer.
        seed: The run's seed.
        round: The round's number.
        work: The share of their usual steps that the clients take, or `None` for all.
        data: Replaces `Selector.data`. Only a selector's server-side functions read it.
        starts: `[slots, ...]` parameters, if each client starts from its own.
        corrections: Under SCAFFOLD, the `[slots, ...]` terms that clients add to each gradient.
    """

    params: PyTree
    stats: PyTree
    bases: list[PyTree]
    seed: jax.Array
    round: jax.Array
    work: jax.Array | None = None
    data: PyTree = None
    starts: PyTree = None
    corrections: PyTree = None

    def moved_by(self, update: PyTree) -> PyTree:
        """The parameters that a client ended its training with.

        Args:
            update: The update that the client sent.
        """
        return jax.tree.map(
            lambda p, u: (p.astype(u.dtype) + u).astype(p.dtype), self.params, update
        )


class LocalResult(NamedTuple):
    """What a client sends back.

    Attributes:
        update: The client's parameters minus the server's.
        stats: The client's running statistics.
        touched: For each table's path, `[rows]`, whether the client trained that row.
        loss: The mean loss over the examples that the client trained on.
        num_kept: How many of its examples the client was to train on.
        copy: The update again, computed apart, for a round that reports it. One more reader of
            `update` would change how XLA fuses the cohort's sum, and with that its last bits.
        gradients: If there were corrections, the mean of the client's gradients before them.
    """

    update: PyTree
    stats: PyTree
    touched: dict[str, jax.Array]
    loss: jax.Array
    num_kept: jax.Array
    copy: PyTree
    gradients: PyTree


class _Carry(NamedTuple):
    params: PyTree
    stats: PyTree
    opt_state: list[jax.Array]
    touched: dict[str, jax.Array]
    loss_sum: jax.Array
    grads_sum: PyTree


@dataclasses.dataclass(frozen=True)
class LocalTrainer:
    """Trains clients from the server's model. The fields follow from those of `fed_avg`."""

    model: Model
    optimizer: optax.GradientTransformationExtraArgs
    batch_size: int
    local_epochs: int
    round_factor_fn: Callable[[jax.Array], Any]
    table_lr: float | None

    def init_optimizer(self, params: PyTree) -> optax.OptState:
        """The state with which a client's optimizer starts each round.

        Args:
            params: The model's parameters.
        """
        return self.optimizer.init(self._dense(params))

    def train(self, sent: Broadcast, clients: Clients, chunk: jax.Array) -> LocalResult:
        """Trains a chunk of clients side by side, for as many steps as the largest needs.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            chunk: `[width]` indices of clients. `NOBODY` marks an empty slot.
        """
        sizes = jnp.where(chunk == schedule.NOBODY, 0, clients.sizes[chunk])
        num_kept = sizes if clients.keep is None else clients.num_kept(chunk)
        bits = schedule.client_bits(sent.seed, sent.round, clients.hashes[chunk])
        num_steps = self.local_epochs * schedule.num_batches(sizes, self.batch_size)
        if sent.work is not None:
            num_steps = jnp.ceil(sent.work * num_steps.astype(jnp.float32)).astype(jnp.int32)
        opt_state = self.init_optimizer(sent.params)
        shapes = {path: leaf.shape for path, leaf in trees.flatten(sent.params).items()}
        touched = {
            table.path: jnp.zeros(shapes[table.path][0], bool) for table in self.model.tables
        }
        opt_leaves = optimizers.without_bases(opt_state)
        no_grads = optax.tree.zeros_like(trees.nth(sent.corrections, 0))
        start = _Carry(sent.params, sent.stats, opt_leaves, touched, jnp.float32(0), no_grads)

        def client_step(index: jax.Array, carry: _Carry, slot: jax.Array | int) -> _Carry:
            positions, mask = schedule.batch_positions(
                bits[slot], sizes[slot], index, self.batch_size
            )
            rows = clients.offsets[chunk[slot]] + positions
            key = schedule.step_key(bits[slot], index)
            # Alone in its chunk, a client never has to wait for a larger one.
            active = None if len(chunk) == 1 else index < num_steps[slot]
            if clients.keep is not None:
                mask &= clients.keep[rows]
                active = mask.any() if active is None else mask.any() & active
                # A masked row's gradient is zero only if it is finite, so it is not even read.
                rows = jnp.where(mask, rows, rows[jnp.argmax(mask)])
            own = sent._replace(corrections=trees.nth(sent.corrections, slot))
            return self._step(own, opt_state, carry, clients.take(rows), mask, key, active)

        def chunk_step(index: jax.Array, carry: _Carry) -> _Carry:
            return jax.vmap(functools.partial(client_step, index))(carry, jnp.arange(len(chunk)))

        if len(chunk) == 1:
            alone = functools.partial(client_step, slot=0)
            last = jax.lax.fori_loop(0, num_steps[0], alone, start)
            end = jax.tree.map(lambda x: x[None], last)
        else:
            is_shared = placement.tactics().shared_first_step
            first_fn = (
                functools.partial(client_step, jnp.int32(0), start)
                if is_shared
                else lambda _: start
            )
            stacked = jax.vmap(first_fn)(jnp.arange(len(chunk)))
            end = last = jax.lax.fori_loop(int(is_shared), num_steps.max(), chunk_step, stacked)

        update = jax.tree.map(
            lambda new, old: new - old[None], trees.widen(end.params), trees.widen(sent.params)
        )
        apart = trees.widen(jax.lax.optimization_barrier((last.params, sent.params)))
        copy = jax.tree.map(
            lambda new, old: new.reshape(len(chunk), *old.shape) - old[None], *apart
        )
        num_seen = jnp.maximum(self.local_epochs * num_kept, 1).astype(jnp.float32)
        steps = jnp.maximum(num_steps, 1).astype(jnp.float32)
        grads = jax.tree.map(lambda total: total / trees.along_first(steps, total), end.grads_sum)
        loss = end.loss_sum / num_seen
        return LocalResult(update, end.stats, end.touched, loss, num_kept, copy, grads)

    def _step(
        self,
        sent: Broadcast,
        fresh_opt_state: optax.OptState,
        carry: _Carry,
        batch: tuple[PyTree, jax.Array],
        mask: jax.Array,
        key: jax.Array,
        active: jax.Array | None,
    ) -> _Carry:
        """One optimizer step of one client; a client that is not `active` stays as it is."""
        inputs, labels = batch
        mask = mask if active is None else mask & active
        small_params, small_inputs, rows = self._gather_rows(carry.params, inputs)

        def batch_loss(params: PyTree) -> tuple[jax.Array, tuple[PyTree, jax.Array]]:
            outputs, stats = self.model.training_outputs(
                params, carry.stats, small_inputs, mask, key
            )
            total = jnp.sum(self.model.loss_fn(outputs, labels), where=mask, dtype=jnp.float32)
            return total / jnp.maximum(mask.sum(), 1).astype(jnp.float32), (stats, total)

        grads, (stats, loss_sum) = jax.grad(batch_loss, has_aux=True)(small_params)
        grads_sum = None
        if sent.corrections is not None:
            wide = trees.widen(grads)
            grads_sum = optax.tree.add(carry.grads_sum, wide)
            if active is not None:
                grads_sum = trees.select(active, grads_sum, carry.grads_sum)
            grads = trees.cast_like(optax.tree.add(wide, sent.corrections), grads)

        dense = self._dense(carry.params)
        opt_state = optimizers.with_bases(fresh_opt_state, carry.opt_state, sent.bases)
        updates, opt_state = self.optimizer.update(self._dense(grads), opt_state, dense)
        decay = self.round_factor_fn(sent.round)
        updates = jax.tree.map(lambda u: u * jnp.asarray(decay, u.dtype), updates)
        new = optax.apply_updates(dense, updates), stats, optimizers.without_bases(opt_state)
        if active is not None:
            new = trees.select(active, new, (dense, carry.stats, carry.opt_state))
        dense, stats, opt_leaves = new

        tables = {}
        if self.table_lr is not None:
            old = trees.flatten(carry.params)
            row_grads = trees.flatten(grads)
            for path, at in rows.items():
                change = (-self.table_lr * decay * row_grads[path]).astype(old[path].dtype)
                change = change if active is None else jnp.where(active, change, 0)
                tables[path] = old[path].at[at].add(change)

        touched = {}
        for table in self.model.tables:
            seen = carry.touched[table.path]
            at = inputs[table.field].reshape(len(mask), -1)
            at = jnp.where(mask[:, None], at, len(seen))
            touched[table.path] = seen.at[at].set(True, mode="drop")
        params = trees.replace(dense, tables)
        return _Carry(params, stats, opt_leaves, touched, carry.loss_sum + loss_sum, grads_sum)

    def _dense(self, tree: PyTree) -> PyTree:
        """The leaves that the client optimizer trains, with `None` in place of the others."""
        if self.table_lr is None:
            return tree
        return trees.replace(tree, {table.path: None for table in self.model.tables})

    def _gather_rows(
        self, params: PyTree, inputs: PyTree
    ) -> tuple[PyTree, PyTree, dict[str, jax.Array]]:
        """Shrinks each table to the batch's rows, so that its size does not slow a step."""
        if self.table_lr is None or not self.model.tables:
            return params, inputs, {}
        leaves = trees.flatten(params)
        inputs = dict(inputs)
        rows = {}
        for table in self.model.tables:
            at = inputs[table.field]
            # Row 0 stays row 0, since it may stand for padding.
            rows[table.path] = jnp.pad(at.ravel(), (1, 0))
            inputs[table.field] = jnp.where(at == 0, 0, 1 + jnp.arange(at.size).reshape(at.shape))
        small = {path: leaves[path][at] for path, at in rows.items()}
        return trees.replace(params, small), inputs, rows
