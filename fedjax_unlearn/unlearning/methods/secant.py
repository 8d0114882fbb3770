"""Secant replay: follows the run that never had the leavers, with a few ordinary rounds."""

import bisect
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, Table, aggregation
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.backlog import fetch
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning import checks
from fedjax_unlearn.unlearning.curvature import Curvature
from fedjax_unlearn.unlearning.following import Follower, Round, Runs
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

_FEWEST_ROUNDS = 10
# An adaptive server is taken to magnify an aggregate as a momentum of 0.9 does.
_ADAPTIVE_GAIN = 10
# Above 1, marks are closer at the start, where the curvature changes fastest.
_SPACING = 1.25
# The weights of the parts of `estimated_error`, as calibrated on the tuning seeds. The first two
# add up under a square root.
_PER_SPREAD, _PER_DRIFT, _PER_LAST_MISS, _PER_SQUARED_SPACING = 0.04, 0.2, 3.0, 0.06
_NUM_CHECK_RUNS = 3


class _Budget(NamedTuple):
    """The rounds for each square root of a step, and the shares that are real at either end."""

    factor: float
    first: float
    last: float


# By whether the server has momentum, whose first swings no model of the curvature can follow.
_BUDGETS = {False: _Budget(2.0, 0.0, 0.2), True: _Budget(2.2, 0.55, 0.1)}


@factory
def secant(rounds: int | None = None) -> Method:
    """Estimates the retraining from the stored rounds, and a few ordinary rounds of those who stay.

    The method is our own. With `d = w − ŵ`, the distance from the stored model to the retrained
    one, a round's aggregate is taken to be `A − r + J·d`. `A` is the stored aggregate, and `r` is
    the leavers' share in it. `J` is a low-rank model of how the retained clients answer a change of
    the model. At a mark, they train one ordinary round from `ŵ`, which gives a pair `(d, J·d)` to
    fit `J` to, and the rounds since the last mark are followed again. The last rounds are real, and
    so are the first if the server has momentum. So is each round in which another client takes a
    leaver's slot, beyond the budget; such a round needs nothing of the leaver.

    `estimated_error` rests on the misses, what the old `J` got wrong at each mark. It combines the
    distance to three check runs that are pushed off by the misses, the misses' sum along the whole
    change, and the size of the last two. It adds a term that grows with the square of the marks'
    spacing.

    The leavers' share comes from the history, so their examples may be gone. Where the history has
    no shares, it is replayed from their examples. The new history holds `ŵ` and the retained
    clients' shares there, so the next request starts from a run without these leavers.

    Args:
        rounds: The ordinary rounds to spend; by default 2√T for T rounds, more with momentum.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> removal = samples.forget_c1(secant(rounds=4))
        >>> removal.cost["rounds"]
        4
        >>> samples.report(removal)
        C1's loss: 1.11 -> 2.05 (retrained: 2.06)
    """
    if rounds is not None and rounds < 1:
        raise InputError("rounds must be 1 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        run = _Run(state, request)
        budget = rounds or usual_rounds(request)
        plan = None
        stream = request.replay.stream(request.records_fn(), True, not request.fills_slots)
        for stored, rest in stream:
            if plan is None and rest is stored:
                run.follower.pass_over(stored)
                continue
            plan = plan or _plan(request, stored.round, budget)
            run.add(stored, rest, plan)
        if plan is None:
            return state, {"budget": budget, "estimated_error": 0.0}
        state, models, tally = run.finish()
        error = _estimated_error(request, plan, models, tally)
        return state, {"budget": budget, "estimated_error": error} | checks.harm(request, state)

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True, is_ordinary=True)


def usual_rounds(request: Request) -> int:
    """The default budget, which grows as the square root of the training's length in plain steps.

    Args:
        request: The request.
    """
    factor = _BUDGETS[request.training.server_remembers].factor
    return max(_FEWEST_ROUNDS, math.ceil(factor * math.sqrt(_length(request) * _gain(request))))


def least_error(request: Request, budget: int) -> float:
    """The part of `estimated_error` that is known before any round is trained.

    Args:
        request: The request.
        budget: The ordinary rounds to spend.
    """
    plan = _plan(request, request.forget_set.joined, budget)
    return _unseen_error(request, plan, len(plan.marks))


def _length(request: Request) -> int:
    """The rounds since the leavers joined, and at least 1."""
    return max(request.history.stop - request.forget_set.joined, 1)


def _gain(request: Request) -> float:
    """How many plain steps a round's aggregate amounts to, through the server's momentum."""
    training = request.training
    if not training.server_remembers:
        return 1.0
    gain = training.largest_server_gain
    return _ADAPTIVE_GAIN if gain is None else max(1.0, round(gain, 2))


