"""Learning rates over rounds, as factors of an optimizer's own rate."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax


@functools.cache
def over_rounds(shape: str, warmup: int, horizon: int) -> optax.Schedule:
    """Rises to 1 over the warm-up. Then it is `constant`, or falls to 0 at the horizon.

    Examples:
        >>> [float(over_rounds("linear", 2, 4)(round)) for round in range(6)]
        [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    rest = max(horizon - warmup, 1)
    after = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
        "linear": optax.linear_schedule(1.0, 0.0, rest),
    }[shape]
    if warmup <= 1:
        return lambda round: after(jnp.maximum(round - warmup, 0))
    # It starts above 0, since a whole round at 0 would be wasted.
    rise = optax.linear_schedule(1 / warmup, 1.0, warmup - 1)
    return optax.join_schedules([rise, after], [warmup])


def round_factor(decay: float, schedule: optax.Schedule | None) -> Callable[[Any], Any]:
    """`round -> factor` of that round's local steps."""

    def factor(round: Any) -> Any:
        decayed = 1.0 if decay == 1 else decay ** round.astype(jnp.float32)
        return decayed if schedule is None else decayed * schedule(round)

    return factor
