"""An NNX module as an `apply_fn` in evaluation mode. Flax is imported only once one is given."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn.ogd.layout import PyTree


def is_module(model: Any) -> bool:
    """Whether a model is an `nnx.Module`.

    Args:
        model: Anything that was passed as a model.
    """
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(model, nnx.Module)


def split(model: Any) -> tuple[jax.tree_util.Partial, PyTree]:
    """Returns a copy of a module in evaluation mode, as an `apply_fn` and its parameters.

    Args:
        model: An `nnx.Module` in any mode. The copy keeps today's running statistics.
    """
    from flax import nnx

    copy = nnx.clone(model)
    copy.eval()
    parts: Any = nnx.split(copy, nnx.Param, nnx.RngKey, ...)
    graph, params, keys, rest = parts
    # Evaluation draws nothing, and most file formats cannot hold a key, so keep only its shape.
    key_shapes = jax.tree.map(lambda key: jnp.zeros(key.shape), keys)
    # Copied, so that a training step may donate the model's own arrays.
    rest = jax.tree.map(jnp.array, rest)
    return jax.tree_util.Partial(evaluate_module, graph, key_shapes, rest), params


def evaluate_module(
    graph: Any, key_shapes: PyTree, rest: PyTree, params: PyTree, inputs: PyTree
) -> jax.Array:
    """Puts together the module that `split` took apart, and calls it.

    Args:
        graph: The module's `nnx.GraphDef`.
        key_shapes: An array in place of each of its random keys.
        rest: Its other variables, such as running statistics.
        params: Its `nnx.Param` variables.
        inputs: Leaves `[n, ...]`.
    """
    from flax import nnx

    keys = jax.tree.map(lambda x: jnp.broadcast_to(jax.random.key(0), x.shape), key_shapes)
    return nnx.merge(graph, params, keys, rest, copy=True)(inputs)


def freeze_statistics(model: Any) -> None:
    """Makes a module's BatchNorm layers use their running statistics, and never update them.

    Args:
        model: An `nnx.Module`, which is changed in place.
    """
    from flax import nnx

    # `model.train()` undoes the first setting. The momentum still holds the statistics then.
    model.set_attributes(
        nnx.BatchNorm, use_running_average=True, momentum=1.0, raise_if_not_found=False
    )
