"""The loop of the methods that train again from round 0, guided by the history."""

from collections.abc import Callable, Iterable

import jax

from fedjax_unlearn import trees
from fedjax_unlearn.federated import ServerState, aggregation
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.protocol import Request
from fedjax_unlearn.unlearning.records import RoundRecord


def rebuild(
    request: Request,
    stored: Iterable[RoundRecord],
    round_fn: Callable[[ServerState, RoundRecord], RoundRecord],
    num_rounds: int,
) -> PyTree:
    """Returns the parameters after one new round for each stored one, and logs the new rounds.

    Args:
        request: The removal.
        stored: The rounds to do again. In the others, only the server's momentum acts.
        round_fn: `(state, old) -> new`, where `old` is a stored round's retained clients.
        num_rounds: The rounds of the run.
    """
    training, momentum = request.training, request.training.server_momentum
    state, velocity, now = training.initial, trees.zeros(training.initial.params), 0

    def coast(until: int) -> tuple[ServerState, PyTree]:
        """Takes the server's steps from round `now` on, with no new aggregate."""
        fade = momentum ** (until - now)
        params = trees.add_scaled(state.params, training.server_gain * (1 - fade), velocity)
        return state._replace(params=params, round=until), trees.add_scaled(
            velocity, fade - 1, velocity
        )

    for record in stored:
        (state, velocity), now = coast(record.round), record.round
        retained = records.find(record, request.retained.clients) >= 0
        new = round_fn(state, records.select(record, retained, record.totals))
        velocity = trees.add_scaled(
            velocity, 1.0, aggregation.aggregate(new.totals, request.model.tables)
        )
        # Training does not read running statistics, and they are estimated again at the end.
        request.log_fn(
            new._replace(
                params=jax.device_get(state.params),
                stats=record.stats,
                updates=record.updates and new.updates,
            )
        )
    return coast(num_rounds)[0].params
