"""PUF: the leavers train one more round, and the server applies their update negated."""

import math

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, aggregation
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.methods import recovery
from fedjax_unlearn.unlearning.protocol import Method, Request, factory

_SPECIAL_SCALE, _REGULAR_SCALE = 2.0, 20.0


@factory
def puf(
    scale: float | None = None, regular: bool = False, recovery_rounds: int = recovery.ROUNDS
) -> Method:
    """Subtracts a multiple of the leavers' next update, and then trains on the retained clients.

    Mora et al., "Federated Unlearning Made Practical: Seamless Integration via Negated
    Pseudo-Gradients". In a special round only the leavers U train: `w ← w − η·Σ_U n_k Δ_k / n_U`.
    In a regular one a cohort R of the others does too:
    `w ← w + (Σ_R n_k Δ_k − η·Σ_U n_k Δ_k) / (n_R + n_U)`. We weigh clients, and average embedding
    rows, as the federation does. This one step does not pass through the server's optimizer.

    Args:
        scale: η; if not given, the authors' 2 for a special round, or 20 for a regular one of ten.
        regular: Whether retained clients train in the same round.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> puf(regular=True).needs_leavers
        True
    """
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale is {scale}; it must be above 0.")
    recovery.require_rounds(recovery_rounds)
    rate = scale or (_REGULAR_SCALE if regular else _SPECIAL_SCALE)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers, retained = request.leavers, request.retained
        assert leavers is not None
        now = state._replace(seed=sampling.seed_of(request.key))
        own = leavers.train(now, leavers.indices, updates=False).totals
        totals = own._replace(updates=jax.tree.map(lambda x: -rate * x, own.updates))
        if regular:
            (cohort,) = retained.federation.cohorts(now.seed, [int(now.round)])
            totals = jax.tree.map(np.add, totals, retained.train(now, cohort, updates=False).totals)
        step = aggregation.aggregate(totals, request.model.tables)
        moved = state._replace(params=trees.add_scaled(state.params, 1.0, step))
        return recovery.recover(moved, request, recovery_rounds), {}

    return Method(remove, needs_leavers=True)
