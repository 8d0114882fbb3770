"""Pytrees as flat dictionaries keyed by path, and the tree arithmetic that `optax.tree` lacks.

Four functions here resemble those of `optax.tree`, and differ on purpose. `add_scaled` and `minus`
are one compiled call, not a call for each leaf, and fix the result's dtype, on which the bits of
stored runs depend. `select` copies no unchanged leaf, and `zeros` stays on the host. This module
also does not import optax, which an exported model predicts without.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some

PyTree: TypeAlias = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as text, such as `Dense_0/kernel`.

    Args:
        path: A key path, as `jax.tree.leaves_with_path` gives.
    """
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: PyTree) -> dict[str, Any]:
    """The leaves of a tree, keyed by their paths.

    Args:
        tree: Any pytree.
    """
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def under(leaves: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The leaves of one subtree, keyed by their paths within the subtree.

    Args:
        leaves: A result of `flatten`.
        prefix: The subtree's path.
    """
    return {
        name[len(prefix) + 1 :]: leaf
        for name, leaf in leaves.items()
        if f"{name}/".startswith(f"{prefix}/")
    }


def map_named(fn: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """Like `jax.tree.map`, but the function also gets each leaf's path.

    Args:
        fn: `(path, leaf, *other_leaves) -> leaf`.
        tree: The tree to map over.
        *rest: Further trees of the same structure.
    """
    return jax.tree.map_with_path(lambda path, *leaves: fn(path_name(path), *leaves), tree, *rest)


def replace(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """A copy of a tree in which some leaves are replaced.

    Args:
        tree: Any pytree. A `None` in the tree can be replaced too.
        leaves: The new leaves, by path.
    """
    return jax.tree.map_with_path(
        lambda path, leaf: leaves.get(path_name(path), leaf), tree, is_leaf=lambda x: x is None
    )


def select(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Chooses between two trees of one structure, and copies no leaf that both share.

    Args:
        condition: A scalar truth value, which may be traced.
        new: The result if the condition holds.
        old: The result otherwise.
    """
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def widen(tree: PyTree) -> PyTree:
    """Casts leaves to float32 at least, as sums over clients and rounds need.

    Args:
        tree: A tree of NumPy or JAX arrays.
    """
    return jax.tree.map(
        lambda x: x if x.dtype == np.float32 else x.astype(jnp.promote_types(x.dtype, jnp.float32)),
        tree,
    )


def grow(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Pads the leading axes of a host array with zeros.

    Args:
        array: A NumPy array.
        shape: The new lengths of the first axes, none shorter than the present length.
    """
    extra = [want - have for want, have in zip(shape, array.shape, strict=False)]
    if not any(extra):
        return array
    return np.pad(array, [(0, more) for more in extra] + [(0, 0)] * (array.ndim - len(extra)))


@jax.jit
def add_scaled(tree: PyTree, scale: float, other: PyTree) -> PyTree:
    """`tree + scale * other`, as one compiled call.

    Args:
        tree: The tree whose dtypes the result has.
        scale: A scalar.
        other: A tree of the same structure.
    """
    return jax.tree.map(lambda x, y: (x + scale * y).astype(x.dtype), tree, other)


def zeros(like: PyTree) -> PyTree:
    """A tree of NumPy zeros, in float32 at least.

    Args:
        like: The tree that gives the structure and the shapes.
    """
    return jax.tree.map(lambda x: np.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), like)


def ravel(tree: PyTree) -> np.ndarray:
    """All leaves as one `[num_params]` NumPy vector, in float32 at least.

    Args:
        tree: A tree of arrays.
    """
    return np.concatenate(
        [np.ravel(leaf) for leaf in widen([np.asarray(x) for x in jax.tree.leaves(tree)])]
    )


def unravel(vectors: Any, like: PyTree) -> PyTree:
    """Undoes `ravel` along the last axis.

    Args:
        vectors: `[..., num_params]`. The leading axes come first in every leaf of the result.
        like: The tree that gives the structure and the shapes.
    """
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = (
        vectors[..., end - leaf.size : end].reshape(vectors.shape[:-1] + leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(structure, parts)


def ravel_on_device(tree: PyTree) -> jax.Array:
    """`ravel`, for use inside a compiled function.

    Args:
        tree: A tree of arrays.
    """
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(widen(tree))])


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """Gives each leaf the type of its counterpart.

    Args:
        tree: A tree of arrays.
        like: A tree of the same structure.
    """
    return jax.tree.map(lambda new, old: new.astype(old.dtype, copy=False), tree, like)


def along_first(values: Any, leaf: Any) -> Any:
    """Reshapes some values so that they broadcast along a leaf's first axes.

    Args:
        values: `[n]`, or more axes.
        leaf: `[n, ...]`.
    """
    return values.reshape(values.shape + (1,) * (leaf.ndim - values.ndim))


def nth(stacked: PyTree, index: Any) -> PyTree:
    """Indexes the first axis of every leaf.

    Args:
        stacked: A tree whose leaves are `[n, ...]`.
        index: An integer, a slice or an array of indices.
    """
    return jax.tree.map(lambda leaf: leaf[index], stacked)


@jax.jit
def is_finite(tree: PyTree) -> jax.Array:
    """Whether no leaf holds NaN or infinity.

    Args:
        tree: A tree of arrays.
    """
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def same_bits(one: PyTree, other: PyTree) -> bool:
    """Whether two trees are equal, bit for bit.

    Args:
        one: A tree of arrays.
        other: A tree of the same structure.
    """
    pairs = zip(*map(jax.tree.leaves, jax.device_get((one, other))), strict=True)
    return all(a.tobytes() == b.tobytes() for a, b in pairs)


@jax.jit
def minus(new: PyTree, old: PyTree) -> PyTree:
    """`new - old` in float32 at least, as one compiled call.

    Args:
        new: A tree of arrays.
        old: A tree of the same structure.
    """
    return jax.tree.map(jnp.subtract, widen(new), widen(old))


def fill(like: PyTree, leaves: Mapping[str, np.ndarray], prefix: str = "") -> PyTree:
    """Builds a tree from stored leaves.

    Args:
        like: A newly initialised tree, which gives the structure and the dtypes. Embedding rows
            that were added after the leaves were stored keep their values from this tree.
        leaves: The stored arrays, by path.
        prefix: The path under which the tree was stored.

    Raises:
        InputError: If a leaf is missing, or its stored shape does not fit.
    """

    def fill_leaf(path: str, initial: Any) -> np.ndarray:
        initial = np.asarray(initial)
        stored = leaves.get(f"{prefix}/{path}".strip("/"), None if initial.size else initial)
        if stored is None or stored.shape[1:] != initial.shape[1:] or stored.size > initial.size:
            raise InputError(
                f"The model has changed since it was stored: it now has {path} of shape "
                f"{initial.shape}, and the run has {name_some(leaves, 4)}. Restore its code."
            )
        stored = stored.astype(initial.dtype, copy=False)
        if stored.shape == initial.shape:
            return stored
        return np.concatenate([stored, initial[len(stored) :]])

    return map_named(fill_leaf, like)
