"""FedEraser and FedRecover, which go through the stored rounds again with cheaper updates."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState, aggregation, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

Pair = tuple[np.ndarray, np.ndarray]


@factory
def federaser(interval: int = 1, work: float = 0.5) -> Method:
    """Trains again with less work, and rescales each update to the norm that it had before.

    Liu et al., "FedEraser: Enabling Efficient Client-Level Data Removal from Federated Learning
    Models": `Δ_k ← ‖Δ_k,stored‖ · Δ_k,new / ‖Δ_k,new‖`. We rescale each client's whole update,
    which needs only the norms that every history keeps. Their code rescales the mean update tensor
    by tensor, and reuses the first round as stored. A client that takes a leaver's cohort slot has
    no stored norm, and is stretched as much as the others are.

    Δt is 1, as in their code. The paper has 2, but the rounds between are not made up for, so a run
    that has not converged then ends as if it had trained half as long.

    Args:
        interval: Δt: one round in this many is done again.
        work: r: the share of their usual steps that clients take.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(federaser(work=0.5)))
        C1's loss: 1.11 -> 2.24 (retrained: 2.06)
    """
    if interval < 1 or not 0 < work <= 1:
        raise InputError("interval must be at least 1, and work above 0 and at most 1.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        group = request.retained

        def calibrate(state: ServerState, old: RoundRecord, newcomers: np.ndarray) -> RoundRecord:
            cohort = np.append(records.find(old, group.clients), newcomers)
            new = group.train(state, cohort, keep=_subsets(request, old, newcomers), work=work)
            stored = old.norms[np.isin(old.cohort, new.cohort)]
            calibrated, others = np.split(new.norms, [len(stored)])
            stretch = stored.sum() / calibrated.sum() if calibrated.any() else 1 / work
            norms = np.append(stored, stretch * others).astype(np.float32)
            return records.rescaled(new, norms)._replace(work=work)

        stored = (record for record in request.records_fn() if record.round % interval == 0)
        return _rebuild(request, stored, calibrate), {}

    return Method(remove, history="all", leaves="rebuilt")


@factory
def fedrecover(
    warmup: int = 20, period: int = 10, final: int = 5, memory: int = 2, tolerance: float = 1e-6
) -> Method:
    """Trains again with estimated updates: the stored one, plus an L-BFGS Hessian product.

    Cao et al., "FedRecover: Recovering from Poisoning Attacks in Federated Learning using
    Historical Information": `Δ_k ≈ Δ_k,stored − B_k·(w − w_stored)`. We keep `B_k` for each client,
    and skip a pair without positive curvature.

    A client computes its update exactly now and then, whenever the estimate has a coordinate
    above τ, whenever the server has no usable curvature pair of it yet, and whenever it takes a
    leaver's cohort slot.

    Args:
        warmup: The first rounds, which are exact.
        period: After those, one round in this many is exact.
        final: The last rounds, which are exact.
        memory: Curvature pairs kept for each client.
        tolerance: τ is the largest, over rounds, 1 − tolerance quantile of stored coordinates.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(fedrecover(warmup=3, final=1)))
        C1's loss: 1.11 -> 1.96 (retrained: 2.06)
    """
    if min(warmup, final) < 0 or min(period, memory) < 1 or not 0 <= tolerance <= 1:
        raise InputError(
            "warmup and final must be 0 or more, period and memory 1 or more, and tolerance "
            "from 0 to 1."
        )

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        group = request.retained
        last = int(state.round)
        counts = collections.Counter[str]()
        threshold = max(
            (_quantile(one, request, tolerance) for one in request.records_fn()), default=0
        )
        pairs: dict[int, collections.deque[Pair]] = collections.defaultdict(
            lambda: collections.deque(maxlen=memory)
        )

        def recover(state: ServerState, old: RoundRecord, newcomers: np.ndarray) -> RoundRecord:
            shift = trees.ravel(state.params) - trees.ravel(old.params)
            stored = records.as_matrix(old)
            cohort = records.find(old, group.clients)
            updates = stored.copy()
            is_due = (
                not warmup <= old.round < last - final or (old.round - warmup + 1) % period == 0
            )
            exact = np.array([is_due or not pairs[client] for client in cohort], bool)
            for slot in np.flatnonzero(~exact):
                # An update is a negated gradient, and so is its change.
                updates[slot] -= hessian_product(pairs[cohort[slot]], shift)
                exact[slot] = not np.abs(updates[slot]).max() <= threshold
            counts.update(exact_updates=int(exact.sum()), estimated_updates=int((~exact).sum()))

            keep = _subsets(request, old, newcomers)
            new = group.train(state, np.append(cohort[exact], newcomers), keep=keep)
            is_old = np.isin(new.cohort, old.cohort)
            slots = np.flatnonzero(np.isin(old.cohort, new.cohort))
            updates[slots] = records.as_matrix(new)[is_old]
            for slot in slots:
                change = stored[slot] - updates[slot]
                if shift @ change > 0:
                    pairs[cohort[slot]].append((shift, change))
            return records.join([records.with_matrix(old, updates), records.select(new, ~is_old)])

        return _rebuild(request, request.records_fn(), recover), dict(counts)

    return Method(remove, history="full", leaves="rebuilt")


def hessian_product(pairs: Sequence[Pair], vector: np.ndarray) -> np.ndarray:
    """Multiplies a vector by the L-BFGS matrix `B`.

    `B` starts as `σI`, with `σ = s·y / s·s` of the newest pair, and takes one BFGS update a pair.

    Args:
        pairs: The curvature pairs `(s, y)`, each with `s·y > 0`, oldest first.
        vector: `[parameters]`.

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


