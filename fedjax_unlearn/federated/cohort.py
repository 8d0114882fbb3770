"""Trains a whole cohort: a loop over chunks on each device, and a sum over the devices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import aggregation, placement
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.local import Broadcast, LocalResult, LocalTrainer
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.schedule import NOBODY


class Slots(NamedTuple):
    """What each client of a cohort did. Every leaf is `[slots, ...]`.

    Attributes:
        weights: The client's weight in the aggregate. It is zero for an empty slot, for a client
            that kept no example, and for an update that is not finite.
        norms: The norm of the client's update.
        losses: The client's mean training loss.
        updates: The client's update, if updates are kept.
        touched: The rows of each table that the client trained, if updates are kept.
        num_kept: How many examples the client trained on, if that may be fewer than it has.
        judged: What a selector's `judge_fn` gave for the client's trained model.
        effective: Under another rule than the mean, what a history keeps in place of the update.
        gradients: Under SCAFFOLD, the mean of the client's gradients.
    """

    weights: jax.Array
    norms: jax.Array
    losses: jax.Array
    updates: PyTree = None
    touched: dict[str, jax.Array] | None = None
    num_kept: jax.Array | None = None
    judged: PyTree = None
    effective: PyTree = None
    gradients: PyTree = None

    def without_updates(self) -> "Slots":
        """The slots without what takes a model's size for each client."""
        return self._replace(updates=None, touched=None, effective=None)


class CohortResult(NamedTuple):
    """A cohort's totals, the weighted sum of its statistics, and each client's part."""

    totals: Totals
    stats_sum: PyTree
    slots: Slots


