"""The ε that rounds of DP-FedAvg have spent. It loads no JAX."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

from fedjax_unlearn.errors import InputError

SENSITIVITY = 2
"""How many clipping norms the sum can move by when one client's data is replaced by any other."""


def accounting_library() -> Any:
    """The module `dp_accounting`, which comes with an extra."""
    try:
        import dp_accounting
    except ImportError as error:
        raise InputError('Private training needs an extra: pip install ".[privacy]".') from error
    return dp_accounting


def epsilon(
    populations: Iterable[int], cohort: int | None, noise_multiplier: float, delta: float
) -> float:
    """For each client, against someone who sees the model after every one of these rounds.

    Args:
        populations: For each round, how many clients it could draw from.
        cohort: How many it drew, without replacement; `None` for all.
        noise_multiplier: The noise's standard deviation over the clipping norm.
        delta: The δ of the (ε, δ) guarantee.
    """
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta}; it must be between 0 and 1.")
    rounds = tuple(collections.Counter(filter(None, populations)).items())
    return _epsilon(rounds, cohort, noise_multiplier, delta)


@functools.lru_cache(maxsize=16)
def _epsilon(
    rounds: tuple[tuple[int, int], ...], cohort: int | None, noise_multiplier: float, delta: float
) -> float:
    dp = accounting_library()
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    gaussian = dp.GaussianDpEvent(noise_multiplier / SENSITIVITY)
    for population, count in rounds:
        drawn = min(cohort or population, population)
        accountant.compose(dp.SampledWithoutReplacementDpEvent(population, drawn, gaussian), count)
    return float(accountant.get_epsilon(delta))
