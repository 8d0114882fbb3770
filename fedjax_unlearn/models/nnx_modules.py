"""An NNX module as a `Model`. NNX is slow to import, so only a user of it loads this."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model
from fedjax_unlearn.models import convolutions, modes
from fedjax_unlearn.models.modes import mode_arguments


def as_model(module: nnx.Module, sample: np.ndarray, loss_fn: Callable[..., jax.Array]) -> Model:
    """Makes a `Model` that starts from the parameters which an NNX module holds.

    Args:
        module: The module, which is never changed.
        sample: `[n, *input_shape]`, to trace the module with.
        loss_fn: `(outputs, labels) -> [n]` losses.
    """
    changing = _changed_by_training(module, sample)

    def is_stat(path: Any, variable: Any) -> bool:
        return isinstance(variable, nnx.BatchStat) or path in changing

    parts: Any = nnx.split(module, nnx.Param, is_stat, ...)
    graph, initial_params, initial_stats, rest = parts
    has_stats = bool(jax.tree.leaves(initial_stats))

    def rebuild(params: PyTree, stats: PyTree, others: PyTree) -> Any:
        def fill(state: Any, values: PyTree) -> Any:
            return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(values))

        states = fill(initial_params, params), fill(initial_stats, stats), fill(rest, others)
        return nnx.merge(graph, *states)

    def apply_fn(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> jax.Array:
        copy = rebuild(params, stats, rest)
        copy.eval()
        return copy(inputs, **mode_arguments(module, train=False))

    def train_fn(
        params: PyTree, stats: PyTree, inputs: jax.Array, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        others = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
            else leaf
            for index, leaf in enumerate(jax.tree.leaves(rest))
        ]
        copy = rebuild(params, stats, others)
        copy.train()
        for _, node in nnx.iter_graph(copy):
            if isinstance(node, nnx.BatchNorm):
                object.__setattr__(node, "__class__", modes.nnx_subclass(type(node), mask))
            if (
                isinstance(node, nnx.Conv)
                and node.conv_general_dilated is jax.lax.conv_general_dilated
            ):
                node.conv_general_dilated = convolutions.convolve
        outputs = copy(inputs, **mode_arguments(module, train=True))
        return outputs, nnx.to_pure_dict(nnx.state(copy, is_stat)) if has_stats else None

    return Model(
        init_fn=lambda key: nnx.to_pure_dict(initial_params),
        apply_fn=apply_fn,
        loss_fn=loss_fn,
        train_fn=train_fn,
        init_stats_fn=(lambda key: nnx.to_pure_dict(initial_stats)) if has_stats else None,
    )


def _changed_by_training(module: nnx.Module, sample: np.ndarray) -> set[Any]:
    """The paths of variables of the user's own types to which a call in training assigns."""
    is_own = nnx.Not(nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngState))
    changed = set[Any]()

    def values(one: nnx.Module) -> dict[Any, Any]:
        flat = nnx.to_flat_state(nnx.state(one, nnx.All(nnx.Variable, is_own)))
        return {path: leaf for path, box in flat for leaf in jax.tree.leaves(box)}

    def call(state: PyTree) -> None:
        copy = nnx.merge(graph, state, copy=True)
        copy.train()
        before = values(copy)
        copy(jnp.asarray(sample), **mode_arguments(module, train=True))
        changed.update(path for path, x in values(copy).items() if before.get(path, x) is not x)

    if values(module):
        graph, state = nnx.split(module)
        jax.eval_shape(call, state)
    return changed
