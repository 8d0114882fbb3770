"""OGD on a stored orthonormal basis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn.ogd import gram_schmidt
from fedjax_unlearn.ogd.gradients import ProtectedOutputs
from fedjax_unlearn.ogd.layout import (
    BasisConfig,
    Layout,
    Leaves,
    PyTree,
    layout_of,
    select,
    widen,
    with_leaves,
)

_WHEN_FULL = ("keep", "compress")


class ProjectState(NamedTuple):
    """The state of `project`.

    Attributes:
        basis: Like the parameters, with leaves `[capacity, ...]`. The first `rank` rows are
            orthonormal and the rest are zero.
        moments: `[capacity, capacity]`, how much each direction matters; only for "compress".
        rank: The dimension of the protected span.
        num_dropped: Directions that were offered and are not protected.
        num_nonfinite: Those of them that held NaN or infinity.
        settings: The transform's arguments.
    """

    basis: PyTree
    moments: jax.Array | None
    rank: jax.Array
    num_dropped: jax.Array
    num_nonfinite: jax.Array
    settings: BasisConfig


def project(
    capacity: int, *, when_full: str = "keep", name: str | None = None
) -> optax.GradientTransformationExtraArgs:
    """Takes the span of a stored basis `Q` out of each update: `u - Q^T Q u`.

    Put it last in a chain: whatever rescales coordinates afterwards, such as Adam, turns the
    update back into the span. The basis starts empty; fill it with `protect`.

    Args:
        capacity: The most directions to hold. The basis is like the parameters, with
            leaves `[capacity, ...]` in at least float32.
        when_full: "keep" keeps the old directions and drops new ones, with a warning.
            "compress" keeps the principal directions of all that were offered. That is a variant
            of PCA-OGD (Doan et al., 2021), which appends a centred PCA of each task to a basis that
            grows. `info` counts what was lost either way.
        name: Tells this basis from others in the same optimizer.

    Examples:
        >>> from fedjax_unlearn import ogd
        >>> tx = optax.chain(optax.sgd(1.0), ogd.project(capacity=4))
        >>> state = ogd.protect(tx.init(jnp.zeros(2)), jnp.array([[2.0, 0.0]]))
        >>> tx.update(jnp.array([3.0, 4.0]), state)[0].tolist()
        [0.0, -4.0]
    """
    settings = BasisConfig(capacity, name)
    if when_full not in _WHEN_FULL:
        raise ValueError(f"Unknown when_full {when_full!r}. Choose one of {_WHEN_FULL}.")

    def empty_rows(leaf: jax.Array) -> jax.Array:
        # Broadcasting keeps the parameter's sharding.
        zeros = jnp.zeros_like(leaf, dtype=widen(leaf).dtype)
        return jnp.broadcast_to(zeros, (capacity, *zeros.shape))

    def init(params: PyTree) -> ProjectState:
        basis = jax.tree.map(empty_rows, params)
        moments = None
        if when_full == "compress":
            leaves = jax.tree.leaves(basis) or [jnp.zeros(1)]
            dtype = jax.eval_shape(gram_schmidt.overlaps, leaves, leaves).dtype
            moments = jnp.zeros((capacity, capacity), dtype)
        return ProjectState(basis, moments, jnp.int32(0), jnp.int32(0), jnp.int32(0), settings)

    def update(
        updates: PyTree, state: ProjectState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProjectState]:
        del params, extra_args
        return _project(updates, state.basis), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _project(updates: PyTree, basis: PyTree) -> PyTree:
    leaves = select(layout_of(basis, 1), updates, "updates")
    if not leaves:
        return updates
    basis = jax.tree.leaves(basis)
    vector = [u.astype(b.dtype) for u, b in zip(leaves, basis, strict=True)]
    vector = gram_schmidt.remove_span(vector, basis)
    return with_leaves(updates, [x.astype(u.dtype) for x, u in zip(vector, leaves, strict=True)])


def layout(state: ProjectState) -> Layout:
    """Lists the leaves of the parameters that the basis covers.

    Args:
        state: The state of `project`.
    """
    return layout_of(state.basis, 1)


def _add(state: ProjectState, rows_fn: gram_schmidt.RowsFn, num_rows: int) -> ProjectState:
    """Adds rows by the state's rule for a full basis."""
    basis, moments = jax.tree.leaves(state.basis), state.moments

    def cast_rows(index: jax.Array) -> Leaves:
        return [x.astype(b.dtype) for x, b in zip(rows_fn(index), basis, strict=True)]

    if moments is None:
        basis, rank, lost, nonfinite = gram_schmidt.extend(basis, state.rank, cast_rows, num_rows)
    else:
        basis, rank, lost, nonfinite, moments = gram_schmidt.compress(
            basis, state.rank, moments, cast_rows, num_rows
        )
    return state._replace(
        basis=with_leaves(state.basis, basis),
        moments=moments,
        rank=rank,
        num_dropped=state.num_dropped + lost + nonfinite,
        num_nonfinite=state.num_nonfinite + nonfinite,
    )


@jax.jit
def add_directions(state: ProjectState, directions: Leaves) -> ProjectState:
    """Adds explicit directions to the protected span.

    Args:
        state: The state of `project`.
        directions: `[n, ...]` for each covered leaf.
    """
    return _add(state, lambda index: [x[index] for x in directions], len(directions[0]))


@jax.jit
def add_outputs(state: ProjectState, outputs: ProtectedOutputs, params: PyTree) -> ProjectState:
    """Adds the gradients of a model's outputs to the protected span.

    Args:
        state: The state of `project`.
        outputs: One for each direction.
        params: Where to take the gradients.
    """

    def rows_fn(index: jax.Array) -> Leaves:
        return select(layout(state), outputs.take(index).gradients(params), "parameters", 1)

    return _add(state, rows_fn, len(outputs))


def emptied(state: ProjectState) -> ProjectState:
    """Returns the state as `init` made it.

    Args:
        state: The state of `project`.
    """
    return jax.tree.map(jnp.zeros_like, state)
