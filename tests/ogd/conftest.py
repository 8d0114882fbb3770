"""Float64 references shared by the OGD tests."""

import types

import jax
import numpy as np
import pytest


def _flat(tree, leading_axes=0):
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    leaves = [x.astype(np.complex128 if np.iscomplexobj(x) else np.float64) for x in leaves]
    return np.concatenate([x.reshape(*x.shape[:leading_axes], -1) for x in leaves], axis=-1)


def _unit_rows(rows):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def _residual(rows, vector):
    rows = _unit_rows(rows)
    return vector - rows.T @ np.linalg.lstsq(rows.T, vector, rcond=1e-6)[0]


def _random_like(tree, seed, leading=()):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        real, imaginary = rng.normal(size=(2, *leading, *leaf.shape))
        return np.asarray(real + 1j * imaginary if np.iscomplexobj(leaf) else real, leaf.dtype)

    return jax.tree.map(draw, tree)


@pytest.fixture(scope="session")
def reference():
    """NumPy helpers: a tree as a vector or as rows, and the least-squares residual."""
    return types.SimpleNamespace(
        vector=_flat,
        rows=lambda tree: _flat(tree, 1),
        residual=_residual,
        overlap=lambda rows, vector: np.abs(_unit_rows(rows).conj() @ vector).max(),
        random_like=_random_like,
    )


@pytest.fixture(autouse=True)
def quick_compiles():
    """The models here are tiny, so optimising their programs would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
