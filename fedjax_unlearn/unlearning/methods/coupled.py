"""Coupled replay: follows the run that never had the leavers, beside the stored one."""

from collections.abc import Sequence

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.following import Follower, pushed
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request

REPLICATES = 2
# A probe spans at least so many typical updates. A narrower one measures the kinks of ReLU and
# max pooling, and not curvature.
_PROBE = 8
# Where an update has more local steps than this, so wide a probe would be biased, and is narrowed.
_SHORT_UPDATE = 20
# A push may be this share of the distance in any direction, and more only along the distance.
_FREE_PUSH = 0.4


@factory
def coupled(witnesses: int = 1, last_rounds: int = 1) -> Method:
    """Estimates each round of the retraining from the stored round and a few clients.

    The method is our own. Retraining with the same seed sees the same batches, so its model `ŵ`
    stays near the stored `w`, and the stored aggregate is a control variate. With `d = w − ŵ`, a
    round's aggregate without the leavers is `A(w) + p`. The push `p = A(ŵ) − A(w)` is measured on a
    few retained clients, the witnesses, by a central difference of their updates:
    `p ≈ (Δ_k(w − d/2 − s·d/2) − Δ_k(w − d/2 + s·d/2)) / s`.

    A client that takes a leaver's cohort slot trains from `ŵ`, and the federation's own server
    optimizer takes the result. So any loss and any optax chains work. Two replicates have different
    witnesses: their mean is the answer, and half their difference gives `estimated_error`, which
    sees noise but not bias. The new history holds `ŵ`, so the next request starts from a run
    without these leavers.

    Bae et al., "Training Data Attribution via Approximate Unrolled Differentiation", also follow a
    training trajectory, by derivatives where we use finite differences.

    Args:
        witnesses: Retained clients that stand for a round's cohort, in each replicate.
        last_rounds: The last rounds, which every retained client of the cohort trains again.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(coupled()))
        C1's loss: 1.11 -> 2.20 (retrained: 2.06)
    """
    if witnesses < 1 or last_rounds < 0:
        raise InputError("witnesses must be 1 or more, and last_rounds 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        coupling = _Coupling(state, request, witnesses)
        num_rounds = 0
        for stored in request.records_fn():
            rest = request.replay.without_leavers(stored)
            if num_rounds or rest is not stored:
                # Witnesses train twice in each replicate, so a small cohort is cheaper whole.
                is_small = len(rest.cohort) <= 2 * REPLICATES * witnesses
                is_last = stored.round >= request.history.stop - last_rounds
                coupling.follow(stored, rest, exactly=is_small or is_last)
                num_rounds += 1
            else:
                coupling.pass_over(stored)
        if not num_rounds:
            return state, {"rounds": 0, "estimated_error": 0.0}
        follower = coupling.follower
        info = {"rounds": num_rounds, "estimated_error": follower.spread() / 2}
        return follower.result(), info | follower.harm()

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True)


class _Coupling:
    """Follows each replicate, and their mean."""

    def __init__(self, state: ServerState, request: Request, witnesses: int) -> None:
        self.follower = Follower(state, request, REPLICATES + 1)
        self._witnesses = witnesses
        self._recipe = request.retained.federation.recipe
        self._sampler = sampling.RoundRobin(request.retained.clients, request.key)
        self._squares = np.zeros_like(self.follower.distances[0])
        self._num_seen = 0

    def pass_over(self, stored: RoundRecord) -> None:
        """Takes note of a round before the leavers' first, which is the same in both runs."""
        self._see(stored)
        self.follower.pass_over(stored)

    def follow(self, stored: RoundRecord, rest: RoundRecord, exactly: bool) -> None:
        """Advances the replicates by a round, and logs that round of the new history."""
        follower = self.follower
        self._see(stored)
        follower.note_subsets(rest)
        cohort, newcomers = follower.cohorts(stored, rest)
        distances = follower.distances[:REPLICATES]
        theirs = None
        if exactly:
            everyone = np.concatenate([cohort, newcomers])
            # The replicates are equal until the first round that witnesses estimate.
            distinct = distances if np.ptp(distances, axis=0).any() else distances[:1]
            rounds = [follower.train(stored, d, everyone) for d in distinct]
            rounds = [*rounds * (REPLICATES // len(rounds)), _mean(rounds)]
            theirs = rounds[-1] if len(newcomers) else None
        else:
            pushes = self._pushes(rest)
            rounds = [pushed(rest, push) for push in (*pushes, pushes.mean(0))]
            if len(newcomers):
                theirs = follower.train(stored, follower.distances[-1], newcomers)
                rounds = [records.join([one, theirs]) for one in rounds]
        follower.log(stored, rounds[-1], theirs)
        aggregates = [follower.aggregate(one) for one in rounds]
        follower.advance(stored, aggregates, rounds[-1].totals.weight > 0)
        follower.distances[-1] = follower.distances[:REPLICATES].mean(0)

    def _see(self, stored: RoundRecord) -> None:
        self._squares += self.follower.aggregate(stored) ** 2
        self._num_seen += 1

    def _pushes(self, rest: RoundRecord) -> np.ndarray:
        """`[replicates, parameters]`, what the cohort's mean update gains at each replicate."""
        distances = self.follower.distances[:REPLICATES]
        count = self._witnesses
        lengths = np.linalg.norm(distances, axis=1, keepdims=True)
        if not lengths.all():
            return np.zeros_like(distances)
        recipe = self._recipe
        steps = (
            recipe.local_epochs * np.average(rest.sizes, weights=rest.weights) / recipe.batch_size
        )
        width = _PROBE * np.median(rest.norms) * min(1, _SHORT_UPDATE / float(steps))
        spans = np.maximum(1, width / lengths)
        middles = trees.ravel(rest.params) - distances / 2
        ends = np.stack([middles - spans * distances / 2, middles + spans * distances / 2], 1)
        starts = [self.follower.tree(end) for own in ends for _ in range(count) for end in own]
        cohort = np.repeat(self._sampler.take(rest, REPLICATES * count), 2)
        found = self.follower.train(rest, 0, cohort, starts)
        if len(found.cohort) < len(cohort):  # A probe diverged.
            return np.zeros_like(distances)
        updates = records.as_matrix(found).reshape(REPLICATES, count, 2, -1).mean(1)
        pushes = (updates[:, 0] - updates[:, 1]) / spans

        # A witness is far less stable than its cohort's mean. Unclipped, its noise in dead units
        # is blown up by an adaptive server; unscaled, one unstable round spoils every later one.
        limit = np.sqrt(self._squares / self._num_seen)
        pushes = pushes.clip(-limit, limit)
        sizes = np.maximum(np.linalg.norm(pushes, axis=1, keepdims=True), 1e-15)
        along = np.sum(pushes * distances, 1, keepdims=True) / sizes
        return pushes * np.minimum(1, np.maximum(_FREE_PUSH * lengths, along) / sizes)


def _mean(rounds: Sequence[RoundRecord]) -> RoundRecord:
    """Averages one round over several starts. If the cohorts differ, it gives the first."""
    if len({one.cohort.tobytes() for one in rounds}) > 1:
        return rounds[0]
    parts = [(one.totals, one.updates and one.updates.values) for one in rounds]
    totals, values = jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *parts)
    first = rounds[0]
    return first._replace(
        totals=totals, updates=first.updates and first.updates._replace(values=values)
    )
