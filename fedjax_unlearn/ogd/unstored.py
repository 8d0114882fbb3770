"""OGD with no stored basis: the projection is worked out from the protected examples."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn.ogd import jacobian, models
from fedjax_unlearn.ogd.gradients import ProtectedOutputs, as_partial
from fedjax_unlearn.ogd.jacobian import Jacobian
from fedjax_unlearn.ogd.layout import (
    BasisConfig,
    Layout,
    Leaves,
    PyTree,
    layout_of,
    locate,
    select,
    with_leaves,
)

# Leaves with no compact form are held in full up to this many numbers a direction, or up to
# a hundredth of the model. That covers biases, and saves replaying the model for their sake.
_MAX_DENSE = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """The protected rows `J`, and a matrix `W` such that `W J` has orthonormal or zero rows.

    Attributes:
        jacobians: The rows, one entry for each call that added some.
        whitening: `W`, `[rows, rows]`; None while there are no rows.
        layout: The covered leaves.
    """

    jacobians: tuple[Jacobian, ...]
    whitening: jax.Array | None
    layout: Layout = dataclasses.field(metadata={"static": True})


class ProjectExamplesState(NamedTuple):
    """The state of `project_examples`. The counts mean what they do in `ProjectState`."""

    span: Any
    rank: jax.Array
    num_dropped: jax.Array
    num_nonfinite: jax.Array
    settings: BasisConfig


def project_examples(
    apply_fn: Callable[..., jax.Array],
    capacity: int,
    *,
    refresh: bool = False,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The projection of `project`, `u - J^T (J J^T)^+ J u`, with no stored basis.

    A row of `J` costs two short vectors for a dense layer, and the rows that were looked up
    for an embedding. Other leaves are replayed by a JVP and a VJP, from the examples and a
    copy of the parameters at which they were protected. Put it last in a chain, and fill it
    with `protect_examples`. Each such call changes the structure of the state.

    Args:
        apply_fn: `(params, inputs) -> [n, classes]` or `[n]`, in evaluation mode. Or an
            `nnx.Module`, to be protected with `protect_nnx`.
        capacity: The most directions to hold, dependent ones included. Later ones are
            dropped with a warning, and `info` counts them.
        refresh: Whether `protect_examples` also retakes all earlier examples' gradients at the
            new parameters (OGD+; Bennani and Sugiyama, 2020).
        name: Tells this basis from others in the same optimizer.

    Examples:
        >>> from fedjax_unlearn import ogd
        >>> tx = optax.chain(optax.sgd(1.0), ogd.project_examples(lambda w, x: x @ w, 4))
        >>> params = jnp.zeros(2)
        >>> state = ogd.protect_examples(tx.init(params), params, jnp.array([[2.0, 0.0]]))
        >>> tx.update(jnp.array([3.0, 4.0]), state)[0].tolist()
        [0.0, -4.0]
    """
    checked_fn = as_partial(apply_fn)  # Refuses what is not a function now, not at first use.
    # A module changes as it trains, so the state holds a copy, from which `unpack` reads the form.
    model_fn = checked_fn if models.is_nnx_module(apply_fn) else apply_fn
    settings = BasisConfig(capacity, name, model_fn, refresh)

    def init(params: PyTree) -> ProjectExamplesState:
        covered = layout_of(params)
        # `optax.tree.map_params` matches a state against `init` of a tree with no leaves.
        # A leaf matches whatever the span has grown into.
        span = Span((), None, covered) if covered else jnp.int32(0)
        return ProjectExamplesState(span, jnp.int32(0), jnp.int32(0), jnp.int32(0), settings)

    def update(
        updates: PyTree, state: ProjectExamplesState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProjectExamplesState]:
        del params, extra_args
        if not layout(state) or not state.span.jacobians:
            return updates, state
        return _project(updates, state.span), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
@jacobian.precise
def _project(updates: PyTree, span: Span) -> PyTree:
    assert span.whitening is not None
    leaves = select(span.layout, updates, "updates")
    real = [jacobian.to_real(leaf) for leaf in leaves]
    products = jnp.concatenate([jacobian.dot(j, dict(enumerate(real))) for j in span.jacobians])
    # Multiplying by `W` twice loses half as many digits as multiplying by `W^T W` once.
    weights = (span.whitening @ products) @ span.whitening
    ends = itertools.accumulate(len(jac) for jac in span.jacobians)
    for jac, end in zip(span.jacobians, ends, strict=True):
        real = jacobian.subtract(jac, weights[end - len(jac) : end], real)
    return with_leaves(updates, list(map(jacobian.from_real, real, leaves)))


