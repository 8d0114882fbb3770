"""Orthonormal bases of parameter-shaped rows: block modified Gram-Schmidt, and compression.

A set of rows is a list of leaves `[n, ...]`. Leaves are never flattened or joined, so each
keeps its parameter's dtype and sharding. Unused rows of a basis are zero.
"""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_unlearn.ogd.layout import Leaves, replicated_sharding

# The default precision of GPUs and TPUs would leave 1e-3 of an update in the span.
HIGHEST = lax.Precision.HIGHEST
# Rows that are orthogonalised together: enough for matrix products to pay off.
BLOCK_SIZE = 32
# A row is dependent if its remainder is under this many roundings of its own norm.
# In float32 that is 2e-6, several times the remainder of an exact duplicate.
_DEPENDENT_ROUNDINGS = 16
# The most by which combining the rows of a block may magnify their roundings.
_MAX_GAIN = 8

# Gives the rows at an array of indices.
RowsFn = Callable[[jax.Array], Leaves]


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    """Adds up per-leaf terms in their widest dtype."""
    terms = list(terms)
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(operator.add, terms)


def overlaps(rows: Leaves, basis: Leaves) -> jax.Array:
    """Returns inner products, `[n, k]` or `[k]`. They are real unless every leaf is complex.

    Args:
        rows: Leaves `[n, ...]`, or one vector with the parameters' shapes.
        basis: Leaves `[k, ...]`.
    """
    is_complex = all(jnp.iscomplexobj(leaf) for leaf in basis)
    products = []
    for a, b in zip(rows, basis, strict=True):
        axes = _trailing_axes(b), tuple(range(a.ndim - b.ndim + 1, a.ndim))
        # With the basis on the left and conjugates on the right, it is read and never copied.
        product = lax.dot_general(
            b, a.conj(), (axes, ((), ())), HIGHEST, out_sharding=replicated_sharding(b)
        )
        products.append(product.conj() if is_complex else product.real)
    return _total(products).T


def _combine(weights: jax.Array, basis: Leaves) -> list[jax.Array]:
    """The rows `weights @ basis`, for weights `[n, k]` or `[k]`."""
    return [jnp.tensordot(weights.astype(b.dtype), b, 1, precision=HIGHEST) for b in basis]


def remove_span(rows: Leaves, basis: Leaves) -> list[jax.Array]:
    """Takes the span of an orthonormal basis out of each row, or out of one vector.

    Args:
        rows: Leaves `[n, ...]`, or one vector with the parameters' shapes.
        basis: Leaves `[k, ...]`, whose rows are orthonormal or zero.
    """
    return [a - b for a, b in zip(rows, _combine(overlaps(rows, basis), basis), strict=True)]


def _keep_rows(rows: Leaves, keep: jax.Array) -> list[jax.Array]:
    """Zeroes the other rows, even if they hold NaN."""
    return [jnp.where(_per_row(keep, x), x, 0) for x in rows]


def finite_rows(rows: Leaves) -> jax.Array:
    """`[n]`, true where a row is finite in every leaf.

    Args:
        rows: Leaves `[n, ...]`.
    """
    return functools.reduce(operator.and_, (jnp.isfinite(x).all(_trailing_axes(x)) for x in rows))


def _squared_norms(rows: Leaves) -> jax.Array:
    return _total((x * x.conj()).real.sum(_trailing_axes(x)) for x in rows)


def _rescale(rows: Leaves) -> tuple[list[jax.Array], jax.Array]:
    """Brings rows to where their squares cannot overflow or vanish, and gives their norms."""
    peaks = _total(jnp.abs(x).max(_trailing_axes(x), initial=0) / len(rows) for x in rows)
    peaks = jnp.where(peaks > 0, peaks, 1)
    rows = [x / _per_row(peaks, x).astype(x.dtype) for x in rows]
    return rows, jnp.sqrt(_squared_norms(rows))


