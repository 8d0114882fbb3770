"""What every other method is measured against: exact retraining, and three controls."""

import contextlib
import itertools

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.federation import first_state, train_until
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request


@factory
def retrain() -> Method:
    """Trains again without the leavers, and without anyone forgotten before.

    The result has the same bits as a fresh run on data that never held them, on the same devices
    and versions, but for the noise and the cohorts of private training, which are drawn afresh.
    It discards earlier corrections, noise and guards, and needs neither a history nor
    the leavers' examples. With a history, it skips the rounds before the first that they were in,
    as far as the last that holds the server optimizer's state, if that has one.

    Examples:
        >>> retrain().exact
        True
    """

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        federation, history = request.retained.federation, request.history
        start = None
        with contextlib.suppress(InputError):  # A damaged history only rules the shortcut out.
            start = _shared_start(state, request)
        if start is None:
            start = history.initial or first_state(federation, state.seed)
        first = int(start.round)
        for record in history.read(range(first)):
            request.log_fn(record)
        draft = request.draft if request.rewrite else None
        end = train_until(federation, start, history.stop, request.on_step, draft)
        return end, {"first_round": first}

    return Method(remove, leaves="retrained")


def untouched_rounds(request: Request) -> int:
    """How many of the first stored rounds a retraining may share, if no leaver was in them."""
    history, retained = request.history, request.forget_set.retained
    # A history has no selector's states, and what is fitted anew changes every round.
    if (
        history.kind == "none"
        or history.start
        or not history.repeats
        or retained.backend.selector
        or retained.recipe.noise_multiplier
        or retained.backend.refitted() is not retained.backend
    ):
        return 0
    approximate = itertools.takewhile(lambda one: not one.exact, reversed(history.requests))
    return min([history.stop, *(one.first_round for one in approximate)])


def _shared_start(state: ServerState, request: Request) -> ServerState | None:
    """The last stored state that a retraining would also reach, once that has been checked."""
    federation, rounds = request.retained.federation, range(untouched_rounds(request))
    if len(rounds) < 2:
        return None
    hashes, initial = records.id_hashes(federation.clients), request.training.initial
    previous = found = None
    cohorts, stored = federation.cohorts(state.seed, rounds), request.history.read(rounds)
    for round, cohort, record in zip(rounds, cohorts, stored, strict=False):
        if record.round != round:
            break
        if previous is not None and (record.opt_state or not jax.tree.leaves(initial.opt_state)):
            found = previous, record
        if request.replay.leaving(record).any() or not np.array_equal(
            hashes[cohort], record.cohort
        ):
            break
        previous = record
    if found is None:
        return None
    before, start = (
        initial._replace(params=one.params, stats=one.stats, round=np.int32(one.round))
        for one in found
    )
    # Other devices or versions would have rounded differently in every round.
    (step,) = federation.rounds(before, found[1].round, request.history.kind == "full")
    request.retained.count(step.sizes)
    if not trees.same_bits(step.info.totals, found[0].totals):
        return None
    return start._replace(opt_state=trees.fill(initial.opt_state, found[1].opt_state or {}))


@factory
def drop() -> Method:
    """Does nothing to the model; the leavers only miss later rounds.

    Examples:
        >>> drop().leaves
        'unchanged'
    """
    return Method(_nothing, leaves="unchanged", is_control=True)


@factory
def add_noise() -> Method:
    """Adds the request's Gaussian noise, and no correction: `w ← w + N(0, σ²I)`.

    Examples:
        >>> add_noise().name
        'noise'
    """
    return Method(_nothing, is_control=True, is_noise=True, name="noise")


@factory
def reset_rows() -> Method:
    """Resets the embedding rows that no retained client touches, such as a leaver's own.

    Examples:
        >>> reset_rows().resets_rows
        True
    """
    return Method(_nothing, resets_rows=True, is_control=True)


def _nothing(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
    return state, {}
