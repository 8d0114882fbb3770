"""Compact forms of one leaf's per-example gradients, read off the gradient's jaxpr.

For one example, a dense layer's gradient is an outer product, and an embedding's is a few
rows. We look at how JAX computes each gradient, not at the model, so a form is used only
where it is exact: a weight that is shared, rescaled or applied at several positions ends in
another operation and gets none.

Each form stands for the leaf's columns of a Jacobian, `J` of shape `[n, size]`, and has four
methods: `dot` is `J u`, `combine` is `J^T c`, `expand` is `J`, and `gram` is `J K^T`, with the
array module as an argument so that it can run on the host in float64. The example axis of
every array is the last, which suits the matrix products best.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_unlearn.ogd.layout import Leaves

# `Lookup.gram` unrolls a loop over the ids of one example.
_MAX_LOOKUPS = 64


class Dense(NamedTuple):
    """Gradients as they are, `[size, n]`."""

    values: jax.Array

    def dot(self, leaf: jax.Array) -> jax.Array:
        return leaf.reshape(-1) @ self.values

    def combine(self, weights: jax.Array, size: int) -> jax.Array:
        return self.values @ weights

    def expand(self, size: int) -> jax.Array:
        return self.values.T

    def gram(self, other: "Dense", xp: Any) -> Any:
        return self.values.T @ other.values


class Outer(NamedTuple):
    """Gradient `i` is the outer product of `left[:, i]` and `right[:, i]`."""

    left: jax.Array
    right: jax.Array

    def dot(self, leaf: jax.Array) -> jax.Array:
        matrix = leaf.reshape(len(self.left), len(self.right))
        if len(self.left) < len(self.right):
            return ((matrix @ self.right) * self.left).sum(0)
        # Folded into the product, this small transpose would be made of the large factor.
        return ((lax.optimization_barrier(matrix.T) @ self.left) * self.right).sum(0)

    def combine(self, weights: jax.Array, size: int) -> jax.Array:
        if len(self.left) < len(self.right):
            return jnp.inner(self.left * weights, self.right)
        return jnp.inner(self.left, self.right * weights)

    def expand(self, size: int) -> jax.Array:
        return (self.left.T[:, :, None] * self.right.T[:, None, :]).reshape(-1, size)

    def gram(self, other: "Outer", xp: Any) -> Any:
        return (self.left.T @ other.left) * (self.right.T @ other.right)


class Lookup(NamedTuple):
    """Gradient `i` is a zero table with rows added to it.

    `ids` is `[lookups, n]` and `values` is `[lookups, width, n]`.
    """

    ids: jax.Array
    values: jax.Array

    def dot(self, leaf: jax.Array) -> jax.Array:
        table = leaf.reshape(-1, self.values.shape[1])
        return (table[self.ids] * self.values.mT).sum((0, 2))

    def combine(self, weights: jax.Array, size: int) -> jax.Array:
        return _table(self.ids, (self.values * weights).mT, size)

    def expand(self, size: int) -> jax.Array:
        return jax.vmap(lambda ids, values: _table(ids, values, size), -1)(self.ids, self.values)

    def gram(self, other: "Lookup", xp: Any) -> Any:
        return sum(
            xp.where(other.ids[:, :, None] == ids, other.values.mT @ values, 0).sum(0).T
            for ids, values in zip(self.ids, self.values, strict=True)
        )


def _table(ids: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """A flat table of zeros with `values` added at `ids`."""
    width = values.shape[-1]
    return jnp.zeros((size // width, width), values.dtype).at[ids].add(values).reshape(-1)


class Zero(NamedTuple):
    """The gradient is zero: the leaf is unused, or behind `stop_gradient`."""


Factor = Dense | Outer | Lookup
Form = Outer | Lookup | Zero | None


def same_form(a: Any, b: Any) -> bool:
    """Whether `a.gram(b)` applies.

    Args:
        a: One leaf's columns in a Jacobian.
        b: The same leaf's columns in another Jacobian.
    """
    return isinstance(a, Factor) and type(a) is type(b) and a[-1].shape[-2] == b[-1].shape[-2]


def _outer_form(eqn: Any, left: jax.Array, right: jax.Array) -> Form:
    """A matrix product that sums over nothing is an outer product."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    if any(left.shape[axis] != 1 for axis in (*summed, *batch)):
        return None
    return Outer(left.reshape(-1), right.reshape(-1))


def _transposed_form(form: Outer, shape: tuple[int, ...], permutation: Sequence[int]) -> Form:
    """An outer product stays one if its two groups of axes only swap places."""
    order = [axis for axis in permutation if shape[axis] != 1]
    ascending = sorted(order)
    if order == ascending:
        return form
    split = ascending.index(order[0])
    is_swap = order == ascending[split:] + ascending[:split]
    if is_swap and math.prod(shape[: order[0]]) == form.left.size:
        return Outer(form.right, form.left)
    return None


