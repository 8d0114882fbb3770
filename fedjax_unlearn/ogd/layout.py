"""Which leaves a basis covers, and how to find them in a tree that holds more."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any
Leaves = Sequence[jax.Array]
# The path and the parameter shape of each covered leaf.
Layout = tuple[tuple[str, tuple[int, ...]], ...]


def layout_of(tree: PyTree, leading_axes: int = 0) -> Layout:
    """Lists the leaves' paths, and their shapes without the leading axes."""
    # NNX boxes leaves in some trees and not in others; a box adds `.value` to the path.
    return tuple(
        (jax.tree_util.keystr(path).removesuffix(".value"), jnp.shape(leaf)[leading_axes:])
        for path, leaf in jax.tree.leaves_with_path(tree)
    )


def locate(layout: Layout, tree: PyTree, what: str, leading_axes: int = 0) -> tuple[int, ...]:
    """Finds each covered leaf among the leaves of `tree`, and checks its shape.

    Matching by path lets a basis under `optax.masked` pick its leaves from a whole tree.
    """
    found = {path: (i, shape) for i, (path, shape) in enumerate(layout_of(tree))}
    for path, expected in layout:
        if path not in found:
            raise ValueError(
                f"The {what} have no leaf at {path or 'the root'}, only {list(found)}. "
                "They need the structure of the parameters that were given to `init`."
            )
        shape = found[path][1]
        if len(shape) < leading_axes or shape[leading_axes:] != expected:
            wanted = ", ".join(["n"] * leading_axes + [str(size) for size in expected])
            raise ValueError(
                f"The {what} have shape {shape} at {path or 'the root'}; expected ({wanted})."
                + " For a single direction, add a leading axis of length 1." * leading_axes
            )
    return tuple(found[path][0] for path, _ in layout)


def select(layout: Layout, tree: PyTree, what: str, leading_axes: int = 0) -> list[jax.Array]:
    """Returns the covered leaves of `tree`, in the order of `layout`."""
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in locate(layout, tree, what, leading_axes)]


def leading_size(tree: PyTree, what: str) -> int:
    """The length of the leading axis that all leaves must share."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
    sizes = {shape[:1] for shape in shapes}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(f"The {what} need one shared leading axis, but have shapes {shapes}.")
    return shapes[0][0]


def with_leaves(tree: PyTree, leaves: Sequence[Any]) -> PyTree:
    """A tree of the same structure that holds other leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def widen(leaf: Any) -> jax.Array:
    """Raises a floating-point leaf to at least single precision."""
    leaf = jnp.asarray(leaf)
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return leaf.astype(jnp.float32) if narrow else leaf


def replicated_sharding(leaf: jax.Array) -> jax.NamedSharding | None:
    """No sharding on the mesh of `leaf`, if its axes are explicit and so need to be told."""
    mesh = jax.typeof(leaf).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def replicate(leaf: Any) -> jax.Array:
    """Gathers a leaf that is sharded over explicit axes, so that any operation applies."""
    leaf = jnp.asarray(leaf)
    return jax.sharding.reshard(leaf, replicated_sharding(leaf)) if is_sharded(leaf) else leaf


def is_sharded(leaf: jax.Array) -> bool:
    """Whether a leaf is split over explicit mesh axes."""
    return any(axis is not None for axis in jax.typeof(leaf).sharding.spec)


def per_row(values: jax.Array, rows: jax.Array) -> jax.Array:
    """Shapes `[n]` values to broadcast against `[n, ...]` rows."""
    return values.reshape(values.shape + (1,) * (rows.ndim - 1))


def trailing_axes(rows: jax.Array) -> tuple[int, ...]:
    """Every axis but the first."""
    return tuple(range(1, rows.ndim))
