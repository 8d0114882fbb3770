"""Runs compiled rounds, on clients that stay on the devices or stream to them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn import trees
from fedjax_unlearn.federated import Algorithm, Clients, RoundInfo, ServerState, placement, schedule
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.trees import PyTree

# On an accelerator, the rounds of one dispatch report about this many numbers at most.
_NUMBERS_PER_DISPATCH = 2**22
_MOST_ROUNDS_PER_DISPATCH = 16


class Step(NamedTuple):
    """One round: the states around it, what it reported, and whether the model is still finite."""

    before: ServerState
    after: ServerState
    info: RoundInfo
    finite: bool


class Fixed(NamedTuple):
    """What goes into every round and does not come out, so it is neither copied nor saved."""

    guard_state: optax.OptState
    selector_data: PyTree


def rounds(
    algorithm: Algorithm,
    config: TrainConfig,
    state: ServerState,
    feed: Feed,
    fixed: Fixed,
    until: int,
) -> Iterator[Step]:
    """Runs rounds until the state has had `until`. What it yields is on the host."""
    before, fixed = jax.device_get(state), placement.replicate(fixed, feed.mesh)
    run_fn = _streamed if feed.resident is None else _resident
    for after, info, finite in run_fn(algorithm, config, before, feed, fixed, until):
        yield Step(before, after, info, bool(finite))
        before = after


def _resident(
    algorithm: Algorithm,
    config: TrainConfig,
    state: ServerState,
    feed: Feed,
    fixed: Fixed,
    until: int,
) -> Iterator[Any]:
    most = config.rounds_per_dispatch or _rounds_per_dispatch(config, state, feed)
    starts, state = range(int(state.round), until, most), placement.replicate(state, feed.mesh)
    for start in starts:
        if most == 1:
            state, info, finite = _guarded_step(algorithm, state, feed.resident, fixed)
            yield jax.device_get((state, info, finite))
            continue
        count = min(most, until - start)
        state, reports = _several_steps(
            algorithm, most, np.int32(count), state, feed.resident, fixed
        )
        reports = jax.device_get(reports)
        yield from (trees.nth(reports, index) for index in range(count))


def _streamed(
    algorithm: Algorithm,
    config: TrainConfig,
    state: ServerState,
    feed: Feed,
    fixed: Fixed,
    until: int,
) -> Iterator[Any]:
    """The host gathers the next cohort while the devices train this one. It keeps the selectors."""
    layout = jax.device_put(Clients(None, None, None, feed.clients.sizes, feed.clients.hashes))
    seed, first, selectors = state.seed, int(state.round), jax.tree.map(np.array, state.selectors)

    def plan(round: int) -> tuple[np.ndarray, np.ndarray]:
        cohort = np.asarray(_choose(layout, seed, np.int32(round), config.clients_per_round))
        width = placement.chunk_width(config.chunk_size, state.params, len(cohort), feed.mesh)
        return cohort, feed.deal(cohort, width)

    state = placement.replicate(state._replace(selectors=None), feed.mesh)
    seating = feed.seat(*plan(first))
    for round in range(first, until):
        now, following = seating, plan(round + 1)
        state = state._replace(
            selectors=placement.replicate(trees.nth(selectors, now.cohort), feed.mesh)
        )
        state, info, finite = _guarded_step(algorithm, state, now.clients, fixed)
        seating = feed.seat(*following) if round + 1 < until else now

        after, info, finite = jax.device_get((state, info, finite))
        seated = now.cohort != schedule.NOBODY
        for everyone, own in zip(*map(jax.tree.leaves, (selectors, after.selectors)), strict=True):
            everyone[now.cohort[seated]] = own[seated]
        keep = None if info.keep is None else now.spread(info.keep, len(feed.clients.labels))
        info = info._replace(cohort=now.cohort, keep=keep)
        yield after._replace(selectors=selectors), info, finite


def _rounds_per_dispatch(config: TrainConfig, state: ServerState, feed: Feed) -> int:
    """Several, where a small model would leave an accelerator waiting for the host."""
    if feed.mesh.local_devices[0].platform == "cpu" or config.history == "full":
        return 1
    return max(1, min(_MOST_ROUNDS_PER_DISPATCH, _NUMBERS_PER_DISPATCH // optax.tree.size(state)))


_choose = jax.jit(schedule.choose_cohort, static_argnums=3)


@functools.partial(jax.jit, static_argnames="algorithm")
def _guarded_step(
    algorithm: Algorithm, state: ServerState, clients: Clients, fixed: Fixed
) -> tuple[ServerState, RoundInfo, jax.Array]:
    own, nothing = state.opt_state  # type: ignore[misc]
    guarded = state._replace(opt_state=(own, fixed.guard_state))
    state, info = algorithm.step(guarded, clients, fixed.selector_data)
    state = state._replace(opt_state=(state.opt_state[0], nothing))  # type: ignore[index]
    return state, info, trees.is_finite(state)


@functools.partial(jax.jit, static_argnames=("algorithm", "most"))
def _several_steps(
    algorithm: Algorithm,
    most: int,
    count: jax.Array,
    state: ServerState,
    clients: Clients,
    fixed: Fixed,
) -> tuple[ServerState, PyTree]:
    """`count` rounds, reported in `[most, ...]` leaves. One program serves for any count."""

    def add_round(index: jax.Array, carry: PyTree) -> PyTree:
        report = _guarded_step(algorithm, carry[0], clients, fixed)
        return report[0], jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], report)

    like = _guarded_step.eval_shape(algorithm, state, clients, fixed)
    empty = jax.tree.map(lambda one: jnp.zeros((most, *one.shape), one.dtype), like)
    return jax.lax.fori_loop(0, count, add_round, (state, empty))
