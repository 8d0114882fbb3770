"""Privacy accounting for DP-FedAvg: the rounds that have read clients' data, and their ε."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from fedjax_unlearn._internal import imports
from fedjax_unlearn._internal.errors import InputError

SENSITIVITY = 2
"""How many clipping norms the sum can move by when one client's data is replaced by any other."""
# In float32, `jax.random.normal` gives values from -5.42 to 5.22.
_FLOAT32_REACH = 5.2
# The sampled bound fails in float64 for far more noise. Counting less noise only raises ε.
_MOST_NOISE = 1e6


class Spending(NamedTuple):
    """Every round of DP-FedAvg that has read the clients' data, including rounds of retraining.

    Attributes:
        populations: For each round, the number of clients that the cohort was drawn from.
        cohort: The size of the largest cohort, or `None` if a round took all clients.
        noise_multiplier: The least noise of any round, or 0 once data was read without noise.
    """

    populations: tuple[int, ...] = ()
    cohort: int | None = 1
    noise_multiplier: float = math.inf

    def plus(self, more: "Spending") -> "Spending":
        """Adds further rounds. If the settings differ, all rounds count under the weakest ones.

        Args:
            more: The rounds to add.
        """
        noise = min(self.noise_multiplier, more.noise_multiplier)
        cohort = self.cohort and more.cohort and max(self.cohort, more.cohort)
        return Spending(self.populations + more.populations, cohort, noise) if noise else UNBOUNDED

    def epsilon(self, delta: float) -> float:
        """Each client's ε against an adversary who sees every model. The result may be infinite.

        Args:
            delta: The δ of the (ε, δ) guarantee.
        """
        if not self.noise_multiplier:
            return math.inf
        if not self.populations:
            return 0.0
        return epsilon(self.populations, self.cohort, self.noise_multiplier, delta)


UNBOUNDED = Spending(noise_multiplier=0.0)
"""The spending of anything that reads clients' data without noise."""


def epsilon(
    populations: Iterable[int], cohort: int | None, noise_multiplier: float, delta: float
) -> float:
    """Each client's ε against an adversary who sees the model after every round.

    Two bounds on a round's Rényi divergence hold at every order: the bound of Wang, Balle and
    Kasiviswanathan for sampling without replacement, and the bound for a round with all clients.
    The first is the larger when most clients are drawn, so each order takes the smaller of the two.

    Args:
        populations: For each round, the number of clients that the cohort was drawn from.
        cohort: The number of clients drawn in a round, without replacement, or `None` for all.
        noise_multiplier: The noise's standard deviation, divided by the clipping norm.
        delta: The δ of the (ε, δ) guarantee.
    """
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta}; it must be between 0 and 1.")
    rounds = tuple(collections.Counter(filter(None, populations)).items())
    if not noise_multiplier:
        return math.inf if rounds else 0.0
    return _epsilon(rounds, cohort, noise_multiplier, delta)


@functools.lru_cache(maxsize=16)
def _epsilon(
    rounds: tuple[tuple[int, int], ...], cohort: int | None, noise_multiplier: float, delta: float
) -> float:
    import numpy as np  # `status` and `receipt` import this module, and load no NumPy.

    dp = imports.optional("dp_accounting", "privacy", "Private training")

    def one_round(event: Any) -> Any:
        relation = dp.NeighboringRelation.REPLACE_ONE
        return dp.rdp.RdpAccountant(neighboring_relation=relation).compose(event)

    gaussian = dp.GaussianDpEvent(min(noise_multiplier, _MOST_NOISE) / SENSITIVITY)
    unsampled = one_round(gaussian)
    total = np.zeros_like(unsampled.rdp)
    for population, count in rounds:
        drawn = min(cohort or population, population)
        with np.errstate(all="ignore"):
            sampled = one_round(
                dp.SampledWithoutReplacementDpEvent(population, drawn, gaussian)
            ).rdp
        # The library would turn a bound that rounding has made negative or NaN into an ε of 0.
        total += count * np.where(sampled > 0, np.minimum(sampled, unsampled.rdp), unsampled.rdp)
    return float(dp.rdp.compute_epsilon(unsampled.orders, total, delta)[0])


def cut_tail_delta(rounds: int, noise_multiplier: float, num_params: int) -> float:
    """A bound on what to add to δ for rounds whose noise came from float32 `jax.random.normal`.

    That noise is Gaussian within `T = 5.2` standard deviations in each coordinate, and stops soon
    after. The sampled bound compares three sums, each at most `s = 2 / noise_multiplier` standard
    deviations from the others: with a client's data, with its replacement, and with another client
    in its slot. While an output is within `T` of all three in every coordinate, cut noise gives it
    as Gaussian noise does, so δ grows by at most the chance of any other output. The k-th largest
    coordinate of a shift of norm `s` is at most `s / √k`. With `Q` the Gaussian's upper tail, that
    chance is therefore at most `2 Σₖ Q(T - s / √k)` in each round.

    The bound holds at every ε. It grows by 2e-7 for each parameter and round, so for a large model
    it reaches 1, which guarantees nothing.

    Args:
        rounds: How many rounds had that noise.
        noise_multiplier: The noise's standard deviation over the clipping norm.
        num_params: The number of parameters that got noise.

    Examples:
        >>> f"{cut_tail_delta(rounds=30, noise_multiplier=4.0, num_params=1):.0e}"
        '8e-05'
    """
    shift = SENSITIVITY / noise_multiplier if noise_multiplier else math.inf
    chance, first = 0.0, 1
    while first <= num_params:
        # The terms fall with k, so the first of a block bounds the others.
        count = min(1 + first // 100, num_params + 1 - first)
        chance += count * math.erfc((_FLOAT32_REACH - shift / math.sqrt(first)) / math.sqrt(2))
        first += count
    return min(1.0, rounds * chance)
