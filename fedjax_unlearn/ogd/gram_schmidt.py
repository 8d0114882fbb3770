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

from fedjax_unlearn.ogd.layout import Leaves, per_row, trailing_axes

# The default precision of GPUs and TPUs would leave 1e-3 of an update in the span.
HIGHEST = lax.Precision.HIGHEST
# Rows that are orthogonalised together: enough for matrix products to pay off.
BLOCK_SIZE = 32
# A row is dependent if its remainder is under this many roundings of its own norm.
# In float32 that is 2e-6: ten times the remainder of an exact duplicate.
_DEPENDENT_ROUNDINGS = 16

# Gives the rows at an array of indices.
RowsFn = Callable[[jax.Array], Leaves]


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    """Adds up per-leaf terms in their widest dtype."""
    terms = list(terms)
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(operator.add, terms)


def overlaps(rows: Leaves, basis: Leaves) -> jax.Array:
    """Inner products, `[n, k]`, or `[k]` for a vector; real unless every leaf is complex."""
    is_complex = all(jnp.iscomplexobj(leaf) for leaf in basis)
    products = []
    for a, b in zip(rows, basis, strict=True):
        axes = trailing_axes(b), tuple(range(a.ndim - b.ndim + 1, a.ndim))
        # With the basis on the left and conjugates on the right, it is read and never copied.
        product = lax.dot_general(
            b, a.conj(), (axes, ((), ())), HIGHEST, out_sharding=_replicated(b)
        )
        products.append(product.conj() if is_complex else product.real)
    return _total(products).T


def _replicated(leaf: jax.Array) -> jax.NamedSharding | None:
    """The sharding of a sum over `leaf`, which a mesh of explicit axes needs to be told."""
    mesh = jax.typeof(leaf).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def combine(weights: jax.Array, basis: Leaves) -> list[jax.Array]:
    """The rows `weights @ basis`, for weights `[n, k]` or `[k]`."""
    return [jnp.tensordot(weights.astype(b.dtype), b, 1, precision=HIGHEST) for b in basis]


def remove_span(rows: Leaves, basis: Leaves) -> list[jax.Array]:
    """Takes the span of an orthonormal basis out of each row, or out of one vector."""
    return [a - b for a, b in zip(rows, combine(overlaps(rows, basis), basis), strict=True)]


def _norms(rows: Leaves) -> jax.Array:
    return jnp.sqrt(_total((x * x.conj()).real.sum(trailing_axes(x)) for x in rows))


def _divide(rows: Leaves, divisors: jax.Array) -> list[jax.Array]:
    divisors = jnp.where(divisors > 0, divisors, 1)
    return [x / per_row(divisors, x).astype(x.dtype) for x in rows]


def keep_rows(rows: Leaves, keep: jax.Array) -> list[jax.Array]:
    """Zeroes the other rows, even if they hold NaN."""
    return [jnp.where(per_row(keep, x), x, 0) for x in rows]


def finite_rows(rows: Leaves) -> jax.Array:
    """`[n]`, true where a row is finite in every leaf."""
    return functools.reduce(operator.and_, (jnp.isfinite(x).all(trailing_axes(x)) for x in rows))


def _normalize(rows: Leaves) -> list[jax.Array]:
    """Scales rows to unit norm, by the largest entries first so that squares stay in range."""
    rows = _divide(rows, _total(jnp.abs(x).max(trailing_axes(x), initial=0) for x in rows))
    return _divide(rows, _norms(rows))


