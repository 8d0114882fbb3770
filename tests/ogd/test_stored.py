"""The stored basis: its numerics, and what happens when it is full."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn import ogd

# One shape for most tests, so that they share a compile. There are more rows than in a block.
NUM_ROWS, SIZE = 80, 300


def as_tree(flat, dtype=np.float32):
    flat = np.asarray(flat, dtype)
    return {"bias": flat[..., :20], "kernel": flat[..., 20:].reshape(*flat.shape[:-1], 14, 20)}


def padded(rows):
    return np.concatenate([rows, np.zeros((NUM_ROWS - len(rows), SIZE))])


def protected(rows, capacity=NUM_ROWS, dtype=np.float32, **options):
    tx = ogd.project(capacity, **options)
    return tx, ogd.protect(tx.init(as_tree(np.zeros(SIZE), dtype)), as_tree(rows, dtype))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=(*shape, SIZE))


def counts(state):
    return tuple(int(count) for count in ogd.info(state)[:3])


def orthonormality_error(reference, state):
    basis = reference.rows(state.basis)
    used = np.arange(len(basis)) < int(state.rank)
    return np.abs(basis @ basis.conj().T - np.diag(used)).max()


@st.composite
def awkward_rows(draw):
    """Ill-conditioned rows at wild scales, among duplicates, combinations and zeros."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    rank, digits = draw(st.integers(1, NUM_ROWS)), draw(st.floats(0, 6))
    left = np.linalg.qr(rng.normal(size=(rank, rank)))[0]
    right = np.linalg.qr(rng.normal(size=(SIZE, rank)))[0].T
    spectrum = np.logspace(0, -digits, rank)
    rows = {
        "graded": left * spectrum @ right,
        "clustered": right[0] + 10**-digits * right,
        "triangular": (np.eye(rank) - 0.3 * np.tri(rank, k=-1)) * spectrum @ right,
    }[draw(st.sampled_from(["graded", "clustered", "triangular"]))]
    extras = [
        (rows[rng.integers(rank)], rng.normal(size=rank) @ rows, np.zeros(SIZE))[rng.integers(3)]
        for _ in range(NUM_ROWS - rank)
    ]
    rows = np.stack([*rows, *extras])
    rows = rng.permutation(rows) if draw(st.booleans()) else rows
    return np.float32(rows * 10 ** (draw(st.floats(0, 6)) * rng.uniform(-1, 1, (NUM_ROWS, 1))))


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(rows=awkward_rows(), split=st.integers(0, NUM_ROWS), in_span=st.booleans())
def test_basis_is_orthonormal_and_updates_avoid_every_offered_row(reference, rows, split, in_span):
    tx, state = protected(padded(rows[:split]))
    state = ogd.protect(state, as_tree(padded(rows[split:])))
    assert orthonormality_error(reference, state) < 1e-5
    assert ogd.info(state).num_dropped == 0

    # The worst update lies along whatever part of a row the basis missed.
    basis, wide = reference.rows(state.basis), np.float64(rows)
    missed = wide - wide @ basis.T @ basis
    assert (np.linalg.norm(missed, axis=1) <= 1e-5 * np.linalg.norm(wide, axis=1)).all()

    grads = as_tree(rows.sum(0) if in_span else normal(split))
    adam = optax.adam(0.1)
    for incoming in (grads, adam.update(grads, adam.init(grads))[0]):
        updates, _ = tx.update(incoming, state)
        overlap = reference.overlap(wide, reference.vector(updates))
        assert overlap < 1e-5 * np.linalg.norm(reference.vector(incoming))


def test_projection_is_the_least_squares_residual(reference):
    rows, update = normal(0, NUM_ROWS), normal(1)
    tx, state = protected(rows)
    actual = reference.vector(tx.update(as_tree(update), state)[0])
    # Entries are of order one, so this is a few dozen float32 roundings.
    np.testing.assert_allclose(actual, reference.residual(rows, update), atol=3e-6)


@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_zero_and_dependent_rows_take_no_room_and_bad_ones_are_counted(reference):
    a, b, c = normal(0, 3)
    nan, infinite = np.where(np.arange(SIZE) == 250, np.nan, c), np.where(c > 2, np.inf, c)
    tx, state = protected(padded(np.stack([0 * a, 1e-30 * a, nan, a, 1e30 * b, infinite, a - b])))
    assert counts(state) == (2, 2, 2)
    actual = reference.vector(tx.update(as_tree(c), state)[0])
    np.testing.assert_allclose(actual, reference.residual(np.stack([a, b]), c), atol=3e-6)


