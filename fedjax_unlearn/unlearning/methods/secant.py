"""Secant replay: follows the run that never had the leavers, with a few ordinary rounds."""

import bisect
import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.shares import ByClient, shares_in
from fedjax_unlearn.unlearning.following import Follower, pushed
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

_FEWEST_ROUNDS = 10
# An adaptive server is taken to magnify an aggregate as a momentum of 0.9 does.
_ADAPTIVE_GAIN = 10
# Above 1, marks are closer at the start, where the curvature changes fastest.
_SPACING = 1.25
# The curvature rests on so many pairs, and repeats the last few almost exactly.
_MEMORY, _RECENT = 32, 4
_RIDGE_PER_AGE, _RECENT_RIDGE = 3e-4, 1e-2
# The error that is left at the usual budget, which no run of our own sees.
_UNSEEN_ERROR = 0.06

Response = Callable[[np.ndarray], np.ndarray]
"""`J`: from `[..., parameters]` distances to the changes that they make in the aggregate."""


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
    so are the first if the server has momentum.

    `estimated_error` has two parts. One is the distance to a second run, which learns of each pair
    a segment late. The other is for the directions that no pair has seen, and grows with the square
    of the distance between marks.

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
        for stored in request.records_fn():
            rest = request.replay.without_leavers(stored, prefers_shares=True)
            if plan is None and rest is stored:
                run.follower.pass_over(stored)
                continue
            plan = plan or _plan(request, stored.round, budget)
            run.follower.note_subsets(rest)
            is_known = rest is stored or stored.round in plan.known
            if stored.round in plan.modelled:
                is_due = bisect.bisect_right(plan.marks, stored.round) > run.num_marks
                run.defer(stored, rest, is_mark=is_due and is_known)
            else:
                run.train(stored, rest, is_known)
        if plan is None:
            return state, {"budget": budget, "estimated_error": 0.0}
        run.finish()
        # The late run repeats one miss through a whole segment, which momentum then magnifies.
        error = run.follower.spread() / _gain(request)
        error += _unseen_error(request, plan, run.num_marks)
        info = {"budget": budget, "estimated_error": error} | run.follower.harm()
        return run.follower.result(), info

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True, is_ordinary=True)


def usual_rounds(request: Request) -> int:
    """The default budget, which grows as the square root of the training's length in plain steps.

    Args:
        request: The request.
    """
    length = max(request.history.stop - request.forget_set.joined, 0)
    factor = _BUDGETS[request.training.server_remembers].factor
    return max(_FEWEST_ROUNDS, math.ceil(factor * math.sqrt(length * _gain(request))))


def least_error(request: Request, budget: int) -> float:
    """The part of `estimated_error` that is known before any round is trained.

    Args:
        request: The request.
        budget: The ordinary rounds to spend.
    """
    plan = _plan(request, request.forget_set.joined, budget)
    return _unseen_error(request, plan, len(plan.marks))


def _gain(request: Request) -> float:
    """How many plain steps a round's aggregate amounts to, through the server's momentum."""
    training = request.training
    if not training.server_remembers:
        return 1.0
    return max(1.0, round(training.server_gain, 2)) if training.server_is_linear else _ADAPTIVE_GAIN


def _unseen_error(request: Request, plan: "_Plan", num_marks: int) -> float:
    _, first, last = _BUDGETS[request.training.server_remembers]
    usual_marks = (1 - first - last) * usual_rounds(request)
    usual_spacing = (request.history.stop - request.forget_set.joined) / usual_marks
    spacing = len(plan.modelled) / max(num_marks, 0.5)
    return _UNSEEN_ERROR * (spacing / usual_spacing) ** 2 if spacing else 0.0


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
    # A sampled cohort often has no leaver, so a mark can wait for the next such round.
    is_sampled = (request.training.clients_per_round or math.inf) <= len(
        request.retained.indices
    ) / 2
    possible = np.arange(start + 1, stop) if is_sampled else known
    first, last = (round(part * budget) for part in _BUDGETS[request.training.server_remembers][1:])
    while True:
        modelled = range(start + first, stop - last)
        places = possible[(possible >= modelled.start) & (possible < modelled.stop)]
        count = budget - first - last
        if count <= len(places):
            break
        # With too few marks to spend the budget on, more rounds at both ends are real.
        first, last = (first + 1, last) if first < last else (first, last + 1)
    chosen = [-1]
    for number in range(1, count + 1):
        wanted = modelled.start + len(modelled) * (number / count) ** _SPACING - 1
        earliest = max(chosen[-1] + 1, int(np.searchsorted(places, wanted)))
        chosen.append(min(earliest, len(places) - 1 - (count - number)))
    return _Plan(modelled, places[chosen[1:]].tolist(), set(known.tolist()))


