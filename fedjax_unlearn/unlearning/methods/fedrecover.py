"""FedRecover: retraining on updates that the server estimates."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning.methods import rebuilding
from fedjax_unlearn.unlearning.protocol import Method, Request, factory

Pair = tuple[np.ndarray, np.ndarray]


@factory
def fedrecover(
    warmup: int = 20, period: int = 10, final: int = 5, memory: int = 2, tolerance: float = 1e-6
) -> Method:
    """Trains again with estimated updates: the stored one, plus an L-BFGS Hessian product.

    Cao et al., "FedRecover: Recovering from Poisoning Attacks in Federated Learning using
    Historical Information": `Δ_k ≈ Δ_k,stored − B_k·(w − w_stored)`. We keep `B_k` for each client,
    and skip a pair without positive curvature.

    A client computes its update exactly now and then, whenever the estimate has a coordinate
    above τ, and whenever the server has no usable curvature pair of it yet.

    Args:
        warmup: The first rounds, which are exact.
        period: After those, one round in this many is exact.
        final: The last rounds, which are exact.
        memory: Curvature pairs kept for each client.
        tolerance: τ is the largest, over rounds, 1 − tolerance quantile of stored coordinates.

    Examples:
        >>> fedrecover(warmup=5).history
        'full'
    """
    if min(warmup, final) < 0 or min(period, memory) < 1 or not 0 <= tolerance <= 1:
        raise InputError(
            "warmup and final must be 0 or more, period and memory 1 or more, and tolerance "
            "from 0 to 1."
        )

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        group, last, counts = request.retained, int(state.round), collections.Counter[str]()
        threshold = max(
            (_quantile(one, request, tolerance) for one in request.records_fn()), default=0
        )
        pairs: dict[int, collections.deque[Pair]] = collections.defaultdict(
            lambda: collections.deque(maxlen=memory)
        )

        def recover(state: ServerState, old: RoundRecord) -> RoundRecord:
            shift, stored = (
                trees.ravel(state.params) - trees.ravel(old.params),
                records.as_matrix(old),
            )
            cohort, updates = records.find(old, group.clients), stored.copy()
            is_due = (
                not warmup <= old.round < last - final or (old.round - warmup + 1) % period == 0
            )
            exact = np.array([is_due or not pairs[client] for client in cohort], bool)
            for slot in np.flatnonzero(~exact):
                # An update is a negated gradient, and so is its change.
                updates[slot] -= hessian_product(pairs[cohort[slot]], shift)
                exact[slot] = not np.abs(updates[slot]).max() <= threshold
            counts.update(exact_updates=int(exact.sum()), estimated_updates=int((~exact).sum()))

            new = group.train(state, cohort[exact], keep=records.subsets(old, group.clients))
            slots = np.flatnonzero(np.isin(old.cohort, new.cohort))
            updates[slots] = records.as_matrix(new)
            for slot in slots:
                if shift @ (change := stored[slot] - updates[slot]) > 0:
                    pairs[cohort[slot]].append((shift, change))
            return records.with_matrix(old, updates)

        params = rebuilding.rebuild(request, request.records_fn(), recover, last)
        return state._replace(params=params), dict(counts)

    return Method(remove, history="full", leaves="rebuilt")


def hessian_product(pairs: Sequence[Pair], vector: np.ndarray) -> np.ndarray:
    """`B v` for the L-BFGS matrix of some pairs `(s, y)` with `s·y > 0`, oldest first.

    `B` starts as `σI`, with `σ = s·y / s·s` of the newest pair, and takes one BFGS update a pair.

    Examples:
        >>> hessian_product([(np.array([1.0, 0]), np.array([3.0, 0]))], np.ones(2)).tolist()
        [3.0, 3.0]
    """
    shift, change = pairs[-1]
    sigma = (shift @ change) / (shift @ shift)
    terms: list[tuple[np.ndarray, Any]] = []

    def product(v: np.ndarray) -> np.ndarray:
        return sigma * v + sum(u * ((u @ v) / scale) for u, scale in terms)

    for shift, change in pairs:
        old = product(shift)
        terms += [(old, -(shift @ old)), (change, shift @ change)]
    return product(vector)


def _quantile(record: RoundRecord, request: Request, tolerance: float) -> float:
    """The 1 − tolerance quantile of the retained clients' absolute coordinates in a round."""
    own = records.select(record, records.find(record, request.retained.clients) >= 0, record.totals)
    assert own.updates is not None
    values = np.abs(np.concatenate([leaf.ravel() for leaf in own.updates.values.values()]))
    # A table's untouched rows are zeros, which count though they are not stored.
    rank = int(tolerance * len(own.cohort) * len(trees.ravel(own.params)))
    return float(np.partition(values, -1 - rank)[-1 - rank]) if rank < len(values) else 0.0
