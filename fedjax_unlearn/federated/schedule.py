"""Who trains in a round, and on which batches.

Every choice is a hash of the seed, the round and the client's id, so no client's draws depend on
who else is there. Replay relies on these functions: they are part of the run format.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.federated.clients import Clients

NOBODY = -1
"""Marks an empty slot of a cohort."""

_COHORT = 1
_ORDER = 2
_DROPOUT = 3
_KEEP = 4
_SELECTOR = 5
_SHUFFLE_ROUNDS = 16


def client_bits(seed: Any, round: Any, hashes: jax.Array) -> jax.Array:
    """`[..., 2]` random bits for each client, which key all its draws in one round.

    Args:
        seed: The run's seed.
        round: The round's number, from 0.
        hashes: `[..., 2]`, the hashes of clients' ids.
    """
    return jnp.stack([_fold(half, seed, round, hashes[..., half]) for half in (0, 1)], -1)


def choose_cohort(
    clients: Clients, seed: jax.Array, round: jax.Array, size: int | None
) -> jax.Array:
    """Samples a cohort: the clients that have examples and the lowest hashes in this round.

    Args:
        clients: The packed clients.
        seed: The run's seed.
        round: The round's number, from 0.
        size: The size of a cohort, or `None` for everyone.

    Returns:
        `[slots]` indices of clients. `NOBODY` marks an empty slot.
    """
    present = clients.sizes > 0
    if size is None or size >= len(present):
        return jnp.where(present, jnp.arange(len(present)), NOBODY)
    bits = client_bits(seed, round, clients.hashes)
    draw = _fold(_COHORT, bits[:, 0], bits[:, 1])
    # Positive floats sort as their bits do, and top_k is far faster on floats than on integers.
    score = jax.lax.bitcast_convert_type((~draw >> 2) + np.uint32(1 << 23), jnp.float32)
    _, cohort = jax.lax.top_k(jnp.where(present, score, 0.0), size)
    return jnp.where(present[cohort], cohort, NOBODY)


def cohort_of(clients: Clients, seed: Any, round: int, size: int | None) -> np.ndarray:
    """`choose_cohort` in NumPy, which waits for no device, and without the empty slots.

    Args:
        clients: The packed clients.
        seed: The run's seed.
        round: The round's number, from 0.
        size: The size of a cohort, or `None` for everyone.
    """
    present = np.flatnonzero(clients.sizes).astype(np.int32)
    if size is None or size >= len(clients.sizes):
        return present
    hashes = np.asarray(clients.hashes)[present]
    bits = [_fold_on_host(half, seed, round, hashes[:, half]) for half in (0, 1)]
    draws = _fold_on_host(_COHORT, *bits) >> 2
    order = (draws.astype(np.int64) << 32) + present
    lowest = np.partition(order, size)[:size] if size < len(order) else order
    return np.sort(lowest).astype(np.int32)  # The low bits are the index.


def in_slots(cohort: np.ndarray, num_slots: int) -> np.ndarray:
    """Pads a cohort with empty slots.

    Args:
        cohort: The indices of clients.
        num_slots: The length of the result.
    """
    return np.pad(np.int32(cohort), (0, num_slots - len(cohort)), constant_values=NOBODY)


def num_batches(size: Any, batch_size: int) -> Any:
    """The number of batches in one epoch; the last may be partial.

    Args:
        size: The number of examples.
        batch_size: Examples in a local step.
    """
    return (size + batch_size - 1) // batch_size


def batch_positions(
    bits: jax.Array, size: jax.Array, step: jax.Array | int, batch_size: int
) -> tuple[jax.Array, jax.Array]:
    """Which of its own examples a client trains on in one step.

    Args:
        bits: `[2]`, from `client_bits`.
        size: The client's number of examples.
        step: Counts the client's steps in this round, over all epochs.
        batch_size: The width of the result.

    Returns:
        `[batch_size]` positions in `range(size)`, and a mask that is false for padding.
    """
    epoch, batch = jnp.divmod(step, jnp.maximum(num_batches(size, batch_size), 1))
    positions = batch * batch_size + jnp.arange(batch_size)
    mask = positions < size
    key = _fold(_ORDER, bits[0], bits[1], epoch)
    return _shuffle(jnp.where(mask, positions, 0), jnp.maximum(size, 1), key), mask


def step_key(bits: jax.Array, step: jax.Array | int) -> jax.Array:
    """The key of one local step, for dropout and the like.

    Args:
        bits: `[2]`, the client's bits from `client_bits`.
        step: Counts the client's steps in this round.
    """
    data = jnp.stack([_fold(_DROPOUT, bits[half], step) for half in (0, 1)])
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def keep_draws(bits: jax.Array, positions: jax.Array) -> jax.Array:
    """A uniform draw in [0, 1) for each of a client's examples, to compare with its score.

    Args:
        bits: `[2]`, the client's bits from `client_bits`.
        positions: `[n]`, the examples' positions among the client's examples.
    """
    return (_fold(_KEEP, bits[0], positions, bits[1]) >> 8).astype(jnp.float32) * 2.0**-24


def selector_keys(seed: Any, hashes: jax.Array) -> jax.Array:
    """`[clients]` keys for the selectors' initial states. They do not depend on when clients join.

    Args:
        seed: The run's seed.
        hashes: `[..., 2]`, the hashes of clients' ids.
    """
    data = _fold(_SELECTOR, client_bits(seed, 0, hashes))
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _shuffle(positions: jax.Array, size: jax.Array, key: jax.Array) -> jax.Array:
    """Sends positions through a keyed permutation of `range(size)`, without building it.

    This is the shuffle of Hoang, Morris and Rogaway, "An Enciphering Scheme Based on a Card
    Shuffle". It costs the same for any size, so large clients do not slow small ones down.
    """
    keys = _fold(key, jnp.arange(_SHUFFLE_ROUNDS))
    pivots = (keys % size.astype(jnp.uint32)).astype(positions.dtype)

    def swap_or_not(positions: jax.Array, draw: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        key, pivot = draw
        partners = pivot - positions
        partners = jnp.where(partners < 0, partners + size, partners)
        swap = _mix(key ^ jnp.maximum(positions, partners).astype(jnp.uint32)) >> 31
        return jnp.where(swap == 1, partners, positions), None

    return jax.lax.scan(swap_or_not, positions, (keys, pivots))[0]


def _fold(*values: Any) -> jax.Array:
    """Hashes integers, which broadcast, into one `uint32`."""
    word = jnp.uint32(0)
    for value in values:
        word = _mix((word + np.uint32(0x9E3779B9)) ^ jnp.asarray(value).astype(jnp.uint32))
    return word


def _fold_on_host(*values: Any) -> np.ndarray:
    word = np.zeros(1, np.uint32)
    for value in values:
        word = _scrambled((word + np.uint32(0x9E3779B9)) ^ np.asarray(value).astype(np.uint32))
    return word


def _scrambled(word: Any) -> Any:
    """Scrambles a `uint32`, one to one (the finalizer of MurmurHash3)."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


_mix = jax.jit(_scrambled)  # So that its many uses are traced once.