class _Run:
    """The run without the leavers, and beside it a run that learns of each pair a segment late.

    The late run's extra error is what the last pair corrected in each segment, carried to the end.
    So its distance from the answer measures how much `J` still had to learn.
    """

    def __init__(self, state: ServerState, request: Request) -> None:
        self._request = request
        self.follower = Follower(state, request, num_runs=2)
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._response: Response = np.zeros_like
        self._deferred: list[tuple[RoundRecord, RoundRecord]] = []
        self._measured: dict[int, ByClient] = {}
        self.num_marks = 0

    def defer(self, stored: RoundRecord, rest: RoundRecord, is_mark: bool) -> None:
        """Puts a round off until the next mark. At a mark, measures, and follows the segment."""
        self._deferred.append((stored, rest))
        if not is_mark:
            return
        self.num_marks += 1
        scout = copy.copy(self.follower)
        for earlier, its_rest in self._deferred[:-1]:
            aggregate = scout.aggregate(its_rest) + self._response(scout.distances[-1])
            scout.advance(earlier, [aggregate] * 2, its_rest.totals.weight > 0)
        cohort, _ = scout.cohorts(stored, rest)
        outdated = self._response
        if len(cohort):
            self._learn(scout.distances[-1], rest, scout.train(stored, scout.distances[-1], cohort))
        self._catch_up(outdated)

    def train(self, stored: RoundRecord, rest: RoundRecord, is_known: bool) -> None:
        """Trains a round for real."""
        self._catch_up(self._response)
        follower = self.follower
        cohort, newcomers = follower.cohorts(stored, rest)
        distance = follower.distances[-1]
        new = follower.train(stored, distance, np.concatenate([cohort, newcomers]))
        if is_known:
            self._learn(distance, rest, new)
        self._advance(stored, new, new if len(newcomers) else None, 0.0)

    def finish(self) -> None:
        """Follows any rounds that are left, and corrects the retained clients' shares."""
        self._catch_up(self._response)
        if self._request.shares is not None:
            self._request.shares = self._request.shares.remeasured(self._measured)

    def _catch_up(self, outdated: Response) -> None:
        """Follows the deferred rounds. The late run still goes by the outdated `J`."""
        follower = self.follower
        for stored, rest in self._deferred:
            distance = follower.distances[-1]
            push = self._response(distance)
            new, theirs = pushed(rest, push), None
            _, newcomers = follower.cohorts(stored, rest)
            if len(newcomers):
                theirs = follower.train(stored, distance, newcomers)
                new = records.join([new, theirs])
            self._advance(stored, new, theirs, outdated(distance) - push)
        self._deferred.clear()

    def _advance(
        self,
        stored: RoundRecord,
        new: RoundRecord,
        theirs: RoundRecord | None,
        lag: np.ndarray | float,
    ) -> None:
        follower = self.follower
        follower.log(stored, new, theirs)
        aggregate = follower.aggregate(new)
        late = aggregate + self._response(follower.distances[0] - follower.distances[1]) + lag
        follower.advance(stored, [late, aggregate], new.totals.weight > 0)

    def _learn(self, distance: np.ndarray, rest: RoundRecord, moved: RoundRecord) -> None:
        """Fits `J` again, with a round that was trained both at the stored model and beside it."""
        length = np.linalg.norm(distance)
        if not (0 < length < np.inf and np.array_equal(rest.cohort, moved.cohort)):
            return
        change = self.follower.aggregate(moved) - self.follower.aggregate(rest)
        self._pairs = [*self._pairs, (distance / length, change / length)][-_MEMORY:]
        self._response = fit_response(self._pairs)
        shares = self._request.shares
        if shares is not None and moved.round in shares.marks:
            self._measured[moved.round] = shares_in(moved)


def fit_response(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Response:
    """Fits `J` to pairs of a unit step `s` and the change `z` that it made in the aggregate.

    The main part is Nyström's `Z (SᵀZ)⁻¹ Zᵀ`, with `SᵀZ` made positive definite, older pairs
    trusted less, and eigenvalues clipped to [0, 1], as they are for stable local steps. A
    multi-secant correction then makes `J·s = z` nearly hold for the last few pairs.

    Args:
        pairs: `(s, z)`, both `[parameters]`, oldest first.

    Examples:
        >>> steps = np.eye(2, dtype=np.float32)
        >>> response = fit_response([(steps[0], 0.5 * steps[0]), (steps[1], 0.25 * steps[1])])
        >>> response(np.float32([2, 4])).round(2).tolist()
        [1.0, 1.0]
    """
    steps, changes = map(np.stack, zip(*pairs, strict=True))
    products = (steps @ changes.T).astype(np.float64)
    values, vectors = np.linalg.eigh((products + products.T) / 2)
    ages = np.arange(len(pairs), 0, -1)
    ridge = _RIDGE_PER_AGE * abs(products.diagonal()).mean() * ages
    values, vectors = np.linalg.eigh(vectors * abs(values) @ vectors.T + np.diag(ridge))
    whitening = (vectors / np.sqrt(values.clip(1e-9))).T

    # `J = Zᵀ Wᵀ W Z`. Its eigenvalues are those of the small matrix `W Z Zᵀ Wᵀ`.
    gram = (changes @ changes.T).astype(np.float64)
    values, vectors = np.linalg.eigh(whitening @ gram @ whitening.T)
    mixing = vectors.T @ whitening
    core = (mixing.T / np.maximum(values, 1) @ mixing).astype(np.float32)

    recent = steps[-_RECENT:]
    misses = changes[-_RECENT:] - recent @ changes.T @ core @ changes
    overlaps = recent @ recent.T + _RECENT_RIDGE * np.eye(len(recent))
    duals = np.linalg.inv(overlaps).astype(np.float32) @ recent
    return lambda d: d @ changes.T @ core @ changes + d @ duals.T @ misses
