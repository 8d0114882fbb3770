"""Projected gradient ascent on the leavers' loss."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn import trees
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Clients, Model, ServerState, schedule
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning.protocol import Method, Request, factory

_BATCH_SIZE = 128
_NUM_RANDOM_MODELS = 10


class Limits(NamedTuple):
    """The settings of `ascend`: the rate, the clipping norm, the ball, and when to stop."""

    lr: float
    clip: float
    radius: float
    stop_loss: float
    steps: int


@factory
def ascent(
    lr: float = 0.01,
    clip: float = 5.0,
    radius: float = 0.3333333,
    stop: float = 1.0,
    steps: int = 200,
) -> Method:
    """Ascends the leavers' loss, inside a ball around the retained clients' last mean model.

    Halimi et al., "Federated Unlearning: How to Efficiently Erase a Client in FL?":
    `w ← Π(w + lr·∇L_leavers(w))`, where Π projects on the ball. Their code divides the squared
    distance by 3, which is `radius=0.58`. It stops by the distance from the leaver's last model,
    which a history does not keep; we stop by the loss.

    Args:
        lr: The learning rate, with momentum 0.9.
        clip: The largest norm of a gradient.
        radius: The ball's radius, as a share of the mean distance to a random model.
        stop: Stop once a batch's loss is this multiple of an untrained model's.
        steps: The most steps.

    Examples:
        >>> ascent(radius=0.58).settings["ascent_radius"]
        0.58
    """
    if not min(lr, clip, radius, stop, steps) > 0:
        raise InputError("lr, clip, radius, stop and steps must be above 0.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        model, leavers = request.model, request.leaving_examples()
        start = state.params
        for last in collections.deque(request.residuals, maxlen=1):
            if last.effect is not None:
                start = trees.add_scaled(start, -1.0, last.effect)
        keys = jax.random.split(request.key, _NUM_RANDOM_MODELS)
        bits = jax.random.key_data(request.key)
        distance, untrained = _scales(model, start, request.training.initial, leavers, keys)
        limits = Limits(lr, clip, radius * float(distance), stop * float(untrained), steps)
        params, done = ascend(model, start, state.stats, leavers, bits, limits)
        gradients = int(done) * min(_BATCH_SIZE, int(leavers.sizes.sum()))
        info = {"steps": int(done), "example_gradients": gradients, "messages": 2.0}
        return state._replace(params=params), info

    return Method(remove, history="last", needs_leavers=True)


@jax.jit
def ascend(
    model: Model, start: PyTree, stats: PyTree, leavers: Clients, bits: jax.Array, limits: Limits
) -> tuple[PyTree, PyTree]:
    """The parameters after the ascent, and the number of gradients that it took."""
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
        return index + 1, trees.select(going, moved, params), opt_state, going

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
