"""`J`, a low-rank model of how the retained clients' aggregate answers a change of the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The curvature rests on at most so many pairs, within so many numbers, and repeats the last few
# almost exactly.
_MOST_PAIRS, _FEWEST_PAIRS, _MOST_NUMBERS = 32, 8, 2**26
_RECENT = 4
_MOST_GROWTH = 1.03
_RIDGE_PER_AGE, _RECENT_RIDGE = 3e-4, 1e-2


class Curvature(NamedTuple):
    """Pairs of a unit step `s` and the change `z` that it made in the aggregate, and `J` from them.

    The main part of `J` is Nyström's `Z (SᵀZ)⁻¹ Zᵀ`, with `SᵀZ` made positive definite, older pairs
    trusted less, and eigenvalues clipped to [0, 1], as they are for stable local steps. A
    multi-secant correction then makes `J·s = z` nearly hold for the last few pairs.

    Attributes:
        steps: `[pairs, parameters]`, `S`, newest first. A row that is not yet filled is zero.
        changes: `[pairs, parameters]`, `Z`.
        mixing: `[pairs + 4, pairs]`. It turns a vector's products with `Z` and with the newest
            steps into its weights on `Z`.

    Examples:
        >>> curvature = Curvature.flat(size=2)
        >>> for step, slope in zip(jnp.eye(2), (0.5, 0.25)):
        ...     curvature = curvature.with_pair(step, slope * step)
        >>> [round(float(x), 2) for x in curvature.times(jnp.array([2.0, 4.0]))]
        [1.0, 1.0]
    """

    steps: jax.Array
    changes: jax.Array
    mixing: jax.Array

    @classmethod
    def flat(cls, size: int) -> "Curvature":
        """`J = 0`, on the host.

        Args:
            size: The number of parameters.
        """
        count = int(np.clip(_MOST_NUMBERS // max(size, 1), _FEWEST_PAIRS, _MOST_PAIRS))
        shapes = (count, size), (count, size), (count + _RECENT, count)
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))  # type: ignore[arg-type]

    def times(self, vectors: jax.Array) -> jax.Array:
        """`J·d`, but such that `d − J·d` is hardly longer than `d`.

        Args:
            vectors: `[..., parameters]`.
        """
        with jax.default_matmul_precision("highest"):
            products = [jnp.inner(vectors, rows) for rows in (self.changes, self.steps[:_RECENT])]
            pushes = jnp.concatenate(products, -1) @ self.mixing @ self.changes
        # The correction is not symmetric, and with noisy pairs it could make a distance explode.
        left = vectors - pushes
        allowed = _MOST_GROWTH * jnp.linalg.norm(vectors, axis=-1, keepdims=True)
        excess = 1 - allowed / jnp.maximum(jnp.linalg.norm(left, axis=-1, keepdims=True), 1e-30)
        return pushes + jnp.maximum(excess, 0) * left

    def with_pair(self, step: jax.Array, change: jax.Array) -> "Curvature":
        """Fits `J` again, with one more pair and without the oldest.

        Args:
            step: `[parameters]`, of length 1.
            change: `[parameters]`.
        """
        steps, changes = (
            jnp.concatenate([new[None].astype(old.dtype), old[:-1]])
            for new, old in ((step, self.steps), (change, self.changes))
        )
        with jax.default_matmul_precision("highest"):
            return Curvature(steps, changes, _mixing(steps, changes))


def _mixing(steps: jax.Array, changes: jax.Array) -> jax.Array:
    products = steps @ changes.T
    values, vectors = jnp.linalg.eigh(products)  # It takes the symmetric part.
    typical = abs(products.diagonal()).sum() / steps.any(1).sum().astype(jnp.float32)
    ridge = _RIDGE_PER_AGE * typical * jnp.arange(1.0, len(steps) + 1, dtype=jnp.float32)
    values, vectors = jnp.linalg.eigh(vectors * abs(values)[None] @ vectors.T + jnp.diag(ridge))
    whitening = vectors.T / jnp.sqrt(values.clip(1e-9))[:, None]

    # `J = Zᵀ Wᵀ W Z`. Its eigenvalues are those of the small matrix `W Z Zᵀ Wᵀ`.
    values, vectors = jnp.linalg.eigh(whitening @ (changes @ changes.T) @ whitening.T)
    rotated = vectors.T @ whitening
    core = rotated.T / jnp.maximum(values, 1)[None] @ rotated

    recent = steps[:_RECENT]
    misses = jnp.eye(_RECENT, len(steps), dtype=jnp.float32) - products[:_RECENT] @ core
    overlaps = recent @ recent.T + _RECENT_RIDGE * jnp.eye(_RECENT, dtype=jnp.float32)
    return jnp.concatenate([core, jnp.linalg.solve(overlaps, misses)])
