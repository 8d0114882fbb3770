"""Staggered replay: the two halves of each cohort train again in turn. It is meant for text."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import ServerState, optimizers, records, selector
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning import checks, sampling
from fedjax_unlearn.unlearning.following import Follower, Round
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

# A share is a mean over rounds, which hides the swings of a young Adam. So the start is real.
_FEWEST_REAL, _REAL, _IDLE_UNTIL = 2, 1 / 10, 1 / 3
_MOST_RECOVERY = 1 / 5


@factory
def staggered() -> Method:
    """Follows the retraining with half of each cohort, and with the other half in the next round.

    The method is our own. What a client has memorised shows in no other client's update, so here
    every client answers for itself. Its stored update `Δ_k(w)`, the aggregate plus its share, is a
    control variate: the half that trains from `ŵ` counts with `2·Δ_k(ŵ) − Δ_k(w)`, and the other
    half with `Δ_k(w)`. Where the history has no shares, the retained clients' mean stands in for
    each `Δ_k(w)`, which is noisier.

    Early on little is memorised, so no client trains until a third of the rounds have passed, or
    the stored model is halfway to its end. The first and last tenths of the rounds are real. That
    takes just under half of retraining's gradients, and saves few of its rounds.

    The method has no `estimated_error`. On text it reports `harm`, the rise in the retained
    clients' loss. Halving slows an adaptive server, so recovery rounds follow while that rise is
    over 5% and over 0.02, for at most a fifth of the rounds.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(staggered()))
        C1's loss: 1.11 -> 2.09 (retrained: 2.06)
    """

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        follower = Follower(state, request, 1)
        no_push, end = follower.runs.distances, trees.ravel(state.params)
        plan, halfway, num_rounds = None, 0.0, 0
        for stored, rest in request.replay.stream(request.records_fn(), prefers_shares=True):
            if plan is None and rest is stored:
                follower.pass_over(stored)
                continue
            way_left = float(np.linalg.norm(end - trees.ravel(stored.params)))
            if plan is None:
                plan, halfway = _Plan.between(stored.round, request.history.stop), way_left / 2
            follower.note_subsets(rest)
            cohort, newcomers = request.cohorts(stored)
            if stored.round not in plan.modelled or len(cohort) < 2:
                everyone = follower.train(stored, follower.runs, np.append(cohort, newcomers))
                follower.follow(Round(stored, None, everyone), no_push)
                num_rounds += 1
                continue
            is_idle = stored.round in plan.idle and way_left > halfway
            push = no_push if is_idle else _measure(follower, request, stored, rest)
            theirs = follower.train(stored, follower.runs, newcomers) if len(newcomers) else None
            follower.follow(Round(stored, rest, theirs), push)
            num_rounds += not is_idle or theirs is not None
        if plan is None:
            return state, {"rounds": 0, "estimated_error": 0.0}
        most = math.ceil(_MOST_RECOVERY * (request.history.stop - request.forget_set.joined))
        state, count, harm = _recover(follower.finish()[0], request, most)
        return state, {"rounds": num_rounds + count, "recovery_rounds": count} | harm

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True)


def usual_work(num_rounds: int) -> float:
    """The gradients that `staggered` usually takes, in whole rounds.

    Args:
        num_rounds: The stored rounds since the leavers' first.
    """
    modelled, idle = map(len, _Plan.between(0, num_rounds))
    return num_rounds - (modelled + idle) / 2


class _Plan(NamedTuple):
    """The rounds that are `modelled` and not real, and those of them that may be `idle`."""

    modelled: range
    idle: range

    @classmethod
    def between(cls, start: int, stop: int) -> "_Plan":
        real = max(_FEWEST_REAL, math.floor(_REAL * (stop - start)))
        ends = stop - real, start + math.floor(_IDLE_UNTIL * (stop - start))
        return cls(*(range(start + real, end) for end in ends))


def _measure(
    follower: Follower, request: Request, stored: RoundRecord, rest: RoundRecord
) -> jax.Array:
    """`[1, parameters]`, what the cohort's mean update gains, as this round's half shows it."""
    # In the order of their weights, the halves weigh about the same.
    half = np.sort(np.lexsort((rest.cohort, rest.weights))[stored.round % 2 :: 2])
    # `offset` is the idle half's stored updates, less this half's, less the sum already in `rest`.
    signed = rest.weights.copy()
    signed[half] *= -1
    shares = request.replay.shares
    totals = (stored if shares else rest).totals
    offset = signed.sum() / totals.weight * trees.ravel(totals.updates)
    offset -= trees.ravel(rest.totals.updates)
    if shares:
        for client, weight in zip(rest.cohort.tolist(), signed, strict=True):
            offset += weight * shares.of(client, stored.round)
    cohort = records.find(rest, request.retained.clients)[half]
    trained = follower.train(stored, follower.runs, cohort)
    weights = np.array([rest.weights[half].sum(), rest.weights.sum()], np.float32)
    return _push(trained.totals, offset, weights)


def _recover(
    state: ServerState, request: Request, most: int
) -> tuple[ServerState, int, dict[str, float]]:
    """Trains on until the harm is small. Gives the state, the number of rounds, and the harm.

    Like a rival's recovery rounds, these are not among the run's rounds.
    """
    ahead = state._replace(
        seed=sampling.seed_of(request.key, "recovery"),
        selectors=selector.without(state.selectors, request.forget_set.ids),
    )
    count, harm = 0, checks.harm(request, state)
    while count < most and harm.get("harm", 0) > checks.MOST_HARM:
        (step,) = request.retained.federation.rounds(ahead, int(ahead.round) + 1)
        request.retained.count(step.sizes)
        ahead, count = step.after, count + 1
        harm = checks.harm(request, ahead)
    opt_state = optimizers.reset(state.opt_state, ahead.opt_state)  # A schedule stays where it was.
    return state._replace(params=ahead.params, opt_state=opt_state), count, harm


@jax.jit
def _push(trained: Totals, offset: jax.Array, weights: jax.Array) -> jax.Array:
    """`weights` are the half's and the whole's. A half in which a client diverged shows nothing."""
    push = (2 * trees.ravel_on_device(trained.updates) + offset) / weights[1]
    return jnp.where(jnp.isclose(trained.weight, weights[0], rtol=1e-4), push, 0)[None]
