"""Gaussian noise whose tails have no end, for guarantees that state a δ."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.trees import PyTree

_WORD_BITS = 32


def noise_like(key: jax.Array, tree: PyTree) -> PyTree:
    """Draws `N(0, 1)` for every entry of a tree, and for both parts of a complex entry.

    In float32, `jax.random.normal` turns 23 random bits into a draw, and never passes 5.42. Noise
    that ends there makes some outputs possible for one data set and impossible for its neighbour.
    No ε covers such outputs, and they can be likelier than δ.

    This is Box and Muller's transform, `√(-2 ln U) · cos θ`, with the uniform `U` written as
    `2⁻ᴷ · F`. `F` is uniform on (1/2, 1], and `K` counts the zeros before the first one in a stream
    of random bits, which is read for as long as that takes. Then `-ln U = K ln 2 - ln F`, and `U`
    itself, which could underflow, is never formed. `K` has no bound, so the draw has none, and `F`
    resolves the far tails as finely as the centre. So the tails add nothing to δ. As for any noise
    in floating point, the argument does not cover what the rounding of the lowest bits may show.

    Args:
        key: The source of the random bits.
        tree: Arrays whose shapes the noise takes.

    Returns:
        The noise, in each leaf's type, or in float32 if that type is narrower. Add it in that type
        and round afterwards.

    Examples:
        >>> noise = noise_like(jax.random.key(0), jnp.zeros(10_000, jnp.bfloat16))
        >>> noise.dtype.name, round(float(noise.std()), 1)
        ('float32', 1.0)
    """
    leaves, structure = jax.tree.flatten(tree)
    dtypes = [jnp.float32 if leaf.dtype.itemsize < 4 else leaf.dtype for leaf in leaves]
    widest = np.result_type(np.float32, *(jnp.finfo(dtype).dtype for dtype in dtypes))
    sizes = [leaf.size * (2 if jnp.iscomplexobj(leaf) else 1) for leaf in leaves]
    # One draw for the whole tree compiles far faster than one for each leaf.
    draws = jnp.split(_normal(key, (sum(sizes),), widest), np.cumsum(sizes, dtype=int)[:-1])

    def shaped(draw: jax.Array, leaf: jax.Array, dtype: Any) -> jax.Array:
        if jnp.iscomplexobj(leaf):
            draw = jax.lax.complex(*draw.reshape(2, leaf.size))
        return draw.reshape(leaf.shape).astype(dtype)

    return jax.tree.unflatten(structure, map(shaped, draws, leaves, dtypes))


def _normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    zeros_key, uniform_key = jax.random.split(key)
    fraction, turn = jax.random.uniform(uniform_key, (2, *shape), dtype)
    zeros = _leading_zeros(zeros_key, shape).astype(dtype)
    exponential = zeros * math.log(2) - jnp.log1p(-fraction / 2)
    return jnp.sqrt(2 * exponential) * jnp.cos(2 * math.pi * turn)


def _leading_zeros(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For each entry, the number of zeros before the first one in an endless stream of bits."""

    def is_open(words_read: jax.Array, zeros: jax.Array) -> jax.Array:
        return zeros == words_read * _WORD_BITS

    def read_word(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        words_read, zeros = carry
        more = jax.lax.clz(jax.random.bits(jax.random.fold_in(key, words_read), shape, jnp.uint32))
        return words_read + 1, jnp.where(is_open(words_read, zeros), zeros + more, zeros)

    start = jnp.uint32(0), jnp.zeros(shape, jnp.uint32)
    return jax.lax.while_loop(lambda carry: is_open(*carry).any(), read_word, start)[1]
