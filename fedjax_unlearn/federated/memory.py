"""How many clients fit on a device side by side, by what the compiler says that one takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model

# Beside its gradient's own memory, a client has its parameters, its update and two moments, and
# each step makes new ones.
_COPIES = 8


def bytes_per_client(model: Model, clients: Clients, batch_size: int) -> int:
    """Of one local step, with its activations. Nothing is allocated to find out."""
    leaves, structure = jax.tree.flatten((clients.inputs, clients.labels))
    batch = tuple(jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype) for x in leaves)
    return _measured(model, structure, batch)


@functools.lru_cache(maxsize=4)
def _measured(model: Model, structure: Any, batch: tuple[Any, ...]) -> int:
    def loss(params: PyTree, model: Model, stats: PyTree, batch: PyTree, key: jax.Array) -> Any:
        inputs, labels = batch
        outputs, _ = model.training_outputs(params, stats, inputs, jnp.ones(len(labels), bool), key)
        return model.loss_fn(outputs, labels).astype(jnp.float32).mean()

    key = jax.random.key(0)
    params = jax.eval_shape(model.init_fn, key)
    stats = model.init_stats_fn and jax.eval_shape(model.init_stats_fn, key)
    lowered = jax.jit(jax.grad(loss)).lower(params, model, stats, structure.unflatten(batch), key)
    found: Any = lowered.compile().memory_analysis()
    size = 4 * sum(leaf.size for leaf in jax.tree.leaves(params))
    return _COPIES * size + (found.temp_size_in_bytes if found else _COPIES * size)