def _estimated_error(request: Request, plan: "_Plan", models: list[Any], tally: "_Tally") -> float:
    # A check run repeats one miss through a whole segment, which momentum then magnifies.
    spread = np.mean(checks.spreads(request, models)) / _gain(request)
    change = trees.ravel(request.state.params) - trees.ravel(models[-1])
    squared = max(change @ change, 1e-30)
    drift = max(tally.misses @ change, 0) / squared
    # Training that magnifies rounding shows in the last misses, which rest on the freshest `J`.
    untrained = len(plan.modelled) - len(plan.marks)
    last = tally.last.mean() / math.sqrt(squared) * untrained / _length(request)
    error = math.sqrt(_PER_SPREAD * spread + _PER_DRIFT * drift) + _PER_LAST_MISS * last
    error = min(np.nan_to_num(error, nan=checks.MOST_ERROR), checks.MOST_ERROR)
    return float(error) + _unseen_error(request, plan, int(tally.num_pairs))


def _unseen_error(request: Request, plan: "_Plan", num_marks: int) -> float:
    if not plan.modelled:
        return 0.0
    _, first, last = _BUDGETS[request.training.server_remembers]
    usual_marks = (1 - first - last) * usual_rounds(request)
    usual_spacing = _length(request) / usual_marks
    spacing = len(plan.modelled) / max(num_marks, 0.5)
    return _PER_SQUARED_SPACING * max((spacing / usual_spacing) ** 2 - 0.75, 0)


class _Plan(NamedTuple):
    """The rounds that are `modelled`, the `marks` among them, and those whose `r` is `known`."""

    modelled: range
    marks: list[int]
    known: set[int]


def _plan(request: Request, start: int, budget: int) -> _Plan:
    """Spends a budget on the rounds from the leavers' first."""
    stop = request.history.stop
    shares = request.replay.shares
    known = np.array(shares.marks if shares else range(stop), int)
    known = known[known > start]
    if budget >= stop - start:
        return _Plan(range(0), [], set(known.tolist()))
    # In a round without a leaver, the stored aggregate is that of the retained clients.
    possible = np.arange(start + 1, stop) if request.fills_slots else known
    first, last = (round(part * budget) for part in _BUDGETS[request.training.server_remembers][1:])
    exact = sorted({start, *(at for at in request.history.exact_starts if at > start)})
    modelled, places, count = range(0), possible, 0
    while count > len(places) or not modelled:
        # Real rounds can give way to modelled ones, and follow them, only where `w` is known.
        low = exact[bisect.bisect_right(exact, start + first) - 1]
        high = exact[bisect.bisect_left(exact, stop - last)]
        left = budget - (low - start) - (stop - high)
        if left < 0:
            break
        modelled, count = range(low, high), left
        places = possible[(possible >= low) & (possible < high)]
        # With too few marks to spend the budget on, more rounds at both ends are real.
        first, last = (first + 1, last) if first < last else (first, last + 1)
    count = min(count, len(places))
    chosen = [-1]
    for number in range(1, count + 1):
        wanted = modelled.start + len(modelled) * (number / count) ** _SPACING - 1
        earliest = max(chosen[-1] + 1, int(np.searchsorted(places, wanted)))
        chosen.append(min(earliest, len(places) - 1 - (count - number)))
    return _Plan(modelled, places[chosen[1:]].tolist(), set(known.tolist()))


class _Visit(NamedTuple):
    """A round, and the distance at which its updates were measured."""

    round: Round
    anchor: jax.Array


class _Tally(NamedTuple):
    """The marks that gave a pair, each modelled round's miss summed, and the last two's norms."""

    num_pairs: Any
    misses: Any
    last: Any


