"""Projected gradient ascent and FedOSD, in which the leavers train to raise their own loss."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Clients, Model, ServerState, aggregation, records, schedule
from fedjax_unlearn.ogd.gradients import as_partial
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.forget_set import examples_in
from fedjax_unlearn.unlearning.guards import Anchor, Guards
from fedjax_unlearn.unlearning.methods import recovering
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.replay import Residual
from fedjax_unlearn.unlearning.request import Request

_BATCH_SIZE = 128
_NUM_RANDOM_MODELS = 10
_LossFn = Callable[[jax.Array, jax.Array], jax.Array]

# Updates are float32, so a singular value below this share of the largest is rounding.
_RANK_TOLERANCE = 1e-6


class Limits(NamedTuple):
    """The settings of `ascend`: the rate, the clipping norm, the ball, and when to stop."""

    lr: float
    clip: float
    radius: float
    stop_loss: float
    steps: int
    stop_distance: float = math.inf


@factory
def ascent(
    lr: float = 0.01,
    clip: float = 5.0,
    radius: float = 0.3333333,
    stop: float = 1.0,
    steps: int = 200,
    distance: float | None = None,
    epochs: int | None = None,
) -> Method:
    """Ascends the leavers' loss, inside a ball around the retained clients' last mean model.

    Halimi et al., "Federated Unlearning: How to Efficiently Erase a Client in FL?":
    `w ← Π(w + lr·∇L_leavers(w))`, where Π projects on the ball.

    Their code is `ascent(radius=0.58, distance=2.2, epochs=5)`: it divides the squared distance to
    a random model by 3, and stops by the distance from the leaver's last model. That threshold
    suits one network, so by default we stop by the loss, in a third of the distance. Leavers
    that missed the last round train once more, to have a last model.

    Args:
        lr: The learning rate, with momentum 0.9.
        clip: The largest norm of a gradient.
        radius: The ball's radius, as a share of the mean distance to a random model.
        stop: Stop once a batch's loss is this multiple of an untrained model's.
        steps: The most steps, of 128 examples each.
        distance: Stop at this squared distance from the leavers' last model, and not by the loss.
        epochs: The most passes over the leavers' examples, in place of the most steps.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(ascent(lr=0.1)))
        C1's loss: 1.11 -> 1.26 (retrained: 2.06)
    """
    if not all(x is None or x > 0 for x in (lr, clip, radius, stop, steps, distance, epochs)):
        raise InputError("lr, clip, radius, stop, steps, distance and epochs must be above 0.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        model = request.model
        leavers = request.leaving_examples()
        start, size = state.params, int(leavers.sizes.sum())
        last = next(request.residuals_from(max(request.history.stop - 1, 0)), None)
        if last is not None and last.effect is not None:
            start = trees.add_scaled(start, -1.0, last.effect)
        keys = jax.random.split(request.key, _NUM_RANDOM_MODELS)
        bits = jax.random.key_data(request.key)
        random, untrained = _scales(model, start, request.training.initial, leavers, keys)
        most = steps if epochs is None else epochs * schedule.num_batches(size, _BATCH_SIZE)
        limits = Limits(lr, clip, radius * float(random), stop * float(untrained), most)
        theirs = start
        if distance is not None:
            limits = limits._replace(stop_loss=math.inf, stop_distance=distance)
            theirs = _last_model(state, request, last)
        params, done = ascend(model, start, state.stats, leavers, bits, limits, theirs)
        gradients = examples_in(int(done), size, _BATCH_SIZE)
        info = {"steps": int(done), "example_gradients": gradients, "messages": 2.0}
        return state._replace(params=params), info

    return Method(remove, history="last", needs_leavers=True)


def _last_model(state: ServerState, request: Request, last: Residual | None) -> PyTree:
    """The mean of the leavers' local models in the last round, or in one of their own."""
    if last is None or last.effect is None or request.forget_set.sources is not None:
        assert request.leavers is not None
        own = request.leavers.train(state, request.leavers.indices, updates=False)
        start, totals = state.params, own.totals
    else:
        (stored,) = request.history.read([last.record.round])
        start = stored.params
        totals = aggregation.subtract(stored.totals, last.record.totals)
    return trees.add_scaled(start, 1.0, aggregation.aggregate(totals, ()))


