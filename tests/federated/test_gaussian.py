"""The noise behind a stated δ is Gaussian, far into its tails and in every type."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

from fedjax_unlearn import unlearning
from fedjax_unlearn.federated import privacy
from fedjax_unlearn.federated.aggregation import Totals, Updates

COUNT = 100_000


def removal_noise(zeros):
    tx = unlearning.noise(1.0, jax.random.key(0))
    return tx.update(zeros, tx.init(zeros))[0]


def training_noise(zeros):
    key = privacy.noise_key(np.uint32([1, 2]), 0)
    cohort = Updates(Totals(zeros, 1, {}), np.ones(1), num_drawn=1, key=key)
    return privacy.private_mean(1.0).aggregate_fn(cohort)


@pytest.mark.parametrize("x64", [False, True])
def test_every_entry_of_every_type_gets_its_own_unit_gaussian(x64):
    names = ["bfloat16", "float16", "float32", "complex64", *["float64", "complex128"] * x64]
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        tree = {name: jnp.zeros((COUNT // 10, 10), name) for name in names}
        noise = jax.device_get(jax.jit(privacy.noise_like)(jax.random.key(0), tree))
    assert [noise[name].dtype.name for name in names] == ["float32", "float32", *names[2:]]
    parts = [leaf.real.ravel() for leaf in noise.values()] + [noise["complex64"].imag.ravel()]
    assert min(stats.kstest(part, "norm").pvalue for part in parts) > 1e-3
    # A correlation of this many independent draws has a standard deviation of 0.003.
    assert abs(np.corrcoef(parts) - np.eye(len(parts))).max() < 0.015
    if x64:  # Narrower noise would leave the lowest bits of a float64 sum as they were.
        assert (noise["float64"] != noise["float64"].astype("f4")).mean() > 0.99


@pytest.mark.parametrize("noise_fn", [removal_noise, training_noise])
@pytest.mark.parametrize("zeros", [20, 70, 300])
def test_the_far_tails_have_the_gaussians_mass(noise_fn, zeros, monkeypatch):
    """Draws whose random bits start with many zeros stand for the rarest `2 ** -zeros` of all."""
    random_bits, shifts = jax.random.bits, iter([*[32] * (zeros // 32), zeros % 32])
    monkeypatch.setattr(jax.random, "bits", lambda *args: random_bits(*args) >> next(shifts, 0))
    with jax.disable_jit():
        noise = np.asarray(noise_fn(jnp.zeros(COUNT)))

    # No other draw passes this radius: 5.3, 9.9 and 20.4 standard deviations.
    radius = np.sqrt(2 * zeros * np.log(2))
    for threshold in (radius, radius + 1 / radius):
        expected = COUNT * special.ndtr(-threshold) * 2.0**zeros
        for count in ((noise > threshold).sum(), (noise < -threshold).sum()):
            assert abs(count - expected) < 4 * np.sqrt(expected) < 0.2 * expected


def test_noise_without_full_tails_is_that_of_jax():
    key, zeros = jax.random.key(0), jnp.zeros(5)
    tx = unlearning.noise(1.0, key, full_tails=False)
    expected = jax.random.normal(jax.random.split(key, 1)[0], (5,))
    np.testing.assert_array_equal(tx.update(zeros, tx.init(zeros))[0], expected)


def test_inject_hyperparams_does_not_put_the_key_of_the_noise_in_the_state():
    key, zeros = jax.random.key(0), jnp.zeros(5)
    with pytest.raises(ValueError, match="static_args"):
        optax.inject_hyperparams(unlearning.noise)(1.0, key).init(zeros)
    tx = optax.inject_hyperparams(unlearning.noise, static_args=("key", "at_step"))(1.0, key)
    assert list(tx.init(zeros).hyperparams) == ["scale"]
