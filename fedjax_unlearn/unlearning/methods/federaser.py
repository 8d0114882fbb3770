"""FedEraser: retraining with less work, calibrated by the stored updates' norms."""

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning.methods import rebuilding
from fedjax_unlearn.unlearning.protocol import Method, Request, factory


@factory
def federaser(interval: int = 1, work: float = 0.5) -> Method:
    """Trains again with less work, and rescales each update to the norm that it had before.

    Liu et al., "FedEraser: Enabling Efficient Client-Level Data Removal from Federated Learning
    Models": `Δ_k ← ‖Δ_k,stored‖ · Δ_k,new / ‖Δ_k,new‖`. We rescale each client's whole update,
    which needs only the norms that every history keeps. Their code rescales the mean update tensor
    by tensor, and reuses the first round as stored.

    Δt is 1, as in their code. The paper has 2, but the rounds between are not made up for, so a run
    that has not converged then ends as if it had trained half as long.

    Args:
        interval: Δt: one round in this many is done again.
        work: r: the share of their usual steps that clients take.

    Examples:
        >>> federaser(interval=2).rebuilds
        True
    """
    if interval < 1 or not 0 < work <= 1:
        raise InputError("interval must be at least 1, and work above 0 and at most 1.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        group = request.retained

        def calibrate(state: ServerState, old: RoundRecord) -> RoundRecord:
            cohort, keep = records.find(old, group.clients), records.subsets(old, group.clients)
            new = group.train(state, cohort, keep=keep, work=work)
            return records.rescaled(new, old.norms[np.isin(old.cohort, new.cohort)])._replace(
                work=work
            )

        stored = (record for record in request.records_fn() if record.round % interval == 0)
        return state._replace(
            params=rebuilding.rebuild(request, stored, calibrate, int(state.round))
        ), {}

    return Method(remove, history="all", leaves="rebuilt")
