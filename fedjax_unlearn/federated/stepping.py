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
from fedjax_unlearn.federated import placement, privacy, programs, schedule
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.round import Recipe, RoundInfo
from fedjax_unlearn.federated.state import ServerState

# On an accelerator, the rounds of one dispatch report about this many numbers at most.
_NUMBERS_PER_DISPATCH = 2**22
_MOST_ROUNDS_PER_DISPATCH = 16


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
        most: Rounds in one compiled call. It is chosen for the device by default.
    """
    programs.make_room()
    fixed = placement.replicate(fixed, feed.mesh)
    if feed.resident is None:
        return _streamed(recipe, state, feed, fixed, until)
    most = most or _rounds_per_dispatch(recipe, state, feed)
    return _resident(recipe, state, feed, fixed, until, most)


def _resident(
    recipe: Recipe,
    state: ServerState,
    feed: Feed,
    fixed: Fixed,
    until: int,
    most: int,
) -> Iterator[Any]:
    """Rounds on clients that stay on the devices. An accelerator trains while the host writes."""
    starts = range(int(state.round), until, most)
    state = placement.replicate(state, feed.mesh)
    is_cpu = placement.is_cpu(feed.mesh)
    one_fn, several_fn = _programs(donating=not is_cpu)
    done: list[Any] = []
    for start in starts:
        count = min(most, until - start)
        if most == 1:
            state, *_ = reports = one_fn(recipe, state, feed.resident, fixed)
        else:
            state, reports = several_fn(recipe, most, np.int32(count), state, feed.resident, fixed)
        yield from done
        after, info, finite = jax.device_get(reports)
        if info.keep is not None:  # The devices' copy of the clients may have more padding.
            info = info._replace(keep=info.keep[..., : len(feed.clients.labels)])
        reports = after, info, finite
        done = [reports] if most == 1 else [trees.nth(reports, index) for index in range(count)]
        if is_cpu:
            yield from done
            done = []
    yield from done


def _streamed(
    recipe: Recipe,
    state: ServerState,
    feed: Feed,
    fixed: Fixed,
    until: int,
) -> Iterator[Any]:
    """Rounds on streamed clients. The host gathers the next cohort while the devices train."""
    layout = jax.device_put(Clients(None, None, None, feed.clients.sizes, feed.clients.hashes))
    first = int(state.round)
    selectors = jax.tree.map(np.array, state.selectors)
    choose_fn, seed = schedule.compiled_cohort, state.seed
    if recipe.noise_multiplier:
        choose_fn = _choose_in_secret
        seed = np.asarray(fixed.secret)

    def plan(round: int) -> tuple[np.ndarray, np.ndarray]:
        cohort = np.asarray(choose_fn(layout, seed, np.int32(round), recipe.clients_per_round))
        width = placement.chunk_width(recipe.chunk_size, state.params, len(cohort), feed.mesh)
        return cohort, feed.deal(cohort, width)

    state = placement.replicate(state._replace(selectors=None), feed.mesh)
    shipment = feed.send(*plan(first))
    (step_fn, _) = _programs(not placement.is_cpu(feed.mesh))
    for round in range(first, until):
        now, following = shipment, plan(round + 1)
        state = state._replace(
            selectors=placement.replicate(trees.nth(selectors, now.cohort), feed.mesh)
        )
        state, info, finite = step_fn(recipe, state, now.clients, fixed)
        shipment = feed.send(*following) if round + 1 < until else now

        after, info, finite = jax.device_get((state, info, finite))
        filled = now.cohort != schedule.NOBODY
        for everyone, own in zip(*map(jax.tree.leaves, (selectors, after.selectors)), strict=True):
            everyone[now.cohort[filled]] = own[filled]
        keep = None if info.keep is None else now.spread(info.keep, len(feed.clients.labels))
        info = info._replace(cohort=now.cohort, keep=keep)
        yield after._replace(selectors=selectors), info, finite


def _rounds_per_dispatch(recipe: Recipe, state: ServerState, feed: Feed) -> int:
    """More than one round in a call, where a small model would leave an accelerator waiting."""
    if placement.is_cpu(feed.mesh) or recipe.keep_updates:
        return 1
    return max(1, min(_MOST_ROUNDS_PER_DISPATCH, _NUMBERS_PER_DISPATCH // optax.tree.size(state)))


_choose_in_secret = jax.jit(privacy.choose_cohort, static_argnums=3)


@functools.cache
def _programs(donating: bool) -> tuple[Any, Any]:
    """Programs for one round and for several. A CPU cannot donate: the host shares its memory."""
    donated = ["state"] * donating
    return (
        jax.jit(_guarded_step, static_argnames="recipe", donate_argnames=donated),
        jax.jit(_several_steps, static_argnames=("recipe", "most"), donate_argnames=donated),
    )


def _guarded_step(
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
        info = info._replace(slots=info.slots._replace(updates=None, touched=None))
    state = state._replace(opt_state=state.opt_state[0])  # type: ignore[index]
    return state, info, trees.is_finite(state)


def _several_steps(
    recipe: Recipe,
    most: int,
    count: jax.Array,
    state: ServerState,
    clients: Clients,
    fixed: Fixed,
) -> tuple[ServerState, PyTree]:
    """`count` rounds, reported in `[most, ...]` leaves. One program serves for any count."""
    step_fn, _ = _programs(donating=False)

    def add_round(index: jax.Array, carry: PyTree) -> PyTree:
        report = step_fn(recipe, carry[0], clients, fixed)
        return report[0], jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], report)

    like = step_fn.eval_shape(recipe, state, clients, fixed)
    empty = jax.tree.map(lambda one: jnp.zeros((most, *one.shape), one.dtype), like)
    return jax.lax.fori_loop(0, count, add_round, (state, empty))
