"""DP-FedAvg (McMahan et al., "Learning Differentially Private Recurrent Language Models").

A round draws m of N clients without replacement, clips each update to the norm C, adds Gaussian
noise of `noise_multiplier * C` to their plain sum, and divides by m. Neighbouring federations
differ in one client's data, so the sum's sensitivity is 2C. The cohort and the noise come from a
key that the operating system gives, and that is never stored. `noise_like` says why the
noise's tails add nothing to δ.
"""

import math
import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.aggregation import Aggregator, Updates
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.federated.selector import Selector

_COHORT, _NOISE = 0, 1
_KEYWORDS = ("noise_multiplier", "clip_norm", "weighting", "selection")
_WORD_BITS = 32


def require_accountable(
    model: Model, clip_norm: float | None, weighting: str, selector: Selector | None, is_mean: bool
) -> None:
    """Refuses whatever would let one client move a round by more than the accountant assumes.

    Args:
        model: The model.
        clip_norm: As for `fed_avg`.
        weighting: As for `fed_avg`.
        selector: As for `fed_avg`.
        is_mean: Whether the aggregator is the weighted mean.
    """
    causes = {
        "covers only the mean, and no other aggregator": not is_mean,
        "needs a `clip_norm`, which bounds what the noise must hide": clip_norm is None,
        "needs `weighting=uniform`: a weight by size has no bound": weighting != "uniform",
        "does not cover a `selection`, whose rewards read data without noise": selector,
        "does not cover embedding tables, whose rows are divided by true counts": model.tables,
        "does not cover running statistics such as BatchNorm's. Use GroupNorm": model.init_stats_fn,
    }
    for cause, applies in causes.items():
        if applies:
            raise InputError(f"A `noise_multiplier` {cause}.", about=_KEYWORDS)


def new_secret() -> np.ndarray:
    """The data of a key from the operating system, the same on every host."""
    return np.array(hosts.by_writer(lambda: [secrets.randbits(32) for _ in range(2)]), np.uint32)


def choose_cohort(
    clients: Clients, secret: jax.Array, round: jax.Array, size: int | None
) -> jax.Array:
    """Like `schedule.choose_cohort`, but secret, and uniform over all sets of that size.

    Args:
        clients: The packed clients.
        secret: `[2]`, from `new_secret`.
        round: The round's number, from 0.
        size: The size of a cohort, or `None` for everyone.
    """
    present = clients.sizes > 0
    if size is None or size >= len(present):
        return jnp.where(present, jnp.arange(len(present)), NOBODY)
    order = jax.random.permutation(_key(secret, _COHORT, round), len(present))
    cohort = order[jnp.argsort(~present[order], stable=True)[:size]]
    return jnp.where(present[cohort], cohort, NOBODY)


def private_mean(spread: float) -> Aggregator:
    """The aggregator that adds Gaussian noise to the plain sum, and divides by the cohort's size.

    A client that failed counts towards that size, with no update.

    Args:
        spread: The noise's standard deviation.
    """

    def aggregate_fn(cohort: Updates) -> PyTree:
        total = cohort.totals.updates
        noise = noise_like(cohort.key, total)
        count = jnp.maximum(cohort.num_drawn, 1).astype(jnp.float32)
        return jax.tree.map(lambda x, y: (x + spread * y) / count.astype(x.dtype), total, noise)

    return Aggregator(aggregate_fn, is_linear=True)


def noise_key(secret: jax.Array, round: jax.Array) -> jax.Array:
    """The key of one round's noise.

    Args:
        secret: `[2]`, from `new_secret`.
        round: The round's number, from 0.
    """
    return _key(secret, _NOISE, round)


def _key(secret: jax.Array, use: int, round: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(secret, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, use), round)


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