class _Run:
    """The run without the leavers, and beside it the check runs, which `J`'s misses push off.

    A scout goes ahead with the old `J`, to find the model at which the clients train next. Once a
    mark has given a new `J`, the rounds since the last mark are followed again, and logged. The
    first check run gets a growing part of that mark's miss, and the others all of it with a random
    sign, since noisy misses would otherwise cancel.
    """

    def __init__(self, state: ServerState, request: Request) -> None:
        self._request = request
        self.follower = Follower(state, request, _NUM_CHECK_RUNS + 1)
        size = self.follower.runs.distances.shape[1]
        zero = np.zeros(size, np.float32)
        start = Curvature.flat(size), zero, _Tally(np.int32(0), zero, np.zeros(2, np.float32))
        self._curvature, self._zero, self._tally = self.follower.place(start)
        self._deferred: list[_Visit] = []
        self._scout: Runs | None = None
        self._num_marks = 0

    def add(self, stored: RoundRecord, rest: RoundRecord, plan: _Plan) -> None:
        """Takes the next round, and has the clients train it again if the plan says so."""
        follower = self.follower
        follower.note_subsets(rest)
        runs = self._scout or follower.runs
        cohort, newcomers = self._request.cohorts(stored)
        is_modelled = stored.round in plan.modelled
        is_known = (rest is stored or stored.round in plan.known) and not stored.interpolated
        is_refilled = len(newcomers) > 0 or (rest is not stored and self._request.fills_slots)
        has_pair = is_known and len(cohort) > 0 and not is_refilled
        is_mark = has_pair and bisect.bisect_right(plan.marks, stored.round) > self._num_marks
        if is_modelled and not (is_mark or is_refilled):
            self._scout_ahead(runs, _Visit(Round(stored, rest), self._zero))
            return
        trained = follower.train(stored, runs, np.append(cohort, newcomers))
        visit = _Visit(Round(stored, None, trained), _last(runs.distances))
        if has_pair:
            tables = self._request.model.tables
            self._num_marks += is_modelled
            self._curvature, miss, self._tally = _learn(
                self._curvature,
                self._tally,
                visit.anchor,
                trees.ravel(aggregation.mean_of(rest.totals, tables)),
                np.float32(rest.totals.weight),
                trained.totals,
                np.bool_(is_modelled),
                np.float32(sum(one.round.rest is not None for one in self._deferred)),
                tables,
            )
            self._deferred.append(visit)
            self._catch_up(miss)
        elif self._deferred:
            self._scout_ahead(runs, visit)
        else:
            follower.follow(visit.round, self._pushes(runs, visit))

    def finish(self) -> tuple[ServerState, list[Any], _Tally]:
        """The result, each run's parameters, and the tally of the marks."""
        self._catch_up(self._zero)
        return *self.follower.finish(), fetch(self._tally)

    def _scout_ahead(self, runs: Runs, visit: _Visit) -> None:
        self._deferred.append(visit)
        self._scout = self.follower.advanced(runs, visit.round, self._pushes(runs, visit))[0]

    def _catch_up(self, miss: jax.Array) -> None:
        signs = 1 - 2.0 * (hashing.random_words(_NUM_CHECK_RUNS - 1, "secant", self._num_marks) % 2)
        for number, visit in enumerate(self._deferred, 1):
            lags = np.array([number / len(self._deferred), *signs, 0], np.float32)
            lags *= visit.round.rest is not None
            self.follower.follow(visit.round, self._pushes(self.follower.runs, visit, miss, lags))
        self._deferred, self._scout = [], None

    def _pushes(
        self, runs: Runs, visit: _Visit, miss: jax.Array | None = None, lags: Any = None
    ) -> jax.Array:
        if miss is None:
            miss, lags = self._zero, np.zeros(len(runs.distances), np.float32)
        return _pushes(self._curvature, runs.distances, visit.anchor, miss, lags)


_last = jax.jit(lambda distances: distances[-1])


@jax.jit
def _pushes(
    curvature: Curvature, distances: jax.Array, anchor: jax.Array, miss: jax.Array, lags: jax.Array
) -> jax.Array:
    return curvature.times(distances - anchor[None]) + jnp.outer(lags, miss)


@functools.partial(jax.jit, static_argnames="tables")
def _learn(
    curvature: Curvature,
    tally: _Tally,
    distance: jax.Array,
    stored: jax.Array,
    weight: jax.Array,
    moved: Totals,
    is_mark: jax.Array,
    num_modelled: jax.Array,
    tables: tuple[Table, ...],
) -> tuple[Curvature, jax.Array, _Tally]:
    """Fits `J` to a round that was trained both at the stored model and at a distance from it.

    Returns:
        The new `J`, what the old `J` missed, and the new tally. A round in which a client
        diverged gives no pair.
    """
    length = jnp.linalg.norm(distance)
    change = trees.ravel_on_device(aggregation.aggregate(moved, tables)) - stored
    is_whole = jnp.isclose(moved.weight, weight, rtol=1e-4)
    is_pair = is_whole & (length > 0) & jnp.isfinite(length + jnp.linalg.norm(change))
    miss = jnp.where(is_pair, curvature.times(distance) - change, 0)
    curvature = jax.lax.cond(
        is_pair, lambda: curvature.with_pair(distance / length, change / length), lambda: curvature
    )
    num_pairs = tally.num_pairs + (is_pair & is_mark).astype(jnp.int32)
    norm = jnp.linalg.norm(miss).astype(jnp.float32)
    last = jnp.where(is_pair, jnp.stack([tally.last[1], norm]), tally.last)
    return curvature, miss, _Tally(num_pairs, tally.misses + num_modelled * miss, last)
