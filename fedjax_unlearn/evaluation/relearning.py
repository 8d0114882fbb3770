"""How fast a few steps on half of the leavers' examples bring the other half back."""

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.evaluation.scoreboard import Trained
from fedjax_unlearn.federated import Model
from fedjax_unlearn.federated.model import evaluate

STEPS, RATE = 5, 3e-3
_MOST_EXAMPLES, _BATCH = 64, 8
_ADAM = optax.adam(RATE)


def relearning(trained: Trained, inputs: PyTree, labels: np.ndarray) -> list[float] | None:
    """The loss on every second example, before and after each step of Adam on the others.

    What a removal has only hidden comes back sooner than it does in a retrained model.

    Args:
        trained: The federation and the state to test.
        inputs: The leavers' inputs, with `[n, ...]` leaves.
        labels: The leavers' labels. With fewer than two examples, the result is `None`.
    """
    if len(labels) < 2:
        return None
    (federation, state) = trained
    rows = np.arange(len(labels) // 2)
    pairs = 2 * rows[:: -(-len(rows) // _MOST_EXAMPLES)]
    model = federation.model
    params = state.params
    unseen = trees.nth((inputs, labels), pairs + 1)
    opt_state = _ADAM.init(params)
    size = min(_BATCH, len(pairs))
    losses = []
    for step in range(STEPS + 1):
        losses.append(float(evaluate(model, params, state.stats, *unseen)[1].mean()))
        if step < STEPS:
            batch = trees.nth((inputs, labels), pairs.take(step * size + rows[:size], mode="wrap"))
            params, opt_state = _step(model, params, state.stats, opt_state, *batch)
    return losses


@jax.jit
def _step(
    model: Model, params: PyTree, stats: PyTree, opt_state: PyTree, inputs: PyTree, labels: PyTree
) -> tuple[PyTree, PyTree]:
    grads = jax.grad(lambda at: model.loss_fn(model.bind(stats)(at, inputs), labels).mean())(params)
    updates, opt_state = _ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state
