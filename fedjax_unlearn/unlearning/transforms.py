"""FedRecovery's correction and its Gaussian noise, as optax transforms."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import privacy


class CorrectionState(NamedTuple):
    """The number of updates so far."""

    num_corrections: jax.Array


class NoiseState(NamedTuple):
    """The number of updates left before the one that gets the noise."""

    steps_to_noise: jax.Array


def correction(residual: PyTree, steps: int = 1) -> optax.GradientTransformationExtraArgs:
    """Subtracts a residual from the parameters, in equal parts over the first `steps` updates.

    It adds `-residual / steps` to each incoming update, so feed it zeros to do nothing else. It
    goes after any optimizer and before a projection.

    Args:
        residual: A tree like the parameters, such as `fedrecovery_residual` gives.
        steps: The number of updates to spread the correction over.

    Examples:
        >>> tx = correction(jnp.array([4.0]), steps=2)
        >>> updates, state = tx.update(jnp.zeros(1), tx.init(jnp.zeros(1)))
        >>> updates.tolist()
        [-2.0]
    """
    if steps < 1:
        raise ValueError(f"steps is {steps}; it must be at least 1.")

    def init(params: optax.Params) -> CorrectionState:
        return CorrectionState(jnp.int32(0))

    def update(
        updates: optax.Updates, state: CorrectionState, params: PyTree = None, **extra_args: Any
    ) -> tuple[optax.Updates, CorrectionState]:
        del params, extra_args

        def correct(leaf: jax.Array, whole: jax.Array) -> jax.Array:
            if _is_absent(leaf):
                return leaf
            part = (whole / steps).astype(leaf.dtype)
            return jnp.where(state.num_corrections < steps, leaf - part, leaf)

        updates = jax.tree.map(correct, updates, residual, is_leaf=_is_absent)
        return updates, CorrectionState(optax.safe_increment(state.num_corrections))

    return optax.GradientTransformationExtraArgs(init, update)


def noise(
    scale: float, key: jax.Array, at_step: int = 0, *, full_tails: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Adds `N(0, scale²)` to every entry of one update, the one numbered `at_step` from 0.

    It goes last in a chain, since a projection would take noise out again. The key is not part
    of the state, so that a checkpoint does not give the noise away.

    Args:
        scale: The noise's standard deviation.
        key: The source of the noise.
        at_step: The number of the update that gets the noise.
        full_tails: Whether the noise has tails without end, and the whole `scale` in both parts of
            a complex entry. `gaussian_sigma`'s guarantee needs both. Otherwise the noise is that
            of `jax.random.normal`, which in float32 never passes 5.42 times `scale`.

    Examples:
        >>> tx = optax.chain(correction(jnp.ones(1000)), noise(0.1, jax.random.key(0)))
        >>> updates, _ = jax.jit(tx.update)(jnp.zeros(1000), tx.init(jnp.zeros(1000)))
        >>> round(float(updates.mean()), 1), round(float(updates.std()), 1)
        (-1.0, 0.1)
    """
    # `inject_hyperparams` makes an array of `at_step`, and keeps it in its state with the key.
    if isinstance(at_step, jax.Array):
        raise ValueError(
            "at_step is an array; it must be an int. With `optax.inject_hyperparams`, pass "
            '`static_args=("key", "at_step")`, or a checkpoint would hold the key of the noise.'
        )

    def init(params: optax.Params) -> NoiseState:
        return NoiseState(jnp.int32(at_step))

    def update(
        updates: optax.Updates, state: NoiseState, params: PyTree = None, **extra_args: Any
    ) -> tuple[optax.Updates, NoiseState]:
        del params, extra_args

        def add(leaf: jax.Array, draw: jax.Array) -> jax.Array:
            noisy = leaf.astype(draw.dtype) + jnp.asarray(scale, draw.dtype) * draw
            return jnp.where(state.steps_to_noise == 0, noisy.astype(leaf.dtype), leaf)

        # Drawn in half precision, a Gaussian has few values and no tails.
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype.itemsize < 4 else x, updates)
        draw_fn = privacy.noise_like if full_tails else optax.tree.random_like
        updates = jax.tree.map(add, updates, draw_fn(key, wide))
        return updates, NoiseState(jnp.maximum(state.steps_to_noise - 1, -1))

    return optax.GradientTransformationExtraArgs(init, update)


def gaussian_sigma(epsilon: float, beta: float, distance_bound: float) -> float:
    """The noise that makes a removal (ε, β)-indistinguishable from a retraining noised alike.

    `σ = d / (√2 · (√(ln(1/β) + ε) − √ln(1/β)))`, from FedRecovery (Zhang et al., 2023). It holds
    only if `d` does bound the distance to the retrained model, and it covers the model straight
    after the removal, not the guard or the history.

    Args:
        epsilon: ε, the bound on the log of the likelihood ratio.
        beta: β, the probability that the bound fails.
        distance_bound: `d`, your bound on the distance to the retrained parameters.

    Examples:
        >>> round(gaussian_sigma(epsilon=1.0, beta=1e-5, distance_bound=1.0), 2)
        4.9
    """
    if not (0 < epsilon < math.inf and 0 < beta < 1 and 0 < distance_bound < math.inf):
        raise ValueError(
            f"epsilon ({epsilon}) and distance_bound ({distance_bound}) must be above 0, and "
            f"beta ({beta}) between 0 and 1."
        )
    log_odds = -math.log(beta)
    # The difference of the roots, rewritten so that it does not cancel for a small epsilon.
    gap = epsilon / (math.sqrt(log_odds + epsilon) + math.sqrt(log_odds))
    return distance_bound / (math.sqrt(2) * gap)


def _is_absent(node: PyTree) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)
