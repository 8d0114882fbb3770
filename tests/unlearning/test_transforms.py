import decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import ogd, unlearning


@pytest.mark.parametrize("epsilon", [1e-9, 0.1, 1.0, 50.0])
def test_sigma_follows_its_formula(epsilon):
    with decimal.localcontext(prec=50):
        log_odds = (1 / decimal.Decimal("1e-5")).ln()
        gap = (log_odds + decimal.Decimal(epsilon)).sqrt() - log_odds.sqrt()
        expected = float(3 / (decimal.Decimal(2).sqrt() * gap))
    assert unlearning.gaussian_sigma(epsilon, 1e-5, 3.0) == pytest.approx(expected, rel=1e-12)


def test_hes_chain_subtracts_the_projected_residual_and_adds_noise_once():
    rng = np.random.default_rng(0)
    directions, residual = rng.normal(size=(3, 10_000)), rng.normal(size=10_000)
    expected = directions.T @ np.linalg.lstsq(directions.T, residual)[0] - residual

    def moved(scale):
        tx = optax.chain(
            unlearning.correction(jnp.float32(residual), steps=4),
            ogd.project(3),
            unlearning.noise(scale, jax.random.key(0), at_step=3),
        )
        zeros = jnp.zeros(10_000)
        state = ogd.protect(tx.init(zeros), jnp.float32(directions))
        return jax.lax.scan(lambda s, _: tx.update(zeros, s)[::-1], state, length=6)[1].sum(0)

    np.testing.assert_allclose(moved(0.0), expected, atol=2e-6)
    # The deviation of 10,000 draws is itself uncertain by 0.7%.
    assert np.std(moved(0.5) - expected) == pytest.approx(0.5, rel=0.03)
