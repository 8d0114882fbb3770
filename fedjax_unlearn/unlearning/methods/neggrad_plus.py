"""NegGrad+: descends the retained examples' loss while it ascends the leavers'."""

import math

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, schedule
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.methods import recovery
from fedjax_unlearn.unlearning.protocol import Method, Request, factory
from fedjax_unlearn.unlearning.sampling import Batch


@factory
def neggrad_plus(
    alpha: float = 0.95,
    lr: float = 0.01,
    epochs: float = 10.0,
    batch_size: int = 32,
    l2: float = 0.1,
    recovery_rounds: int = 0,
) -> Method:
    """Takes SGD steps on a retained batch and, with the sign reversed, on one of the leavers'.

    Kurmanji et al., "Towards Unbounded Machine Unlearning". The loss of a step is
    `α·(L_retained + λ/2·‖w − w₀‖²) − (1 − α)·L_leavers`, where `w₀` is the model before the request
    and the leavers' batches are cycled. It is no federated method: it pools all the examples, as if
    the server had them. The ascent is unbounded, so too low an α diverges. We run the model
    without dropout.

    Args:
        alpha: α, the weight of the retained examples' loss.
        lr: The learning rate.
        epochs: Passes over the retained examples; may be a fraction.
        batch_size: Examples in each of a step's two batches.
        l2: λ, the pull towards the model before the request.
        recovery_rounds: Rounds of the retained clients that follow; none as published.

    Examples:
        >>> neggrad_plus(alpha=0.9999, epochs=5).needs_leavers
        True
    """
    if not (0 <= alpha <= 1 and 0 <= l2 < math.inf):
        raise InputError("alpha must be from 0 to 1, and l2 0 or more.")
    if not all(0 < value < math.inf for value in (lr, epochs, batch_size)):
        raise InputError("lr, epochs and batch_size must be above 0.")
    recovery.require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        groups = request.retained.clients, request.leaving_examples()
        steps = math.ceil(epochs * schedule.num_batches(int(groups[0].sizes.sum()), batch_size))
        retained, leaving = (sampling.batches(one, batch_size, request.key) for one in groups)
        params, gradients = state.params, 0
        for _ in range(steps):
            pair = next(retained), next(leaving)
            params = _step(request.model, state.stats, state.params, (alpha, lr, l2), params, pair)
            gradients += sum(int(batch.mask.sum()) for batch in pair)
        if not trees.is_finite(params):
            raise InputError(
                "`method=neggrad_plus` diverged, and its model was not kept. Raise "
                "`neggrad_plus_alpha`, or lower `neggrad_plus_lr` or `neggrad_plus_epochs`.",
                about=["method"],
            )
        state = recovery.recover(state._replace(params=params), request, recovery_rounds)
        return state, {"steps": steps, "example_gradients": gradients}

    return Method(remove, needs_leavers=True)


@jax.jit
def _step(
    model: Model,
    stats: PyTree,
    start: PyTree,
    settings: tuple[float, float, float],
    params: PyTree,
    pair: tuple[Batch, Batch],
) -> PyTree:
    alpha, lr, l2 = settings

    def loss(params: PyTree) -> jax.Array:
        retained, leaving = (
            jnp.mean(model.loss_fn(model.bind(stats)(params, inputs), labels), where=mask)
            for inputs, labels, mask in pair
        )
        pull = optax.tree.norm(optax.tree.sub(params, start), squared=True)
        return alpha * (retained + l2 / 2 * pull) - (1 - alpha) * leaving

    return trees.add_scaled(params, -lr, jax.grad(loss)(params))
