"""Pytrees as flat dictionaries keyed by path, and the arithmetic that optax lacks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some

PyTree: TypeAlias = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as text, such as `Dense_0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: PyTree) -> dict[str, Any]:
    """The leaves of a tree, keyed by path."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def under(leaves: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The leaves of a flattened tree's subtree, keyed by their paths within it."""
    return {
        name[len(prefix) + 1 :]: leaf
        for name, leaf in leaves.items()
        if f"{name}/".startswith(f"{prefix}/")
    }


def map_named(fn: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """Like `jax.tree.map`, with each leaf's path as the first argument."""
    return jax.tree.map_with_path(lambda path, *leaves: fn(path_name(path), *leaves), tree, *rest)


def replace(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """Puts leaves in at their paths, whether a leaf or `None` stands there now."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaves.get(path_name(path), leaf), tree, is_leaf=lambda x: x is None
    )


def select(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` where the scalar condition holds and `old` otherwise, copying no unchanged leaf."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def widen(tree: PyTree) -> PyTree:
    """Casts leaves to float32 at least, which is what sums over clients and rounds need."""
    return jax.tree.map(
        lambda x: x if x.dtype == np.float32 else x.astype(jnp.promote_types(x.dtype, jnp.float32)),
        tree,
    )


def grow(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Pads the leading axes of a host array with zeros, until they have these lengths."""
    extra = [want - have for want, have in zip(shape, array.shape, strict=False)]
    if not any(extra):
        return array
    return np.pad(array, [(0, more) for more in extra] + [(0, 0)] * (array.ndim - len(extra)))


@jax.jit
def add_scaled(tree: PyTree, scale: float, other: PyTree) -> PyTree:
    """`tree + scale * other` in the types of `tree`, as one compiled call for all the leaves."""
    return jax.tree.map(lambda x, y: (x + scale * y).astype(x.dtype), tree, other)


def zeros(like: PyTree) -> PyTree:
    """Host zeros, in float32 at least."""
    return jax.tree.map(lambda x: np.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), like)


def ravel(tree: PyTree) -> np.ndarray:
    """The leaves as one host vector, in float32 at least."""
    return np.concatenate(
        [np.ravel(leaf) for leaf in widen([np.asarray(x) for x in jax.tree.leaves(tree)])]
    )


def unravel(vectors: np.ndarray, like: PyTree) -> PyTree:
    """Undoes `ravel` along the last axis."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(vectors, np.cumsum([leaf.size for leaf in leaves])[:-1], -1)
    shapes = [vectors.shape[:-1] + leaf.shape for leaf in leaves]
    return jax.tree.unflatten(structure, map(np.reshape, parts, shapes))


def nth(stacked: PyTree, index: Any) -> PyTree:
    """Indexes the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], stacked)


@jax.jit
def is_finite(tree: PyTree) -> jax.Array:
    """Whether no leaf holds NaN or infinity."""
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def same_bits(one: PyTree, other: PyTree) -> bool:
    """Whether two trees of one structure are equal, bit for bit."""
    pairs = zip(*map(jax.tree.leaves, jax.device_get((one, other))), strict=True)
    return all(a.tobytes() == b.tobytes() for a, b in pairs)


@jax.jit
def minus(new: PyTree, old: PyTree) -> PyTree:
    """`new - old`, in float32 at least."""
    return jax.tree.map(jnp.subtract, widen(new), widen(old))


def fill(like: PyTree, leaves: Mapping[str, np.ndarray], prefix: str = "") -> PyTree:
    """`like` with the stored leaves, keeping the rows that a table has gained since."""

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