def _sweep(rows: Leaves, basis: Leaves, rank: jax.Array, passes: int) -> list[jax.Array]:
    """Removes the used part of the basis from rows, one block of the basis after another."""
    size = min(2 * BLOCK_SIZE, len(basis[0]))
    num_blocks = (rank + size - 1) // size

    def step(i: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
        # The last block may overlap the one before it, and removing a row again is harmless.
        start = (i % num_blocks) * size
        return remove_span(rows, [lax.dynamic_slice_in_dim(b, start, size) for b in basis])

    return lax.fori_loop(0, passes * num_blocks, step, list(rows))


def _orthonormalize(rows: Leaves, tolerance: float) -> tuple[list[jax.Array], jax.Array]:
    """Modified Gram-Schmidt within a block: the new rows come first, then zeros.

    Taking the largest remainder first keeps a noisy, nearly dependent row from being
    subtracted from a large one.
    """
    size = len(rows[0])

    def unfinished(carry: tuple) -> jax.Array:
        _, norms, _, found = carry
        return (found < size) & (norms.max() > tolerance)

    def step(carry: tuple) -> tuple:
        rows, norms, units, found = carry
        pivot = norms.argmax()
        unit = _divide([lax.dynamic_slice_in_dim(x, pivot, 1) for x in rows], norms[pivot][None])
        rows = remove_span(remove_span(rows, unit), unit)
        units = [
            lax.dynamic_update_slice_in_dim(x, u, found, 0)
            for x, u in zip(units, unit, strict=True)
        ]
        return rows, _norms(rows), units, found + 1

    start = (list(rows), _norms(rows), [jnp.zeros_like(x) for x in rows], jnp.int32(0))
    return lax.while_loop(unfinished, step, start)[2:]


def _polish(rows: Leaves, used: jax.Array) -> list[jax.Array]:
    """Makes nearly orthonormal rows orthonormal, by a Cholesky factor of their overlaps."""
    gram = overlaps(rows, rows)
    factor = jnp.linalg.cholesky(gram + jnp.diag(~used).astype(gram.dtype))
    identity = jnp.eye(len(used), dtype=gram.dtype)
    rows = combine(lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True), rows)
    return _divide(rows, _norms(rows))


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
        start, basis, rank, num_unplaced, num_nonfinite = carry
        offered = start + lane < num_rows
        rows = rows_fn(jnp.minimum(start + lane, num_rows - 1))
        finite = finite_rows(rows)
        # One pass leaves roundings of the whole row in the span, which would pass for novelty.
        rows = _sweep(_normalize(keep_rows(rows, offered & finite)), basis, rank, passes=2)
        novel = _norms(rows) > tolerance

        # Rows that might not fit wait for the next block, where they may prove dependent.
        full = rank == capacity
        taken = offered & (full | (jnp.cumsum(novel, dtype=jnp.int32) <= capacity - rank))
        units, found = _orthonormalize(keep_rows(rows, taken & novel & ~full), tolerance)
        # Scaling a small remainder up has scaled its roundings up too.
        units = _sweep(units, basis, jnp.where(found > 0, rank, 0), passes=1)
        units = _polish(units, lane < found)
        basis = [b.at[rank + lane].set(u, mode="drop") for b, u in zip(basis, units, strict=True)]
        return (
            start + taken.sum(dtype=jnp.int32),
            basis,
            rank + found,
            num_unplaced + (novel & full).sum(dtype=jnp.int32),
            num_nonfinite + (taken & ~finite).sum(dtype=jnp.int32),
        )

    zero = jnp.int32(0)
    return lax.while_loop(lambda c: c[0] < num_rows, step, (zero, list(basis), rank, zero, zero))[
        1:
    ]


def compress(
    basis: Leaves, rank: jax.Array, moments: jax.Array, rows_fn: RowsFn, num_rows: int
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array, jax.Array]:
    """Like `extend`, but a basis that overflows keeps its principal directions.

    This is incremental PCA. `moments`, `[capacity, capacity]`, is the sum of `c c^H` over
    all rows so far, where `c` is a row's coordinates in the basis. It is returned last.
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
        kept = _polish(combine(top.T, wide), jnp.ones(capacity, bool))
        return kept, jnp.linalg.multi_dot([top.conj().T, moments, top], precision=HIGHEST)

    def trim(wide: Leaves, moments: jax.Array, rank: jax.Array) -> tuple:
        return [b[:capacity] for b in wide], moments[:capacity, :capacity]

    def step(carry: tuple, start: jax.Array) -> tuple:
        basis, rank, num_cut, num_nonfinite, moments = carry
        index = start + slot[:size]
        rows = keep_rows(rows_fn(jnp.minimum(index, num_rows - 1)), index < num_rows)
        wide = [jnp.concatenate([b, jnp.zeros_like(x)]) for b, x in zip(basis, rows, strict=True)]
        wide, rank, _, nonfinite = extend(wide, rank, lambda i: [x[i] for x in rows], size)
        coordinates = overlaps(rows, wide)
        coordinates = jnp.where(finite_rows(rows)[:, None], coordinates, 0)
        added = jnp.matmul(coordinates.T, coordinates.conj(), precision=HIGHEST)
        moments = jnp.pad(moments, (0, size)) + added.astype(moments.dtype)
        basis, moments = lax.cond(rank > capacity, cut, trim, wide, moments, rank)
        kept = jnp.minimum(rank, capacity)
        return (basis, kept, num_cut + rank - kept, num_nonfinite + nonfinite, moments), None

    zero = jnp.int32(0)
    starts = jnp.arange(0, num_rows, size, dtype=jnp.int32)
    return lax.scan(step, (list(basis), rank, zero, zero, moments), starts)[0]