@jax.jit
def ascend(
    model: Model,
    start: PyTree,
    stats: PyTree,
    leavers: Clients,
    bits: jax.Array,
    limits: Limits,
    theirs: PyTree,
) -> tuple[PyTree, PyTree]:
    """Runs the projected gradient ascent of `ascent`.

    Args:
        model: The model.
        start: The parameters at the centre of the ball.
        stats: The model's running statistics, or `None`.
        leavers: The leavers' packed examples.
        bits: `[2]` random bits, which key the batches.
        limits: The learning rate, the ball, and when to stop.
        theirs: The leavers' last model, from which `limits.stop_distance` counts.

    Returns:
        The parameters after the ascent, and the number of steps.
    """
    tx = optax.chain(optax.clip_by_global_norm(limits.clip), optax.sgd(-limits.lr, momentum=0.9))

    def step(carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        index, params, opt_state, _ = carry
        loss, grads = jax.value_and_grad(_loss, 1)(model, params, stats, leavers, bits, index)
        updates, opt_state = tx.update(grads, opt_state)
        away = optax.tree.sub(optax.apply_updates(params, updates), start)
        moved = optax.apply_updates(
            start, optax.projections.projection_l2_ball(away, limits.radius)
        )
        going = loss < limits.stop_loss
        near = optax.tree.norm(optax.tree.sub(moved, theirs), squared=True) <= limits.stop_distance
        return index + 1, trees.select(going, moved, params), opt_state, going & near

    done, params, _, _ = jax.lax.while_loop(
        lambda carry: carry[3] & (carry[0] < limits.steps), step, (0, start, tx.init(start), True)
    )
    return params, done


@jax.jit
def _scales(
    model: Model, start: PyTree, initial: ServerState, leavers: Clients, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean distance to a random model, and the leavers' loss before any training."""
    distances = jax.lax.map(
        lambda k: optax.tree.norm(optax.tree.sub(model.init_fn(k), start)), keys
    )
    bits = jax.random.key_data(keys[0])
    return distances.mean(), _loss(model, initial.params, initial.stats, leavers, bits, 0)


def _loss(
    model: Model, params: PyTree, stats: PyTree, leavers: Clients, bits: jax.Array, step: PyTree
) -> jax.Array:
    """The mean loss on one batch of the leavers' pooled examples."""
    rows, mask = schedule.batch_positions(bits, leavers.sizes.sum(), step, _BATCH_SIZE)
    inputs, labels = leavers.take(rows)
    return jnp.mean(model.loss_fn(model.bind(stats)(params, inputs), labels), where=mask)


@factory
def fedosd(rounds: int = 10, lr: float = 1.0, recovery_rounds: int = 10) -> Method:
    """The leavers descend `−log(1 − p/2)`, in a direction orthogonal to the others' updates.

    Pan et al., "Federated Unlearning with Gradient Descent and Conflict Mitigation":
    `w ← w + lr·‖Δ‖·PΔ / ‖PΔ‖`, where Δ is the leavers' update under that loss, and P projects off
    the span of the retained clients' updates.

    We take `p` as `exp(−loss)`: the probability of the true class, and a likelihood for regression.
    Their post-training is ordinary rounds under the `fedosd` guard, which stays for later rounds.
    They unlearn and post-train for 100 rounds each, and cut singular values at an absolute 1e-6,
    where our cut is relative.

    Args:
        rounds: Rounds of unlearning, in each of which a cohort of retained clients trains too.
        lr: Scales each round's step.
        recovery_rounds: Rounds of post-training.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(fedosd(3, recovery_rounds=0)))
        C1's loss: 1.11 -> 1.44 (retrained: 2.06)
    """
    if rounds < 1 or not 0 < lr < float("inf"):
        raise InputError("rounds must be at least 1, and lr above 0.")
    recovering.require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers, retained = request.leavers, request.retained
        assert leavers is not None
        # As a `Partial`, the loss takes any fitted scale as an argument of the compiled round.
        loss_fn = jax.tree_util.Partial(_unlearning_loss, as_partial(request.model.loss_fn))
        key = jax.random.key_data(request.key).tolist()
        for index in range(rounds):
            now = state._replace(seed=sampling.seed_of(request.key, index))
            own = leavers.train(now, leavers.indices, loss_fn=loss_fn)
            if not len(own.cohort):
                break
            cohort = retained.indices[hashing.permutation(len(retained.indices), *key, index)]
            others = retained.train(now, cohort[: request.training.clients_per_round])
            step = orthogonal_step(records.as_matrix(own).mean(0), records.as_matrix(others))
            state = state._replace(
                params=trees.add_scaled(state.params, lr, trees.unravel(step, state.params))
            )
        anchor = {0: (Anchor(request.state.params), None)}
        is_plain = retained.federation.recipe.is_plain
        guards = Guards(request.model, state.params, anchor) if is_plain else None
        state = recovering.recover(state, request, recovery_rounds, guards)
        return state, {"rounds": request.retained.rounds}

    return Method(remove, guard="fedosd", needs_leavers=True)


def _unlearning_loss(loss_fn: _LossFn, outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """A loss that falls as the model's rises, and is bounded below."""
    return -jnp.log1p(-jnp.exp(-loss_fn(outputs, labels)) / 2)


def orthogonal_step(update: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Projects an update off the span of other updates, and restores its norm.

    Args:
        update: `[size]`. If it lies in the span, the result is zero.
        others: `[n, size]`.

    Examples:
        >>> orthogonal_step(np.array([3.0, 4.0]), np.array([[1e-9, 0.0]])).round(6).tolist()
        [0.0, 5.0]
    """
    others = others.astype(np.float64)
    norm = np.linalg.norm(update)
    others /= np.maximum(np.linalg.norm(others, axis=1, keepdims=True), np.finfo(float).tiny)
    inverse = np.linalg.pinv(others @ others.T, _RANK_TOLERANCE**2, hermitian=True)
    rest = update - inverse @ (others @ update) @ others
    left = np.linalg.norm(rest)
    return (rest * (norm / left if left > _RANK_TOLERANCE * norm else 0)).astype(update.dtype)