@dataclasses.dataclass(frozen=True)
class CohortTrainer:
    """Runs a `LocalTrainer` over a cohort.

    `judge_fn` gets the broadcast with a client's trained model in it, and fills `Slots.judged`.
    The other fields are arguments of `fed_avg`.
    """

    local: LocalTrainer
    weighting: str
    chunk_size: int | None
    mesh: Mesh
    keep_updates: bool
    update_transform: optax.GradientTransformation | None = None
    judge_fn: Callable[[Broadcast], PyTree] | None = None

    def train(self, sent: Broadcast, clients: Clients, cohort: jax.Array) -> CohortResult:
        """Trains every client of a cohort.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
        """
        return self.on_devices(CohortTrainer._train_slots, sent, clients, cohort)

    def on_devices(
        self, fn: Callable[..., Any], sent: Broadcast, clients: Clients, cohort: Any, *args: Any
    ) -> Any:
        """Runs a function on each device's share of a cohort, and sums the results.

        Args:
            fn: `(trainer, sent, clients, cohort, *args, slots) -> arrays`, for a device's
                `[chunks, width]` slots.
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
            *args: Passed on to `fn`.
        """

        # Frozen leaves go in as arguments: a device cannot index one that is only closed over.
        def with_model(model: Model, *args: Any) -> Any:
            local = dataclasses.replace(self.local, model=model)
            return fn(dataclasses.replace(self, local=local), *args)

        slots = self.deal(sent, clients, cohort)
        arguments = (sent, clients, cohort, *args)
        return placement.sum_over_devices(
            with_model, self.mesh, slots, self.local.model, *arguments
        )

    def deal(self, sent: Broadcast, clients: Clients, cohort: jax.Array) -> jax.Array:
        """`[devices, chunks, width]` slot numbers: where each client runs, and in which chunk.

        Args:
            sent: What the server sent to the round's clients.
            clients: The packed clients.
            cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
        """
        width = placement.chunk_width(self.chunk_size, sent.params, len(cohort), self.mesh)
        sizes = jnp.where(cohort == NOBODY, 0, clients.sizes[cohort])
        return placement.deal(sizes, width, self.mesh.size)

    def _train_slots(
        self, sent: Broadcast, clients: Clients, cohort: jax.Array, slots: jax.Array
    ) -> CohortResult:
        """Trains one device's `[chunks, width]` slots. Other devices' slots are left at zero."""

        def add_chunk(index: jax.Array, so_far: CohortResult) -> CohortResult:
            at = slots[index]
            starts, corrections = trees.nth((sent.starts, sent.corrections), at)
            own = sent._replace(starts=starts, corrections=corrections)
            new = self._train_chunk(own, clients, jnp.where(at == NOBODY, NOBODY, cohort[at]))
            at = jnp.where(at == NOBODY, len(cohort), at)
            return CohortResult(
                optax.tree.add(so_far.totals, new.totals),
                optax.tree.add(so_far.stats_sum, new.stats_sum),
                jax.tree.map(lambda a, b: a.at[at].set(b, mode="drop"), so_far.slots, new.slots),
            )

        num_chunks = jnp.sum(slots[:, 0] != NOBODY)
        nothing = self._nothing(sent, clients, len(cohort))
        return jax.lax.fori_loop(0, num_chunks, add_chunk, nothing)

    def _train_chunk(self, sent: Broadcast, clients: Clients, chunk: jax.Array) -> CohortResult:
        result = self._train_locally(sent, clients, chunk)
        stats = trees.widen(result.stats)
        norms = jax.vmap(optax.tree.norm)(result.update).astype(jnp.float32)
        finite = jnp.isfinite(norms)
        for leaf in jax.tree.leaves(stats):
            finite &= jnp.isfinite(leaf).reshape(len(chunk), -1).all(1)
        sizes = result.num_kept if self.weighting == "examples" else 1
        weights = jnp.where(finite & (result.num_kept > 0), sizes, 0).astype(jnp.float32)

        slots = Slots(weights, norms, result.loss, gradients=result.gradients)
        if clients.keep is not None:
            slots = slots._replace(num_kept=result.num_kept)
        judge_fn = self.judge_fn
        if judge_fn:
            judged = placement.side_by_side(
                lambda update, stats: judge_fn(
                    sent._replace(params=sent.moved_by(update), stats=stats)
                ),
                result.update,
                result.stats,
            )
            slots = slots._replace(judged=judged)
        if self.keep_updates:
            touched = jax.tree.map(lambda seen: seen.astype(jnp.float32), result.touched)
            slots = slots._replace(updates=result.copy, touched=touched)
        return CohortResult(
            aggregation.sum_updates(result.update, result.touched, weights),
            jax.tree.map(lambda leaf: aggregation.weighted_sum(leaf, weights), stats),
            slots,
        )

    def _train_locally(self, sent: Broadcast, clients: Clients, chunk: jax.Array) -> LocalResult:
        def train_from(params: PyTree, member: jax.Array) -> LocalResult:
            return trees.nth(
                self.local.train(sent._replace(params=params), clients, member[None]), 0
            )

        if sent.starts is None:
            result = self.local.train(sent, clients, chunk)
        else:
            result = placement.side_by_side(train_from, sent.starts, chunk)
        tx = self.update_transform
        if tx is None:
            return result
        state = tx.init(sent.params)
        update, copy = (
            placement.side_by_side(lambda own: tx.update(own, state, sent.params)[0], updates)
            for updates in (result.update, result.copy)
        )
        return result._replace(update=update, copy=copy)

    def _nothing(self, sent: Broadcast, clients: Clients, num_slots: int) -> CohortResult:
        """The result of training nobody."""
        totals = aggregation.zero_totals(sent.params, self.local.model.tables)
        slot = Slots(totals.weight, totals.weight, totals.weight)
        if clients.keep is not None:
            slot = slot._replace(num_kept=clients.sizes[0])
        if sent.corrections is not None:
            slot = slot._replace(gradients=totals.updates)
        if self.judge_fn is not None:
            slot = slot._replace(judged=jax.eval_shape(self.judge_fn, sent))
        if self.keep_updates:
            slot = slot._replace(updates=totals.updates, touched=totals.row_counts)
        return CohortResult(
            totals,
            jax.tree.map(jnp.zeros_like, trees.widen(sent.stats)),
            jax.tree.map(lambda x: jnp.zeros((num_slots, *x.shape), x.dtype), slot),
        )