def _lookup_form(eqn: Any, table: jax.Array, ids: jax.Array, values: jax.Array) -> Form:
    """Whole rows added to a table of zeros."""
    window = tuple(range(ids.ndim - 1, values.ndim))
    whole_rows = eqn.params["dimension_numbers"] == lax.ScatterDimensionNumbers(window, (0,), (0,))
    if not whole_rows or values.shape[ids.ndim - 1 :] != table.shape[1:]:
        return None
    # With many lookups in a short table, comparing ids costs more than the table does.
    if not 0 < ids.size <= _MAX_LOOKUPS or ids.size**2 > len(table) or table.size == 0:
        return None
    ids, values = ids.reshape(-1).astype(jnp.int32), values.reshape(ids.size, -1)
    inside = jnp.clip(ids, 0, len(table) - 1)
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        values = jnp.where((ids == inside)[:, None], values, 0)
    return Lookup(inside, values)


def _form(eqn: Any, args: Sequence[Any], forms: Sequence[Form]) -> Form:
    """The form of an operation's result, given those of its arguments."""
    name, first = eqn.primitive.name, forms[0] if forms else None
    if name == "dot_general":
        return _outer_form(eqn, *args)
    if name == "scatter-add" and isinstance(first, Zero):
        return _lookup_form(eqn, *args)
    if name == "transpose" and isinstance(first, Outer):
        return _transposed_form(first, args[0].shape, eqn.params["permutation"])
    if name == "broadcast_in_dim" and isinstance(first, Zero):
        return first
    # Forms describe the flat leaf, so these change nothing.
    if name == "reshape" and eqn.params["dimensions"] is None:
        return first
    if name == "convert_element_type" and jnp.issubdtype(args[0].dtype, jnp.floating):
        return first if jnp.issubdtype(eqn.params["new_dtype"], jnp.floating) else None
    return None


def _evaluate(closed: Any, args: Sequence[tuple[Any, Form]]) -> list[tuple[Any, Form]]:
    """Runs a jaxpr, and carries a form beside each value."""
    from jax.extend.core import Literal, primitives  # Unstable, so `ogd` must load without it.

    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, args, strict=True))
    known.update((var, (x, None)) for var, x in zip(jaxpr.constvars, closed.consts, strict=True))

    def read(var: Any) -> tuple[Any, Form]:
        if isinstance(var, Literal):
            aval: Any = var.aval
            return jnp.asarray(var.val, aval.dtype), None if np.any(var.val) else Zero()
        return known[var]

    for eqn in jaxpr.eqns:
        inputs = [read(var) for var in eqn.invars]
        if eqn.primitive is primitives.jit_p:
            results = _evaluate(eqn.params["jaxpr"], inputs)
        else:
            values, forms = [x for x, _ in inputs], [form for _, form in inputs]
            with eqn.ctx.manager:
                out = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
            if eqn.primitive.multiple_results:
                results = [(x, None) for x in out]
            else:
                results = [(out, _form(eqn, values, forms))]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def factored_gradient(
    value_fn: Callable[[Leaves], jax.Array], leaves: Leaves
) -> list[Factor | Zero]:
    """Returns the gradient of one example's output, each leaf in its most compact form.

    The factors have no example axis until this function is vmapped. Call it under `jit`, which
    discards the full gradients of the leaves that were factored.

    Jaxprs are not a stable interface. If this JAX's cannot be read, the function warns and gives
    every leaf as `Dense`, which is as exact and more expensive.

    Args:
        value_fn: The scalar output, as a function of the leaves.
        leaves: Where to take the gradient.
    """
    closed = jax.make_jaxpr(jax.grad(value_fn))(list(leaves))
    try:
        results = _evaluate(closed, [(leaf, None) for leaf in leaves])
    except Exception as error:  # The model has been traced by now, so the fault is not its own.
        warnings.warn(
            f"ogd cannot read the jaxprs of JAX {jax.__version__} ({error!r}), so it uses no "
            "compact gradients. That is slower, and less accurate for nearly dependent "
            "directions. Upgrade fedjax-unlearn, or use an older JAX.",
            RuntimeWarning,
            stacklevel=2,
        )
        results = [(grad, None) for grad in jax.grad(value_fn)(list(leaves))]

    def cast(x: jax.Array, dtype: Any) -> jax.Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return [
        Dense(grad.reshape(-1))
        if form is None
        else type(form)(*(cast(x, grad.dtype) for x in form))
        for grad, form in results
    ]
