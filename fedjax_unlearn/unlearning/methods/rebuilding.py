"""What FedEraser and FedRecover share: the stored rounds again, with other updates."""

from collections.abc import Callable, Iterable

import jax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState, aggregation, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.unlearning.protocol import Request


def rebuild(
    request: Request,
    stored: Iterable[RoundRecord],
    round_fn: Callable[[ServerState, RoundRecord], RoundRecord],
    num_rounds: int,
) -> PyTree:
    """Returns the parameters after one new round for each stored one, and logs the new rounds.

    Args:
        request: The removal.
        stored: The rounds to do again. In the others, the server gets a zero aggregate.
        round_fn: `(state, old) -> new`, where `old` is a stored round's retained clients.
        num_rounds: The rounds of the run.
    """
    federation, state = request.retained.federation, request.training.initial

    def advance(aggregate: PyTree) -> ServerState:
        params, opt_state = server_step(
            federation.recipe.server_optimizer, state.params, state.opt_state, aggregate
        )
        return state._replace(params=params, opt_state=opt_state, round=state.round + 1)

    stored, nothing = iter(stored), trees.zeros(state.params)
    record = next(stored, None)
    for round in range(num_rounds):
        if record is None or record.round > round:
            state = advance(nothing)
            continue
        retained = records.find(record, federation.clients) >= 0
        new = round_fn(state, records.select(record, retained, record.totals))
        # Training does not read running statistics, and they are estimated again at the end.
        request.log_fn(
            new._replace(
                params=jax.device_get(state.params),
                stats=record.stats,
                updates=record.updates and new.updates,
            )
        )
        state = advance(aggregation.aggregate(new.totals, request.model.tables))
        record = next(stored, None)
    return state.params