def _subsets(request: Request, old: RoundRecord, newcomers: np.ndarray) -> np.ndarray | None:
    """The examples that selectors picked in a round, and all those of any newcomers."""
    clients = request.retained.clients
    keep = records.subsets(old, clients)
    if keep is not None:
        keep[clients.rows_of(newcomers)] = True
    return keep


def _quantile(record: RoundRecord, request: Request, tolerance: float) -> float:
    """The 1 − tolerance quantile of the retained clients' absolute coordinates in a round."""
    own = records.select(record, records.find(record, request.retained.clients) >= 0, record.totals)
    assert own.updates is not None
    values = np.abs(np.concatenate([leaf.ravel() for leaf in own.updates.values.values()]))
    # A table's untouched rows are zeros, which count though they are not stored.
    rank = int(tolerance * len(own.cohort) * len(trees.ravel(own.params)))
    return float(np.partition(values, -1 - rank)[-1 - rank]) if rank < len(values) else 0.0


def _rebuild(
    request: Request,
    stored: Iterable[RoundRecord],
    round_fn: Callable[[ServerState, RoundRecord, np.ndarray], RoundRecord],
) -> ServerState:
    """Returns the state after one new round for each stored one, and logs the new rounds.

    Args:
        request: The removal.
        stored: The rounds to do again. In the others, the server gets a zero aggregate.
        round_fn: `(state, old, newcomers) -> new`, where `old` is a stored round's retained
            clients, and `newcomers` are the indices of those that take the leavers' slots.
    """
    federation = request.retained.federation
    state = request.training.initial

    def advance(aggregate: PyTree) -> ServerState:
        params, opt_state = server_step(
            federation.recipe.server_optimizer, state.params, state.opt_state, aggregate
        )
        return state._replace(params=params, opt_state=opt_state, round=state.round + 1)

    stored = iter(stored)
    nothing = trees.zeros(state.params)
    record = next(stored, None)
    for round in range(int(request.state.round)):
        if record is None or record.round > round:
            state = advance(nothing)
            continue
        retained = records.find(record, federation.clients) >= 0
        old = records.select(record, retained, record.totals)
        new = round_fn(state, old, request.cohorts(record)[1])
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
    return request.state._replace(params=state.params, opt_state=state.opt_state)
