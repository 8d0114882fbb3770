"""Runs stored rounds again from a changed model, to see what the retained clients make of it."""

import collections
from collections.abc import Iterable, Iterator

import jax

from fedjax_unlearn import trees
from fedjax_unlearn.federated import ServerState, aggregation
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.protocol import Request
from fedjax_unlearn.unlearning.records import RoundRecord


def hold_back(
    residuals: Iterable[Residual], last: collections.deque[Residual]
) -> Iterator[Residual]:
    """Of the rounds from the leavers' first on, yields all but those that end up in `last`."""
    started = False
    for residual in residuals:
        if started := started or residual.effect is not None:
            if len(last) == last.maxlen:
                yield last[0] if last else residual
            last.append(residual)


def push_back(change: PyTree, record: RoundRecord, state: ServerState, request: Request) -> PyTree:
    """What a round's aggregate gains if it starts from its stored model minus `change`."""
    group = request.retained
    cohort, keep = records.find(record, group.clients), records.subsets(record, group.clients)

    def aggregate(params: PyTree) -> PyTree:
        then = state._replace(params=params, stats=record.stats, round=record.round)
        is_stored = params is record.params and record.work is None
        done = record if is_stored else group.train(then, cohort, keep=keep, updates=False)
        return aggregation.aggregate(done.totals, request.model.tables)

    moved = aggregate(trees.add_scaled(record.params, -1.0, change))
    return jax.device_get(trees.add_scaled(moved, -1.0, aggregate(record.params)))


def follow(
    change: PyTree, rounds: Iterable[Residual], state: ServerState, request: Request
) -> PyTree:
    """Carries the distance to the retrained model through these rounds, with their cohorts."""
    training = request.training
    server_lr = training.server_gain * (1 - training.server_momentum)
    # What the server's momentum holds of that distance, and has yet to add to it.
    pending = trees.zeros(change)
    for record, effect, _, gain in rounds:
        pending = trees.add_scaled(pending, -gain, push_back(change, record, state, request))
        if effect is not None:
            pending = trees.add_scaled(pending, 1.0, effect)
        change = trees.add_scaled(change, server_lr / gain, pending)
        pending = trees.add_scaled(pending, -server_lr / gain, pending)
    return change
