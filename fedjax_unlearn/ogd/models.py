"""What OGD needs of a model: outputs that depend on one example and on the parameters alone.

OGD differentiates one example at a time. BatchNorm in training mode maps a batch of one to a
constant, so its gradients would protect next to nothing. This module puts an NNX module in
evaluation mode, importing Flax only then, and refuses any function that mixes examples.

The check reads the model's jaxpr for operations along the batch axis, which compiles nothing and
works under `jit`. Some such operations cancel, as when a router sorts tokens and sorts them back,
so outside `jit` a suspect model is also run, to confirm that examples do affect each other.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.ogd.layout import PyTree


def is_nnx_module(model: Any) -> bool:
    """Whether a model is an `nnx.Module`.

    Args:
        model: Anything that was passed as a model.
    """
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(model, nnx.Module)


def split_nnx(model: Any) -> tuple[jax.tree_util.Partial, PyTree]:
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
    """Puts together the module that `split_nnx` took apart, and calls it.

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


def check_examples_are_independent(apply_fn: Callable, params: PyTree, inputs: PyTree) -> None:
    """Raises `ValueError` if the model mixes the examples of a batch.

    Args:
        apply_fn: The model, as a `jax.tree_util.Partial`.
        params: Its parameters.
        inputs: Leaves `[n, ...]`, with at least one example.
    """
    suspects = _operations_across_examples(apply_fn, params, inputs)
    if not suspects:
        return
    change = _effect_of_a_neighbour(apply_fn, params, inputs)
    # Under `jit` there are no numbers, so go by the sum that any batch statistic takes. A sum of
    # whole numbers only counts, as when a model packs a batch's words.
    is_traced = isinstance(change, jax.core.Tracer)
    if any(map(_is_statistic, suspects)) if is_traced else change > 1e-4:
        raise ValueError(
            "apply_fn mixes the examples of a batch, as BatchNorm does in training mode, so OGD "
            "cannot protect its outputs one example at a time. Give the model in evaluation mode: "
            "in Linen, apply it with `use_running_average=True` and its `batch_stats`; in NNX, "
            "use `ogd.protect_nnx`."
        )


@functools.partial(jax.jit, static_argnames="size")
def apply_to_zeros(apply_fn: Callable, params: PyTree, inputs: PyTree, size: int) -> jax.Array:
    """Runs the model on a batch of zeros. It is jitted so that JAX caches its trace.

    Args:
        apply_fn: The model, as a `jax.tree_util.Partial`.
        params: Its parameters.
        inputs: Leaves `[n, ...]`, of which only the shapes and dtypes are read.
        size: The number of examples in the batch.
    """
    zeros = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), inputs)
    return apply_fn(params, zeros)


def _operations_across_examples(apply_fn: Callable, params: PyTree, inputs: PyTree) -> list[Any]:
    """The operations that the model runs along the batch axis."""

    def equations(size: int) -> list[Any]:
        return list(_live_equations(apply_to_zeros.trace(apply_fn, params, inputs, size).jaxpr))

    try:
        # A batch size that divides no other length tells the batch axis, also after a reshape.
        lengths = {n for eqn in equations(1) for x in eqn.invars for n in x.aval.shape if n}
        primes = (n for n in itertools.count(3) if all(n % k for k in range(2, n)))
        size = next(prime for prime in primes if all(n % prime for n in lengths))
        return [
            eqn for eqn in equations(size) if any(n and n % size == 0 for n in _mixed_lengths(eqn))
        ]
    except Exception:  # The model takes only one example at a time, or JAX's jaxprs have changed.
        return []


def _is_statistic(eqn: Any) -> bool:
    dtype = eqn.invars[0].aval.dtype
    return eqn.primitive.name == "reduce_sum" and jnp.issubdtype(dtype, jnp.inexact)


def _live_equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the operations on which a jaxpr's results depend, and those nested in them."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    live = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(map(id, eqn.outvars)):
            continue
        live.update(map(id, eqn.invars))
        yield eqn
        for value in eqn.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _live_equations(inner)


def _mixed_lengths(eqn: Any) -> list[int]:
    """The lengths of the axes along which an operation combines or moves its operand's entries."""
    name, params = eqn.primitive.name, eqn.params
    shape = eqn.invars[0].aval.shape if eqn.invars else ()
    if name.startswith(("reduce_", "argm")):
        axes = params.get("axes", ())
    elif name.startswith("cum") or name == "sort":
        axes = [params.get("axis", params.get("dimension"))]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "rev":
        axes = params["dimensions"]
    elif name in ("slice", "dynamic_slice"):
        axes = [axis for axis, n in enumerate(eqn.outvars[0].aval.shape) if n != shape[axis]]
    else:
        axes = []
    return [shape[axis] for axis in axes]


@jax.jit
def _effect_of_a_neighbour(apply_fn: Callable, params: PyTree, inputs: PyTree) -> jax.Array:
    """How far the first example's outputs move, relatively, when its batch mate is changed."""

    def run(is_changed: jax.Array) -> jax.Array:
        def pair(x: jax.Array) -> jax.Array:
            other = 2 * x[0] + 1 if jnp.issubdtype(x.dtype, jnp.inexact) else x[0] == 0
            return jnp.stack([jnp.where(flag, other.astype(x.dtype), x[0]) for flag in is_changed])

        return apply_fn(params, jax.tree.map(pair, inputs)).astype(jnp.float32)

    # One loop runs the same program on each batch, so independent outputs keep their bits.
    same, second_changed, first_changed = jax.lax.map(run, np.bool_([[0, 0], [0, 1], [1, 0]]))
    beside_other = jnp.stack([second_changed[0], first_changed[1]])
    return jnp.abs(beside_other - same).max() / jnp.abs(same).max()
