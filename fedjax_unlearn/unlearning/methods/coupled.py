"""Coupled replay: follows the run that never had the leavers, beside the stored one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState, aggregation
from fedjax_unlearn.federated.cohort import Slots
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning import checks, sampling
from fedjax_unlearn.unlearning.following import Follower, Round, Runs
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
# The replicates' difference is averaged over about so many rounds. That damps the witnesses' latest
# noise, as the last round does in the answer.
_ROUNDS_AVERAGED = 8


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
    witnesses: their mean is the answer, and `estimated_error` is the square root of their spread
    about it. The new history holds `ŵ`, so the next request starts from a run without these
    leavers.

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
        follower = Follower(state, request, REPLICATES + 1)
        probe = _Probe(follower, request, witnesses)
        gap, num_rounds = probe.no_pushes, 0
        for stored, rest in request.replay.stream(request.records_fn()):
            probe.see(stored)
            if rest is stored and not num_rounds:
                follower.pass_over(stored)
                continue
            follower.note_subsets(rest)
            cohort, newcomers = request.cohorts(stored)
            # Witnesses train twice in each replicate, so a small cohort is cheaper whole.
            is_small = len(cohort) <= 2 * REPLICATES * witnesses
            if is_small or stored.round >= request.history.stop - last_rounds:
                everyone = follower.train(stored, follower.runs, np.append(cohort, newcomers))
                follower.follow(Round(stored, None, everyone), probe.no_pushes)
            else:
                pushes = probe.pushes(rest) if num_rounds else probe.no_pushes
                theirs = None
                if len(newcomers):
                    theirs = follower.train(stored, follower.runs, newcomers)
                follower.follow(Round(stored, rest, theirs), pushes)
            follower.runs, gap = _averaged(follower.runs, gap)
            num_rounds += 1
        if not num_rounds:
            return state, {"rounds": 0, "estimated_error": 0.0}
        follower.runs = follower.runs._replace(distances=_apart(follower.runs.distances, gap))
        state, models = follower.finish()
        # The root fits the tuning seeds, on which a small spread hides a bias.
        error = max(checks.spreads(request, models)) ** 0.5
        return state, {"rounds": num_rounds, "estimated_error": error} | checks.harm(request, state)

    return Method(remove, history="joined", leaves="rewritten", resets_rows=True)


class _Probe:
    """Measures the replicates' pushes on witnesses."""

    def __init__(self, follower: Follower, request: Request, witnesses: int) -> None:
        self._follower = follower
        self._witnesses = witnesses
        self._recipe = request.retained.federation.recipe
        self._sampler = sampling.RoundRobin(request.retained.clients, request.key)
        self.no_pushes = follower.runs.distances
        self._squares = np.zeros(self.no_pushes.shape[1], np.float32)
        self._tables = request.model.tables
        self._num_seen = 0

    def see(self, stored: RoundRecord) -> None:
        """Notes how large a stored aggregate is in each coordinate."""
        self._squares += trees.ravel(aggregation.mean_of(stored.totals, self._tables)) ** 2
        self._num_seen += 1

    def pushes(self, rest: RoundRecord) -> jax.Array:
        """`[runs, parameters]`, what the cohort's mean update gains at each run."""
        follower, recipe, count = self._follower, self._recipe, self._witnesses
        examples = recipe.local_epochs * np.average(rest.sizes, weights=rest.weights)
        narrowing = min(1, _SHORT_UPDATE * recipe.batch_size / float(examples))
        width = np.float32(_PROBE * np.median(rest.norms) * narrowing)
        distances = follower.runs.distances
        starts, spans = _ends(follower.like, trees.ravel(rest.params), distances, width, count)
        cohort = np.repeat(self._sampler.take(rest, REPLICATES * count), 2)
        found = follower.train(rest, follower.runs, cohort, starts)
        limit = np.sqrt(self._squares / self._num_seen)
        return _pushes([slots for _, slots in found.parts], distances, spans, limit, count)


@functools.partial(jax.jit, static_argnums=4)
def _ends(
    like: PyTree, model: jax.Array, distances: jax.Array, width: jax.Array, count: int
) -> tuple[PyTree, jax.Array]:
    """Both ends of each witness's probe, and each replicate's `s`."""
    distances = distances[:REPLICATES]
    lengths = jnp.linalg.norm(distances, axis=1, keepdims=True)
    spans = jnp.where(lengths > 0, jnp.maximum(1, width / lengths), 1)
    middles = model[None] - distances / 2
    ends = jnp.stack([middles - spans * distances / 2, middles + spans * distances / 2], 1)
    return trees.unravel(jnp.repeat(ends, count, 0).reshape(-1, len(model)), like), spans


@functools.partial(jax.jit, static_argnums=4)
def _pushes(
    parts: Sequence[Slots], distances: jax.Array, spans: jax.Array, limit: jax.Array, count: int
) -> jax.Array:
    used = 2 * REPLICATES * count
    slots = jax.tree.map(lambda *own: jnp.concatenate(own)[:used], *parts)
    updates = jax.vmap(trees.ravel_on_device)(slots.updates)
    updates = updates.reshape(REPLICATES, count, 2, -1).mean(1)
    has_diverged = (slots.weights == 0).any()
    pushes = jnp.where(has_diverged, 0, (updates[:, 0] - updates[:, 1]) / spans)

    # A witness is far less stable than its cohort's mean. Unclipped, its noise in dead units is
    # blown up by an adaptive server; unscaled, one unstable round spoils every later one.
    distances = distances[:REPLICATES]
    pushes = pushes.clip(-limit[None], limit[None])
    lengths = jnp.linalg.norm(distances, axis=1, keepdims=True)
    sizes = jnp.maximum(jnp.linalg.norm(pushes, axis=1, keepdims=True), 1e-15)
    along = jnp.sum(pushes * distances, 1, keepdims=True) / sizes
    pushes *= jnp.minimum(1, jnp.maximum(_FREE_PUSH * lengths, along) / sizes)
    return jnp.concatenate([pushes, pushes.mean(0, keepdims=True)])


@jax.jit
def _averaged(runs: Runs, gap: jax.Array) -> tuple[Runs, jax.Array]:
    """Puts the last run at the replicates' mean, and updates each run's average offset from it."""
    mean = runs.distances[:REPLICATES].mean(0)
    distances = runs.distances.at[-1].set(mean)
    gap += (distances - mean[None] - gap) / _ROUNDS_AVERAGED
    return runs._replace(distances=distances), gap


_apart = jax.jit(lambda distances, gap: distances[-1:] + gap)
