"""The loop of the methods that train again from round 0, guided by the history."""

import functools
from collections.abc import Callable, Iterable

import jax
import optax

from fedjax_unlearn.federated import ServerState, Table, aggregation
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.protocol import Request
from fedjax_unlearn.unlearning.records import RoundRecord


def rebuild(
    request: Request,
    stored: Iterable[RoundRecord],
    round_fn: Callable[[ServerState, RoundRecord], RoundRecord],
) -> PyTree:
    """Returns the parameters after one new round for each stored one, and logs the new rounds.

    Args:
        request: The removal.
        stored: The rounds to do again.
        round_fn: `(state, old) -> new`, where `old` is a stored round's retained clients.
    """
    state = request.training.initial
    for record in stored:
        retained = records.find(record, request.retained.clients) >= 0
        state = state._replace(round=record.round)
        new = round_fn(state, records.select(record, retained, record.totals))
        params = _advance(
            state.params, new.totals, request.training.server_gain, request.model.tables
        )
        # Training does not read running statistics, and they are estimated again at the end.
        new = new._replace(params=jax.device_get(state.params), stats=record.stats)
        request.log_fn(new._replace(updates=record.updates and new.updates))
        state = state._replace(params=params)
    return state.params


@functools.partial(jax.jit, static_argnames="tables")
def _advance(params: PyTree, totals: Totals, rate: float, tables: tuple[Table, ...]) -> PyTree:
    return optax.apply_updates(
        params, optax.tree.scale(rate, aggregation.aggregate(totals, tables))
    )