def test_offering_the_same_rows_again_changes_nothing():
    rows = padded(normal(0, 50) + 3 * normal(1))
    _, state = protected(rows)
    again = ogd.protect(state, as_tree(rows))
    assert counts(again) == (50, 0, 0)
    np.testing.assert_array_equal(again.basis["kernel"], state.basis["kernel"])


@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_a_full_basis_keeps_the_earliest_rows_and_counts_the_rest(reference):
    rows = normal(0, NUM_ROWS)
    rows[1], rows[3], rows[-1] = rows[0], rows[2] + 1e-3 * rows[3], rows[4]
    tx, state = protected(rows, capacity=5)
    assert counts(state) == (5, NUM_ROWS - 7, 0)
    state = ogd.protect(state, as_tree(normal(1, NUM_ROWS)))
    assert counts(state) == (5, 2 * NUM_ROWS - 7, 0)
    updates = reference.vector(tx.update(as_tree(normal(2)), state)[0])
    assert reference.overlap(rows[:6], updates) < 1e-5
    assert counts(ogd.clear(state)) == (0, 0, 0)
    np.testing.assert_array_equal(
        tx.update(as_tree(rows[0]), ogd.clear(state))[0]["bias"], np.float32(rows[0, :20])
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_compression_finds_the_principal_directions_over_many_calls(reference, dtype):
    rng = np.random.default_rng(0)
    turn = 1j if dtype is np.complex64 else 0
    strong = normal(1, 5) + turn * normal(2, 5)
    # The strong directions appear only after the basis has filled with weak ones.
    batches = [
        0.01 * normal(10 + i, NUM_ROWS) + (i > 0) * rng.normal(size=(NUM_ROWS, 5)) @ strong
        for i in range(20)
    ]
    _, state = protected(batches[0], 5, dtype, when_full="compress")
    for batch in batches[1:]:
        state = ogd.protect(state, as_tree(batch, dtype))
    assert counts(state) == (5, 20 * NUM_ROWS - 5, 0)
    assert orthonormality_error(reference, state) < 1e-5

    _, values, vectors = np.linalg.svd(np.concatenate(batches), full_matrices=False)
    cosines = np.linalg.svd(reference.rows(state.basis) @ vectors[:5].conj().T, compute_uv=False)
    np.testing.assert_allclose(cosines, 1, atol=1e-5)
    np.testing.assert_allclose(np.linalg.eigvalsh(state.moments)[::-1], values[:5] ** 2, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_compression_loses_nothing_while_there_is_room(reference):
    rows = normal(0, 5) * np.array([[1e6], [1e-6], [1], [np.nan], [1e-3]])
    tx, state = protected(padded(rows), 5, when_full="compress")
    assert counts(state) == (4, 1, 1)
    updates = reference.vector(tx.update(as_tree(normal(1)), state)[0])
    assert reference.overlap(rows[[0, 1, 2, 4]], updates) < 1e-5


@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_compression_counts_a_row_whose_square_overflows(reference):
    rows = normal(0, NUM_ROWS)
    rows[0] *= 1e30
    _, state = protected(rows, 5, when_full="compress")
    assert counts(state) == (5, NUM_ROWS - 5, 1)
    assert orthonormality_error(reference, state) < 1e-5


def test_complex_rows_are_removed_by_the_hermitian_projection(reference):
    rows, update = normal(0, NUM_ROWS) + 1j * normal(1, NUM_ROWS), normal(2) + 1j * normal(3)
    rows[1] = (2 - 1j) * rows[0]
    with jax.numpy_dtype_promotion("strict"):
        tx, state = protected(rows, dtype=np.complex64)
        actual = reference.vector(tx.update(as_tree(update, np.complex64), state)[0])
    assert counts(state) == (NUM_ROWS - 1, 0, 0)
    np.testing.assert_allclose(actual, reference.residual(rows, update), atol=5e-6)


def test_float64_resolves_what_float32_cannot(reference):
    rows = padded(normal(0) + 1e-10 * normal(1, 3))
    with jax.enable_x64():
        _, state = protected(rows, dtype=np.float64)
        assert counts(state) == (3, 0, 0)
        assert orthonormality_error(reference, state) < 1e-13


def test_a_bfloat16_model_gets_a_float32_basis():
    assert ogd.project(2).init(jnp.zeros(3, jnp.bfloat16)).basis.dtype == jnp.float32