def _whiten_on_host(dtype: Any, columns: Sequence, rests: dict) -> tuple[np.ndarray, np.ndarray]:
    """`W` and the rank. Forming `J J^T` squares the condition number, so it takes float64."""

    def to_host(x: Any) -> np.ndarray:
        return np.asarray(x, np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else None)

    columns, rests = jax.tree.map(to_host, (columns, rests))
    ends = list(itertools.accumulate(len(valid) for valid, _ in columns))
    spans = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    gram = np.zeros((ends[-1], ends[-1]))
    for (i, j), rest in rests.items():
        block = jacobian.factored_gram(columns[i][1], columns[j][1], np)
        gram[spans[i], spans[j]] = block if rest is None else block + rest
        if i != j:
            gram[spans[j], spans[i]] = gram[spans[i], spans[j]].T

    # Unit rows make the rank cut blind to the rows' scales.
    squares = np.diag(gram)
    usable = np.isfinite(squares) & (squares > 0)
    scales = np.where(usable, np.where(usable, squares, 1) ** -0.5, 0)
    gram = np.where(np.outer(usable, usable), gram + gram.T, 0) / 2
    values, vectors = np.linalg.eigh(gram * np.outer(scales, scales))
    # Below this, a direction is lost in the roundings: of the device's share of the Gram
    # matrix if it has one, and otherwise of applying `W`.
    on_device = any(rest is not None for rest in rests.values())
    cut = max(np.finfo(dtype).eps * (2 if on_device else 0.02), 1e-14) * values[-1]
    kept = values > cut
    gains = np.where(kept, np.where(kept, values, 1) ** -0.5, 0)
    return (gains[:, None] * vectors.T * scales).astype(dtype), np.asarray(kept.sum(), np.int32)


_remaining_gram = jax.jit(jacobian.precise(jacobian.remaining_gram))


def _with_jacobians(
    state: ProjectExamplesState, jacobians: Sequence[Jacobian]
) -> ProjectExamplesState:
    """The state that protects exactly these rows."""
    pairs = itertools.combinations_with_replacement(range(len(jacobians)), 2)
    rests = {(i, j): _remaining_gram(jacobians[i], jacobians[j]) for i, j in pairs}
    args = ([(jac.valid, jac.columns) for jac in jacobians], rests)
    leaves = jax.tree.leaves(args)
    dtype = np.float64 if any(x.dtype == np.float64 for x in leaves) else np.float32
    whiten = functools.partial(_whiten_on_host, dtype)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        size = sum(map(len, jacobians))
        shapes = jax.ShapeDtypeStruct((size, size), dtype), jax.ShapeDtypeStruct((), np.int32)
        whitening, rank = jax.pure_callback(whiten, shapes, *args, vmap_method="sequential")
    else:
        whitening, rank = map(jnp.asarray, whiten(*args))
    return state._replace(span=Span(tuple(jacobians), whitening, layout(state)), rank=rank)


@functools.partial(jax.jit, static_argnames=("covered", "keep_examples"))
@jacobian.precise
def _of_outputs(
    outputs: ProtectedOutputs, params: PyTree, covered: Layout, keep_examples: bool
) -> Jacobian:
    max_dense = max(_MAX_DENSE, sum(math.prod(shape) for _, shape in covered) // 100)
    jac = jacobian.of_outputs(outputs, params, locate(covered, params, "parameters"), max_dense)
    if keep_examples:
        jac = dataclasses.replace(jac, outputs=outputs)
    # The copy keeps the state alive when the caller later donates `params`.
    return jax.tree.map(jnp.copy, jacobian.restrict(jac, jacobian.finite(jac)))


_of_directions = jax.jit(jacobian.of_directions)


def layout(state: ProjectExamplesState) -> Layout:
    """Lists the leaves of the parameters that the basis covers.

    Args:
        state: The state of `project_examples`.
    """
    return state.span.layout if isinstance(state.span, Span) else ()


def _room(state: ProjectExamplesState) -> int:
    return state.settings.capacity - sum(map(len, state.span.jacobians))


def _append(
    state: ProjectExamplesState, old: Sequence[Jacobian], new: Jacobian | None, num_offered: int
) -> ProjectExamplesState:
    """Joins the rows that fit to the old ones, and counts the rest as dropped."""
    num_kept = 0 if new is None else new.valid.sum(dtype=jnp.int32)
    num_taken = 0 if new is None else len(new)
    if new is not None or old is not state.span.jacobians:
        state = _with_jacobians(state, old if new is None else [*old, new])
    return state._replace(
        num_dropped=state.num_dropped + num_offered - num_kept,
        num_nonfinite=state.num_nonfinite + num_taken - num_kept,
    )


def add_directions(state: ProjectExamplesState, directions: Leaves) -> ProjectExamplesState:
    """Adds explicit directions to the protected span.

    Args:
        state: The state of `project_examples`.
        directions: `[n, ...]` for each covered leaf.
    """
    room = _room(state)
    new = _of_directions([x[:room] for x in directions]) if room else None
    return _append(state, state.span.jacobians, new, len(directions[0]))


def add_outputs(
    state: ProjectExamplesState, outputs: ProtectedOutputs, params: PyTree
) -> ProjectExamplesState:
    """Adds the gradients of a model's outputs to the protected span.

    Args:
        state: The state of `project_examples`.
        outputs: One for each direction.
        params: Where to take the gradients.
    """
    room = _room(state)
    refresh = state.settings.refresh
    old = state.span.jacobians
    differentiate = functools.partial(
        _of_outputs, params=params, covered=layout(state), keep_examples=refresh
    )
    if refresh and old:
        old = [jac if jac.outputs is None else differentiate(jac.outputs) for jac in old]
    fitting = outputs if len(outputs) <= room else outputs.take(slice(room))
    return _append(state, old, differentiate(fitting) if room else None, len(outputs))


def emptied(state: ProjectExamplesState) -> ProjectExamplesState:
    """Returns the state as `init` made it.

    Args:
        state: The state of `project_examples`.
    """
    span = Span((), None, layout(state)) if layout(state) else state.span
    return jax.tree.map(jnp.zeros_like, state._replace(span=span))
