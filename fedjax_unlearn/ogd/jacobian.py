"""The Jacobian `J` of protected outputs as an operator: `J u`, `J^T c` and `J J^T`.

Each leaf's columns are held in a compact form from `factors`, or not at all: then they are
replayed from the examples, by a JVP and a VJP. Everything here is real; a complex leaf is
seen as a pair of real ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_unlearn.ogd import factors
from fedjax_unlearn.ogd.gradients import ProtectedOutputs
from fedjax_unlearn.ogd.gram_schmidt import finite_rows
from fedjax_unlearn.ogd.layout import Leaves, PyTree, is_sharded, replicate, widen, with_leaves

# The most numbers in one chunk of full gradients: 64 MB in float32.
CHUNK_FLOATS = 2**24
# With fewer rows than this in a chunk, one JVP a row is cheaper than recomputing chunks.
_MIN_CHUNK_ROWS = 4


class Replayed(NamedTuple):
    """Marks a leaf whose columns are recomputed at each use."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jacobian:
    """Rows that were protected together.

    Attributes:
        columns: For each covered leaf, a form from `factors`, or `Replayed`.
        valid: `[n]`; the other rows count as zero.
        outputs: The examples, if they are needed again.
        params: The leaves of the parameters where the rows were taken, if any is replayed.
        structure: The tree structure of those parameters.
        positions: Where each covered leaf sits among the leaves of `params`.
        sizes: The real numbers in each covered leaf.
    """

    columns: tuple[Any, ...]
    valid: jax.Array
    outputs: ProtectedOutputs | None
    params: tuple[jax.Array, ...]
    structure: Any = dataclasses.field(metadata={"static": True})
    positions: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.valid.shape[0]

    def leaves_of(self, kind: Any, among: Sequence[int] | None = None) -> list[int]:
        """Lists the covered leaves whose columns are of one kind.

        Args:
            kind: A form from `factors`, a union of forms, or `Replayed`.
            among: The leaves to consider; by default all.
        """
        among = range(len(self.columns)) if among is None else among
        return [i for i in among if isinstance(self.columns[i], kind)]


def precise(fn: Callable) -> Callable:
    """A decorator that runs every matrix product at full precision, the model's too.

    Args:
        fn: A function that is about to be jitted.
    """

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # Leaves of several dtypes add to one inner product, whatever the caller's strictness.
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return fn(*args, **kwargs)

    return wrapped


def to_real(leaf: jax.Array) -> jax.Array:
    """Returns a leaf as unsharded real numbers of at least single precision.

    Args:
        leaf: Any floating-point array. A complex one gains a last axis of length 2.
    """
    leaf = replicate(leaf)
    return jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else widen(leaf)


