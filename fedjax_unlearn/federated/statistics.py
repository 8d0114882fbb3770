"""Re-estimates running statistics, such as BatchNorm's, from scratch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import schedule
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model


@functools.partial(jax.jit, static_argnames="batch_size")
def estimate_stats(
    model: Model, params: PyTree, initial: PyTree, clients: Clients, batch_size: int
) -> PyTree:
    """The values at which the running averages would settle on these clients' batches.

    A running average maps `s` to `m * s + (1 - m) * b`. Running a batch from all zeros and from
    all ones gives both `m` and `b`, so one pass is enough for any momentum, and the result owes
    nothing to the statistics so far. A leaf that is no running average gets its `initial` value.
    """
    zeros, ones = optax.tree.zeros_like(initial), optax.tree.ones_like(initial)
    bits = schedule.client_bits(np.uint32(0), np.int32(0), clients.hashes)

    def add_client(client: jax.Array, sums: PyTree) -> PyTree:
        def add_batch(step: jax.Array, sums: PyTree) -> PyTree:
            size, own = clients.sizes[client], bits[client]
            positions, mask = schedule.batch_positions(own, size, step, batch_size)
            inputs, _ = clients.take(clients.offsets[client] + positions)
            key = schedule.step_key(own, step)
            low, high = (
                trees.widen(model.training_outputs(params, start, inputs, mask, key)[1])
                for start in (zeros, ones)
            )
            rate = jax.tree.map(lambda a, b: 1 - (b - a), low, high)
            return optax.tree.add_scale(sums, mask.sum().astype(jnp.float32), (low, rate))

        num_steps = schedule.num_batches(clients.sizes[client], batch_size)
        return jax.lax.fori_loop(0, num_steps, add_batch, sums)

    lows, rates = jax.lax.fori_loop(0, len(clients.sizes), add_client, trees.widen((zeros, zeros)))
    floor = 1e-5 * clients.sizes.sum().astype(jnp.float32)
    return jax.tree.map(
        lambda low, rate, old: jnp.where(rate > floor, (low / rate).astype(old.dtype), old),
        lows,
        rates,
        initial,
    )
