"""Dispatches compiled rounds, on clients that stay on the devices or stream to them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import controls, placement, privacy, programs, schedule
from fedjax_unlearn.federated.backlog import MOST_ROUNDS, Backlog, block_bytes
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.feed import Feed, Shipment
from fedjax_unlearn.federated.history import size_of
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.round import Recipe, RoundInfo
from fedjax_unlearn.federated.state import ServerState

_MOST_ROUNDS_PER_DISPATCH = 16
# A CPU's block is about a second's work, in parameters times labels, so that progress stays live.
_WORK_PER_BLOCK = 4e9


class PerClient(NamedTuple):
    """The state of a guard that also acts on each client's update.

    Attributes:
        totals_fn: The `totals_fn` of `Algorithm.step`. Its arrays are data, and are not compiled
            in.
        state: The state of the guard's transform.
    """

    totals_fn: jax.tree_util.Partial
    state: optax.OptState


class Fixed(NamedTuple):
    """The arguments that no round changes or returns, so they are never copied or saved."""

    model: Model
    guard_state: optax.OptState
    selector_data: PyTree
    secret: Any = None


def dispatch(
    recipe: Recipe, state: ServerState, feed: Feed, fixed: Fixed, until: int, most: int | None
) -> Iterator[tuple[ServerState, RoundInfo, Any]]:
    """Yields on the host each round's state, its info, and whether the model is still finite.

    Args:
        recipe: How to train. Its server optimizer is a chain of the federation's and the guard.
        state: The state to start from, on the host.
        feed: The clients.
        fixed: The round's other arguments.
        until: The number of rounds that the last state has had.
        most: Rounds in one compiled call. It is chosen for the device by default. With 1, no
            round starts before the caller has seen the last.
    """
    programs.make_room()
    fixed = placement.replicate(fixed, feed.mesh)
    block = (
        1
        if most == 1 or placement.is_lockstep(feed.mesh)
        else _rounds_per_block(recipe, state, feed, fixed)
    )
    if feed.resident is None:
        return _streamed(recipe, state, feed, fixed, until, block)
    most = most or _rounds_per_dispatch(recipe, state, feed)
    return _resident(recipe, state, feed, fixed, until, most, block)


def _resident(
    recipe: Recipe, state: ServerState, feed: Feed, fixed: Fixed, until: int, most: int, block: int
) -> Iterator[Any]:
    """Rounds on clients that stay on the devices, which train on while the host writes."""

    def dispatched(state: ServerState) -> Iterator[tuple[PyTree, int]]:
        for start in range(first, until, most):
            count = min(most, until - start)
            if most == 1:
                state, *_ = reports = _one_step(recipe, state, feed.resident, fixed)
            else:
                state, reports = _steps(recipe, most, np.int32(count), state, feed.resident, fixed)
            yield reports, count

    first = int(state.round)
    backlog = Backlog[int](-(-block // most), first=1)
    for reports, count in backlog.through(dispatched(placement.replicate(state, feed.mesh))):
        after, info, finite = reports
        if info.keep is not None:  # The devices' copy of the clients may have more padding.
            info = info._replace(keep=info.keep[..., : len(feed.clients.labels)])
        for index in range(count):
            yield (after, info, finite) if most == 1 else trees.nth((after, info, finite), index)


def _streamed(
    recipe: Recipe, state: ServerState, feed: Feed, fixed: Fixed, until: int, block: int
) -> Iterator[Any]:
    """Rounds on streamed clients. The host gathers the next cohort while the devices train."""
    first, seed = int(state.round), state.seed
    selectors = jax.tree.map(np.array, state.selectors)
    layout = Clients(None, None, None, feed.clients.sizes, feed.clients.hashes)
    num_slots = min(recipe.clients_per_round or len(layout.sizes), len(layout.sizes))
    width = placement.chunk_width(recipe.chunk_size, state.params, num_slots, feed.mesh)
    secret = jax.device_get(fixed.secret)

    def shipment_of(round: int) -> Shipment:
        if recipe.noise_multiplier:
            cohort = _choose_in_secret(layout, secret, np.int32(round), recipe.clients_per_round)
        else:
            cohort = schedule.cohort_of(layout, seed, round, recipe.clients_per_round)
        cohort = schedule.in_slots(np.asarray(cohort), num_slots)
        return feed.send(cohort, feed.deal(cohort, width))

    def dispatched(state: ServerState, fixed: Fixed) -> Iterator[tuple[PyTree, Shipment, int]]:
        now = shipment_of(first)
        for round in range(first, until):
            own = placement.replicate(trees.nth(selectors, now.cohort), feed.mesh)
            if recipe.scaffold:
                fixed = fixed._replace(selector_data=controls.mean(selectors, layout.sizes))
            reports = _one_step(recipe, state._replace(selectors=own), now.clients, fixed)
            following = shipment_of(round + 1) if round + 1 < until else now
            yield reports, now, size_of(now.clients)
            state, now = reports[0], following

    # The clients' own states stay on the host, where each round must update them before the next.
    backlog = Backlog[Shipment](1 if jax.tree.leaves(selectors) else block, first=1)
    start = placement.replicate(state._replace(selectors=None), feed.mesh)
    for (after, info, finite), now in backlog.through(dispatched(start, fixed)):
        filled = now.cohort != schedule.NOBODY
        for everyone, own in zip(*map(jax.tree.leaves, (selectors, after.selectors)), strict=True):
            everyone[now.cohort[filled]] = own[filled]
        keep = None if info.keep is None else now.spread(info.keep, len(feed.clients.labels))
        info = info._replace(cohort=now.cohort, keep=keep)
        yield after._replace(selectors=selectors), info, finite


def _rounds_per_block(recipe: Recipe, state: ServerState, feed: Feed, fixed: Fixed) -> int:
    """The most rounds between two waits for the devices."""
    if not placement.is_cpu(feed.mesh):
        return MOST_ROUNDS
    sizes, labels = feed.clients.sizes, feed.clients.labels
    sampled = min(
        1, (recipe.clients_per_round or len(sizes)) / max(int(np.count_nonzero(sizes)), 1)
    )
    examples = sampled * recipe.local_epochs * sizes.sum() * labels.size / len(labels)
    work = examples * optax.tree.size((state.params, fixed.model))
    return int(np.clip(_WORK_PER_BLOCK // max(work, 1), 1, MOST_ROUNDS))


def _rounds_per_dispatch(recipe: Recipe, state: ServerState, feed: Feed) -> int:
    """More than one round in a call, where a small model would leave an accelerator waiting."""
    if placement.is_cpu(feed.mesh):
        return 1
    num_slots = min(recipe.clients_per_round or len(feed.clients.sizes), len(feed.clients.sizes))
    copies = 1 + 2 * num_slots * recipe.keep_updates
    each = size_of(state) + 4 * copies * optax.tree.size(state.params)
    return max(1, min(_MOST_ROUNDS_PER_DISPATCH, block_bytes() // each))


_choose_in_secret = jax.jit(privacy.choose_cohort, static_argnums=3)


@functools.partial(jax.jit, static_argnums=0)
def _one_step(
    recipe: Recipe, state: ServerState, clients: Clients, fixed: Fixed
) -> tuple[ServerState, RoundInfo, jax.Array]:
    guard = fixed.guard_state
    totals_fn, guard_state = guard if isinstance(guard, PerClient) else (None, guard)
    keeping = recipe._replace(keep_updates=recipe.keep_updates or totals_fn is not None)
    guarded = state._replace(opt_state=(state.opt_state, guard_state))
    state, info = keeping.algorithm(fixed.model).step(
        guarded, clients, fixed.selector_data, secret=fixed.secret, totals_fn=totals_fn
    )
    if not recipe.keep_updates:
        info = info._replace(slots=info.slots.without_updates())
    state = state._replace(opt_state=state.opt_state[0])  # type: ignore[index]
    return state, info, trees.is_finite(state)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _steps(
    recipe: Recipe,
    most: int,
    count: jax.Array,
    state: ServerState,
    clients: Clients,
    fixed: Fixed,
) -> tuple[ServerState, PyTree]:
    """`count` rounds, reported in `[most, ...]` leaves. One program serves for any count."""

    def add_round(index: jax.Array, carry: PyTree) -> PyTree:
        report = _one_step(recipe, carry[0], clients, fixed)
        return report[0], jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], report)

    like = _one_step.eval_shape(recipe, state, clients, fixed)
    empty = jax.tree.map(lambda one: jnp.zeros((most, *one.shape), one.dtype), like)
    return jax.lax.fori_loop(0, count, add_round, (state, empty))