def from_real(values: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `to_real`.

    Args:
        values: The real numbers.
        like: Gives the dtype and the sharding of the result.
    """
    if jnp.iscomplexobj(like):
        values = lax.complex(values[..., 0], values[..., 1])
    values = values.astype(like.dtype)
    return jax.sharding.reshard(values, jax.typeof(like).sharding) if is_sharded(like) else values


def _value_fn(
    outputs: ProtectedOutputs, params: PyTree, positions: Sequence[int]
) -> tuple[Callable, list]:
    """One output as a function of the leaves at `positions`, and those leaves."""
    flat = [widen(replicate(leaf)) for leaf in jax.tree.leaves(params)]

    def value(leaves: Leaves, example: PyTree, label: jax.Array) -> jax.Array:
        given = dict(zip(positions, leaves, strict=True))
        merged = [from_real(given[i], x) if i in given else x for i, x in enumerate(flat)]
        return outputs.value(with_leaves(params, merged), jax.tree.map(widen, example), label)

    return value, [to_real(flat[i]) for i in positions]


def _replay_fn(jac: Jacobian, which: Sequence[int]) -> tuple[Callable, list, ProtectedOutputs]:
    """`_value_fn` for some replayed leaves, and the examples to call it on."""
    assert jac.outputs is not None
    params = jax.tree.unflatten(jac.structure, jac.params)
    return *_value_fn(jac.outputs, params, [jac.positions[i] for i in which]), jac.outputs


def _pullback(jac: Jacobian, which: Sequence[int]) -> tuple[jax.Array, Callable]:
    """The outputs, and their VJP with respect to some replayed leaves."""
    value, leaves, outputs = _replay_fn(jac, which)
    return jax.vjp(
        lambda x: jax.vmap(value, (None, 0, 0))(x, outputs.inputs, outputs.labels), leaves
    )


def _rows(jac: Jacobian, index: jax.Array, which: Sequence[int]) -> dict[int, jax.Array]:
    """Some rows in full, as `[len(index), size]` for each leaf in `which`."""
    rows = {
        i: jax.tree.map(lambda x: x[..., index], jac.columns[i]).expand(jac.sizes[i])
        for i in jac.leaves_of(factors.Factor, which)
    }
    replayed = jac.leaves_of(Replayed, which)
    if replayed:
        value, leaves, outputs = _replay_fn(jac, replayed)
        chosen = outputs.take(index)
        grads = jax.vmap(jax.grad(value), (None, 0, 0))(leaves, chosen.inputs, chosen.labels)
        rows.update((i, x.reshape(len(index), -1)) for i, x in zip(replayed, grads, strict=True))
    return rows


def _map_chunks(fn: Callable, num_rows: int, limit: int) -> jax.Array:
    """Joins `fn(indices)` over equal chunks of at most `limit` rows, compiled once."""
    num_chunks = math.ceil(num_rows / max(limit, 1))
    if num_chunks == 1:
        return fn(jnp.arange(num_rows))
    size = math.ceil(num_rows / num_chunks)
    index = jnp.minimum(jnp.arange(num_chunks * size), num_rows - 1).reshape(num_chunks, size)
    out = lax.map(fn, index)
    return out.reshape(-1, *out.shape[2:])[:num_rows]


def of_directions(directions: Leaves) -> Jacobian:
    """Makes a Jacobian of explicit rows.

    Args:
        directions: `[n, ...]` for each covered leaf.
    """
    rows = [to_real(x).reshape(len(x), -1) for x in directions]
    jac = Jacobian(
        columns=tuple(factors.Dense(x.T) for x in rows),
        valid=finite_rows(rows),
        outputs=None,
        params=(),
        # Not None: `jit` compares this with other Jacobians' structures, which refuse that.
        structure=jax.tree.structure(()),
        positions=(),
        sizes=tuple(x.shape[1] for x in rows),
    )
    return restrict(jac, jac.valid)


def of_outputs(
    outputs: ProtectedOutputs, params: PyTree, positions: tuple[int, ...], max_dense: int
) -> Jacobian:
    """Differentiates outputs with respect to some leaves of the parameters.

    Args:
        outputs: One for each row.
        params: Where to take the gradients.
        positions: Where the covered leaves sit among the leaves of `params`.
        max_dense: Leaves with no compact form, such as biases and convolutions, are held in full if
            together they have at most this many numbers, and are replayed otherwise.
    """
    value, leaves = _value_fn(outputs, params, positions)

    def row(example: PyTree, label: jax.Array) -> list:
        return factors.factored_gradient(lambda x: value(x, example, label), leaves)

    columns = jax.vmap(row, out_axes=-1)(outputs.inputs, outputs.labels)
    replay = sum(len(x.values) for x in columns if isinstance(x, factors.Dense)) > max_dense
    if replay:
        columns = [Replayed() if isinstance(x, factors.Dense) else x for x in columns]
    return Jacobian(
        columns=tuple(columns),
        valid=jnp.ones(len(outputs), bool),
        outputs=outputs if replay else None,
        params=tuple(jax.tree.leaves(params)) if replay else (),
        structure=jax.tree.structure(params),
        positions=positions,
        sizes=tuple(leaf.size for leaf in leaves),
    )


def finite(jac: Jacobian) -> jax.Array:
    """`[n]`, true for the rows that hold no NaN or infinity.

    Args:
        jac: `n` rows. Replayed leaves are recomputed for the check.
    """
    result = finite_rows([jac.valid, *(x.T for x in jax.tree.leaves(jac.columns))])
    replayed = jac.leaves_of(Replayed)
    if replayed:
        result &= _map_chunks(
            lambda index: finite_rows(list(_rows(jac, index, replayed).values())),
            len(jac),
            CHUNK_FLOATS // sum(jac.sizes[i] for i in replayed),
        )
    return result


def restrict(jac: Jacobian, valid: jax.Array) -> Jacobian:
    """Makes some rows count as zero, even if they hold NaN.

    Args:
        jac: `n` rows.
        valid: `[n]`, true for the rows to keep.
    """
    columns = jax.tree.map(lambda x: jnp.where(valid, x, 0), jac.columns)
    outputs = jac.outputs
    if outputs is not None:
        # In a VJP, a zero weight does not hide NaN; a sound example stands in for a bad one.
        outputs = outputs.take(jnp.where(valid, jnp.arange(len(jac)), valid.argmax()))
    return dataclasses.replace(jac, columns=columns, valid=valid, outputs=outputs)


def dot(jac: Jacobian, vector: dict[int, jax.Array]) -> jax.Array:
    """Computes `J u`, `[n]`.

    Args:
        jac: `J`.
        vector: `u`, as real arrays by the index of their covered leaf. Missing leaves are zero.
    """
    terms = [jac.columns[i].dot(vector[i]) for i in jac.leaves_of(factors.Factor, list(vector))]
    replayed = jac.leaves_of(Replayed, list(vector))
    if replayed:
        values, pullback = _pullback(jac, replayed)
        # Transposing the VJP gives the JVP, also for a model that has only a custom VJP.
        (like,), pushforward = jax.vjp(pullback, jnp.zeros_like(values))
        tangent = [
            vector[i].reshape(x.shape).astype(x.dtype) for i, x in zip(replayed, like, strict=True)
        ]
        terms += pushforward((tangent,))
    return jnp.where(jac.valid, sum(terms), 0.0)


def subtract(jac: Jacobian, weights: jax.Array, vector: Leaves) -> list[jax.Array]:
    """Computes `u - J^T c`.

    Args:
        jac: `J`.
        weights: `c`, `[n]`.
        vector: `u`, a real array for each covered leaf.
    """
    weights = jnp.where(jac.valid, weights, 0)
    terms = {
        i: jac.columns[i].combine(weights, jac.sizes[i]) for i in jac.leaves_of(factors.Factor)
    }
    replayed = jac.leaves_of(Replayed)
    if replayed:
        values, pullback = _pullback(jac, replayed)
        (grads,) = pullback(weights.astype(values.dtype))
        terms.update(
            (i, jnp.where(jac.valid.any(), x, 0)) for i, x in zip(replayed, grads, strict=True)
        )
    return [x - terms[i].reshape(x.shape) if i in terms else x for i, x in enumerate(vector)]


def factored_gram(a: Sequence[Any], b: Sequence[Any], xp: Any) -> Any:
    """Computes the part of `A B^T` from the leaves where two Jacobians have the same form.

    Args:
        a: The `columns` of `A`.
        b: The `columns` of `B`.
        xp: `jax.numpy`, or `numpy` to work in float64 on the host.
    """
    return sum(x.gram(y, xp) for x, y in zip(a, b, strict=True) if factors.same_form(x, y))


def remaining_gram(a: Jacobian, b: Jacobian) -> jax.Array | None:
    """Computes the part of `A B^T` that `factored_gram` leaves out, or `None` if there is none.

    Args:
        a: `A`.
        b: `B`, whose full rows are formed a chunk at a time.
    """
    which = [
        i
        for i, (x, y) in enumerate(zip(a.columns, b.columns, strict=True))
        if not (factors.same_form(x, y) or factors.Zero in (type(x), type(y)))
    ]
    if not which:
        return None
    limit = CHUNK_FLOATS // max(sum(a.sizes[i] for i in which), 1)

    def against_a(index: jax.Array) -> jax.Array:
        rows = _rows(b, index, which)
        if limit < _MIN_CHUNK_ROWS or not (a.leaves_of(Replayed) and b.leaves_of(Replayed)):
            return lax.map(functools.partial(dot, a), rows)

        def block(other_index: jax.Array) -> jax.Array:
            others = _rows(a, other_index, which)
            return jnp.asarray(sum(others[i] @ rows[i].T for i in which))

        return _map_chunks(block, len(a), limit).T

    gram = _map_chunks(against_a, len(b), limit).T
    return jnp.where(a.valid[:, None] & b.valid[None, :], gram, 0)
