"""The server's validation set, packed like a client so that the same code can train on it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Clients, pack_clients
from fedjax_unlearn.federated.selector import Server

_BLOCK_SIZE = 256


def pack_validation(validation: tuple[PyTree, Any]) -> Clients:
    """Checks the server's validation set, and packs it as a federation's only client.

    Args:
        validation: Inputs with leaves `[n, ...]`, and labels `[n]`.
    """
    inputs, labels = jax.tree.map(np.asarray, validation[0]), np.asarray(validation[1])
    if labels.ndim != 1 or not len(labels):
        raise ValueError(f"The validation labels have shape {labels.shape}; give [n], with n > 0.")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((inputs, labels))):
        raise ValueError("The validation set holds NaN or infinity. Remove those rows.")
    return pack_clients({"validation": (inputs, labels)})


def are_classes(labels: jax.Array) -> bool:
    """Whether labels are classes, and not the values of a regression.

    Args:
        labels: `[n]`. Integers mean classes.
    """
    return task_of(labels).has_classes


def validation_mean(server: Server, fn: Callable[[jax.Array, jax.Array], PyTree]) -> PyTree:
    """Averages a measure of the server's model over the validation set.

    Args:
        server: Its `data` is the result of `pack_validation`.
        fn: `(outputs, labels) ->` a tree with leaves `[n, ...]`.
    """
    validation, predict = server.data, server.predictor()
    size, width = validation.sizes[0], min(_BLOCK_SIZE, len(validation.labels))

    def block_sum(start: jax.Array) -> PyTree:
        rows = start + jnp.arange(width)
        inputs, labels = validation.take(rows)
        values = fn(predict(inputs).astype(jnp.float32), labels)
        return jax.tree.map(lambda x: jnp.sum(jnp.float32(x).T, -1, where=rows < size), values)

    sums = jax.lax.map(block_sum, jnp.arange(0, len(validation.labels), width))
    return jax.tree.map(lambda x: x.sum(0) / size.astype(jnp.float32), sums)
