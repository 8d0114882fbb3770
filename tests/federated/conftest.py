"""Small ragged clients for a least-squares model, whose rounds NumPy can work out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_unlearn import federated


@pytest.fixture(scope="session")
def line():
    return federated.Model(
        lambda key: jnp.array([0.5, -0.5, 0.25]), lambda w, x: x @ w, federated.squared_error
    )


@pytest.fixture
def examples():
    rng = np.random.default_rng(0)
    return {
        name: (np.float32(rng.normal(size=(size, 3))), np.float32(rng.normal(size=size)))
        for name, size in {"a": 1, "b": 4, "c": 7, "d": 13, "e": 2}.items()
    }
