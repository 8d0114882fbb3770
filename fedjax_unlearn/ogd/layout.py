"""What both kinds of basis share: their settings, and which leaves of the parameters they cover."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any
ApplyFn = Callable[[Any, Any], jax.Array]
Leaves = Sequence[jax.Array]
# The path and the parameter shape of each covered leaf.
Layout = tuple[tuple[str, tuple[int, ...]], ...]


def layout_of(tree: PyTree, leading_axes: int = 0) -> Layout:
    """Lists the path and the shape of each leaf.

    Args:
        tree: Parameters, or a tree like them.
        leading_axes: How many axes to leave out at the start of each shape.
    """
    # NNX boxes leaves in some trees and not in others; a box adds `.value` to the path.
    return tuple(
        (jax.tree_util.keystr(path).removesuffix(".value"), jnp.shape(leaf)[leading_axes:])
        for path, leaf in jax.tree.leaves_with_path(tree)
    )


def locate(layout: Layout, tree: PyTree, what: str, leading_axes: int = 0) -> tuple[int, ...]:
    """Returns the position of each covered leaf among the leaves of `tree`, and checks its shape.

    Matching by path lets a basis under `optax.masked` pick its leaves from a whole tree.

    Args:
        layout: The leaves that a basis covers.
        tree: Holds those leaves, and perhaps more.
        what: A plural noun for `tree` in errors, such as "updates".
        leading_axes: How many axes its leaves have before the parameter's shape.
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
    """Returns the covered leaves themselves, given the arguments of `locate`."""
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in locate(layout, tree, what, leading_axes)]


def leading_size(tree: PyTree, what: str) -> int:
    """Returns `n`, after checking that every leaf is `[n, ...]`.

    Args:
        tree: A batch of examples or of directions.
        what: A plural noun for `tree` in errors.
    """
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
    sizes = {shape[:1] for shape in shapes}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(f"The {what} need one shared leading axis, but have shapes {shapes}.")
    return shapes[0][0]


def with_leaves(tree: PyTree, leaves: Sequence[Any]) -> PyTree:
    """Returns a tree of the same structure that holds other leaves.

    Args:
        tree: Gives the structure.
        leaves: One for each leaf of `tree`, in order.
    """
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def widen(leaf: Any) -> jax.Array:
    """Raises a floating-point leaf to at least single precision.

    Args:
        leaf: An array of any dtype. Integers and wider floats are returned as they are.
    """
    leaf = jnp.asarray(leaf)
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return leaf.astype(jnp.float32) if narrow else leaf


def replicated_sharding(leaf: jax.Array) -> jax.NamedSharding | None:
    """The sharding that replicates a result, for operations that must be told one.

    Args:
        leaf: An operand. The result is `None` unless its mesh has explicit axes.
    """
    mesh = jax.typeof(leaf).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def replicate(leaf: Any) -> jax.Array:
    """Gathers a leaf that is sharded over explicit axes, so that any operation applies.

    Args:
        leaf: An array, sharded or not.
    """
    leaf = jnp.asarray(leaf)
    return jax.sharding.reshard(leaf, replicated_sharding(leaf)) if is_sharded(leaf) else leaf


def is_sharded(leaf: jax.Array) -> bool:
    """Whether a leaf is split over explicit mesh axes."""
    return any(axis is not None for axis in jax.typeof(leaf).sharding.spec)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BasisConfig:
    """The arguments of `project` or `project_examples`, kept in the state for `protect` to find."""

    capacity: int
    name: str | None
    apply_fn: ApplyFn | None = dataclasses.field(default=None, hash=False)
    refresh: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.capacity, jax.Array):
            raise TypeError(
                "capacity sets the size of the state, so it must be a Python integer. "
                'Under `optax.inject_hyperparams`, pass `static_args="capacity"`.'
            )
        if not isinstance(self.capacity, numbers.Integral) or self.capacity < 1:
            raise ValueError(f"capacity must be a positive integer, not {self.capacity!r}.")