def _remove_basis(rows: Leaves, basis: Leaves, rank: jax.Array) -> list[jax.Array]:
    """Modified Gram-Schmidt against the used part of the basis, a block at a time, twice.

    One pass leaves roundings of the whole row in the span, which would pass for novelty.
    """
    size = min(2 * BLOCK_SIZE, len(basis[0]))
    num_blocks = (rank + size - 1) // size

    def step(i: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
        # The last block may overlap the one before it, and removing a row again is harmless.
        start = (i % num_blocks) * size
        return remove_span(rows, [lax.dynamic_slice_in_dim(b, start, size) for b in basis])

    return lax.fori_loop(0, 2 * num_blocks, step, list(rows))


def _mixing(gram: jax.Array, floors: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gram-Schmidt within a block, on coefficients, so that it never touches the long rows.

    Inner products resolve a remainder only while it is large, so a row that is close to the
    span of earlier ones is passed over, to be judged against the basis in a later block.

    Args:
        gram: `[n, n]`, the rows' inner products.
        floors: `[n]`, the norm that each row's remainder must exceed.
        wanted: `[n]`, the rows to consider.

    Returns:
        A matrix that mixes the rows into orthonormal ones followed by zeros, and `[n]`, true
        for the rows that these stand for.
    """
    norms = jnp.sqrt(gram.diagonal().real)
    matmul = functools.partial(jnp.matmul, precision=HIGHEST)

    def step(carry: tuple, row: tuple) -> tuple:
        mixing, found = carry
        weights, floor, want = row
        weights -= matmul(matmul(mixing.conj(), matmul(weights, gram)), mixing)
        remainder = jnp.sqrt(matmul(matmul(weights, gram), weights.conj()).real)
        spread = jnp.linalg.norm(jnp.abs(weights) * norms)
        accept = want & ((found == 0) | (remainder > floor) & (spread < _MAX_GAIN * remainder))
        unit = jnp.where(accept, weights / remainder.astype(weights.dtype), 0)
        return (mixing.at[found].set(unit), found + accept.astype(jnp.int32)), accept

    rows = jnp.eye(len(gram), dtype=gram.dtype), floors, wanted
    accepted: jax.Array
    (mixing, _), accepted = lax.scan(step, (jnp.zeros_like(gram), jnp.int32(0)), rows)
    return mixing, accepted


def _polish(rows: Leaves) -> list[jax.Array]:
    """Squares the error of nearly orthonormal rows, by a Newton step. Zero rows stay zero."""
    gram = overlaps(rows, rows)
    return _combine(1.5 * jnp.eye(len(gram), dtype=gram.dtype) - 0.5 * gram, rows)


def extend(
    basis: Leaves, rank: jax.Array, rows_fn: RowsFn, num_rows: int
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array]:
    """Adds rows to a basis, earlier rows first, holding one block of them at a time.

    Args:
        basis: Leaves `[capacity, ...]`, whose first `rank` rows are orthonormal.
        rank: The rows in use.
        rows_fn: Gives the new rows by index, in the dtypes of the basis.
        num_rows: How many new rows there are; at least one.

    Returns:
        The basis, its rank, the number of rows outside its span for lack of room, and the
        number that were not finite. Zero and dependent rows need no room.
    """
    capacity, size = len(basis[0]), min(BLOCK_SIZE, num_rows)
    tolerance = _DEPENDENT_ROUNDINGS * max(float(jnp.finfo(b.dtype).eps) for b in basis)
    lane = jnp.arange(size, dtype=jnp.int32)

    def step(carry: tuple) -> tuple:
        settled, basis, rank, num_unplaced, num_nonfinite = carry
        index = jnp.argsort(settled, stable=True)[:size]
        rows = rows_fn(index)
        offered = ~settled[index]
        finite = finite_rows(rows)
        rows, norms = _rescale(_keep_rows(rows, offered & finite))
        rows = _remove_basis(rows, basis, rank)
        gram, floors = overlaps(rows, rows), tolerance * norms
        novel = jnp.sqrt(gram.diagonal().real) > floors

        # A row that might not fit waits, since one before it may yet prove dependent.
        fits = jnp.cumsum(novel, dtype=jnp.int32) <= capacity - rank
        mixing, accepted = _mixing(gram, floors, novel & fits)
        units = _polish(_combine(mixing, rows))
        basis = [b.at[rank + lane].set(u, mode="drop") for b, u in zip(basis, units, strict=True)]
        unplaced = novel & (rank == capacity)
        return (
            # The first novel row is always accepted or unplaced, so the loop ends.
            settled.at[index].set(~novel | accepted | unplaced),
            basis,
            rank + accepted.sum(dtype=jnp.int32),
            num_unplaced + unplaced.sum(dtype=jnp.int32),
            num_nonfinite + (offered & ~finite).sum(dtype=jnp.int32),
        )

    start = jnp.zeros(num_rows, bool), list(basis), rank, jnp.int32(0), jnp.int32(0)
    return lax.while_loop(lambda carry: ~carry[0].all(), step, start)[1:]


def compress(
    basis: Leaves, rank: jax.Array, moments: jax.Array, rows_fn: RowsFn, num_rows: int
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array, jax.Array]:
    """Like `extend`, but a basis that overflows keeps its principal directions (incremental PCA).

    Args:
        basis: Leaves `[capacity, ...]`, whose first `rank` rows are orthonormal.
        rank: The rows in use.
        moments: `[capacity, capacity]`, the sum of `c c^H` over all rows so far, where `c` is a
            row's coordinates in the basis.
        rows_fn: Gives the new rows by index, in the dtypes of the basis.
        num_rows: How many new rows there are; at least one.

    Returns:
        The basis, its rank, the number of dimensions cut, the number of rows that were not finite,
        and the new moments.
    """
    capacity = len(basis[0])
    # Each cut rotates the whole basis, so take many rows between cuts.
    size = min(num_rows, max(capacity, BLOCK_SIZE))
    slot = jnp.arange(capacity + size, dtype=jnp.int32)

    def cut(wide: Leaves, moments: jax.Array, rank: jax.Array) -> tuple:
        # A negative score keeps unused rows from mixing with the weakest directions.
        scale = jnp.maximum(jnp.abs(moments).max(), jnp.finfo(moments.dtype).tiny)
        unused = jnp.diag(slot >= rank).astype(moments.dtype)
        _, vectors = jnp.linalg.eigh(moments / scale.astype(moments.dtype) - unused)
        top = vectors[:, : -capacity - 1 : -1]
        kept = _polish(_combine(top.T, wide))
        return kept, jnp.linalg.multi_dot([top.conj().T, moments, top], precision=HIGHEST)

    def trim(wide: Leaves, moments: jax.Array, rank: jax.Array) -> tuple:
        return [b[:capacity] for b in wide], moments[:capacity, :capacity]

    def step(carry: tuple, start: jax.Array) -> tuple:
        basis, rank, num_cut, num_nonfinite, moments = carry
        index = start + slot[:size]
        rows = _keep_rows(rows_fn(jnp.minimum(index, num_rows - 1)), index < num_rows)
        # A row whose square overflows would make the moments, and then the basis, NaN.
        sound = jnp.isfinite(_squared_norms(rows))
        rows = _keep_rows(rows, sound)
        wide = [jnp.concatenate([b, jnp.zeros_like(x)]) for b, x in zip(basis, rows, strict=True)]
        wide, rank, _, _ = extend(wide, rank, lambda i: [x[i] for x in rows], size)
        coordinates = overlaps(rows, wide)
        added = jnp.matmul(coordinates.T, coordinates.conj(), precision=HIGHEST)
        moments = jnp.pad(moments, (0, size)) + added.astype(moments.dtype)
        basis, moments = lax.cond(rank > capacity, cut, trim, wide, moments, rank)
        kept = jnp.minimum(rank, capacity)
        num_nonfinite += (~sound).sum(dtype=jnp.int32)
        return (basis, kept, num_cut + rank - kept, num_nonfinite, moments), None

    zero = jnp.int32(0)
    starts = jnp.arange(0, num_rows, size, dtype=jnp.int32)
    return lax.scan(step, (list(basis), rank, zero, zero, moments), starts)[0]


def _per_row(values: jax.Array, rows: jax.Array) -> jax.Array:
    """Shapes `[n]` values to broadcast against `[n, ...]` rows."""
    return values.reshape(values.shape + (1,) * (rows.ndim - 1))


def _trailing_axes(rows: jax.Array) -> tuple[int, ...]:
    """Every axis but the first."""
    return tuple(range(1, rows.ndim))
