"""The privacy that a model's rounds and requests have spent. It loads no JAX."""

import math
from typing import NamedTuple

from fedjax_unlearn._internal import accounting


class Spending(NamedTuple):
    """Every round of DP-FedAvg that has read the clients' data, those of retrainings included.

    Attributes:
        populations: For each round, how many clients it could draw from.
        cohort: The most clients that a round drew, or `None` for all.
        noise_multiplier: The least noise of any round. It is 0 once data was read without noise.
    """

    populations: tuple[int, ...] = ()
    cohort: int | None = 1
    noise_multiplier: float = math.inf

    def plus(self, more: "Spending") -> "Spending":
        """Both together. Rounds with different settings all count under the weakest ones."""
        noise = min(self.noise_multiplier, more.noise_multiplier)
        cohort = self.cohort and more.cohort and max(self.cohort, more.cohort)
        return Spending(self.populations + more.populations, cohort, noise) if noise else UNBOUNDED

    def epsilon(self, delta: float) -> float:
        """The ε of each client, against someone who sees every model. It may be infinite."""
        if not self.noise_multiplier:
            return math.inf
        if not self.populations:
            return 0.0
        return accounting.epsilon(self.populations, self.cohort, self.noise_multiplier, delta)


UNBOUNDED = Spending(noise_multiplier=0.0)
"""What reading data without noise spends."""
