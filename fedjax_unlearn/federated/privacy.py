"""DP-FedAvg (McMahan et al., "Learning Differentially Private Recurrent Language Models").

A round draws m of N clients without replacement, clips each update to the norm C, adds Gaussian
noise of `noise_multiplier * C` to their plain sum, and divides by m. Neighbouring federations
differ in one client's data, so the sum's sensitivity is 2C. The cohort and the noise come from a
key that the operating system gives, and that is never stored. `gaussian.noise_like` says why the
noise's tails add nothing to δ.
"""

import secrets

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import gaussian
from fedjax_unlearn.federated.aggregation import Aggregator, Updates
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.federated.selector import Selector

_COHORT, _NOISE = 0, 1
_KEYWORDS = ("noise_multiplier", "clip_norm", "weighting", "selection")


def require_accountable(
    model: Model, clip_norm: float | None, weighting: str, selector: Selector | None, is_mean: bool
) -> None:
    """Refuses whatever would let one client move a round by more than the accountant is told."""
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
    """Like `schedule.choose_cohort`, with every set of that size as likely as any other."""
    present = clients.sizes > 0
    if size is None or size >= len(present):
        return jnp.where(present, jnp.arange(len(present)), NOBODY)
    order = jax.random.permutation(_key(secret, _COHORT, round), len(present))
    cohort = order[jnp.argsort(~present[order], stable=True)[:size]]
    return jnp.where(present[cohort], cohort, NOBODY)


def private_mean(spread: float) -> Aggregator:
    """The plain sum with Gaussian noise of this standard deviation, over the cohort's size.

    A client that failed counts, with no update.
    """

    def aggregate_fn(cohort: Updates) -> PyTree:
        total = cohort.totals.updates
        noise = gaussian.noise_like(cohort.key, total)
        count = jnp.maximum(cohort.num_drawn, 1).astype(jnp.float32)
        return jax.tree.map(lambda x, y: (x + spread * y) / count.astype(x.dtype), total, noise)

    return Aggregator(aggregate_fn, is_linear=True)


def noise_key(secret: jax.Array, round: jax.Array) -> jax.Array:
    """The key of one round's noise."""
    return _key(secret, _NOISE, round)


def _key(secret: jax.Array, use: int, round: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(secret, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, use), round)
