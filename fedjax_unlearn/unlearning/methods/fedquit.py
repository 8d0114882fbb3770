"""FedQUIT: the leavers distil a teacher that is the model itself, without the true class."""

import itertools
import math

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, schedule
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.methods import recovery
from fedjax_unlearn.unlearning.protocol import Method, Request, factory
from fedjax_unlearn.unlearning.sampling import Batch


@factory
def fedquit(
    lr: float = 1e-4, epochs: int = 1, batch_size: int = 32, recovery_rounds: int = recovery.ROUNDS
) -> Method:
    """Distils a teacher that gives the true class its least logit, on the leavers' examples.

    Mora et al., "FedQUIT: On-Device Federated Unlearning via a Quasi-Competent Virtual Teacher".
    With `z` the logits of the model before the request and `z_y ← min_c z_c`, Adam minimises
    `KL(softmax(z) ‖ softmax(f(x; w)))`. Rounds of the retained clients follow. We pool several
    leavers' examples, and run the model without dropout. It needs classes.

    Args:
        lr: Adam's learning rate.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in a step.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> fedquit(lr=1e-3).settings["fedquit_lr"]
        0.001
    """
    if not 0 < lr < math.inf or min(epochs, batch_size) < 1:
        raise InputError("lr must be above 0, and epochs and batch_size at least 1.")
    recovery.require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers, teacher = request.leaving_examples(), state.params
        if not tasks.task_of(request.retained.clients.labels).has_classes:
            raise InputError(
                "`method=fedquit` needs classes, and this is regression. Use another method.",
                about=["method"],
            )
        size = int(leavers.sizes.sum())
        steps = epochs * schedule.num_batches(size, batch_size)
        carry = teacher, optax.adam(lr).init(teacher)
        for batch in itertools.islice(sampling.batches(leavers, batch_size, request.key), steps):
            carry = _step(request.model, state.stats, teacher, lr, carry, batch)
        state = recovery.recover(state._replace(params=carry[0]), request, recovery_rounds)
        return state, {"example_gradients": epochs * size, "messages": 2}

    return Method(remove, needs_leavers=True, takes_text=False)


@jax.jit
def _step(
    model: Model, stats: PyTree, teacher: PyTree, lr: float, carry: PyTree, batch: Batch
) -> tuple[PyTree, optax.OptState]:
    (params, opt_state), apply_fn = carry, model.bind(stats)
    logits = apply_fn(teacher, batch.inputs)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            "`method=fedquit` needs one logit a class for each example, and the model gives "
            f"outputs of shape {list(logits.shape)}. Use another method.",
            about=["method"],
        )
    is_true = jax.nn.one_hot(batch.labels, logits.shape[1], dtype=bool)
    targets = jax.nn.softmax(jnp.where(is_true, logits.min(1, keepdims=True), logits))

    def loss(params: PyTree) -> jax.Array:
        # The cross-entropy is the KL divergence plus the teacher's entropy, which is constant.
        losses = optax.softmax_cross_entropy(apply_fn(params, batch.inputs), targets)
        return jnp.mean(losses, where=batch.mask)

    updates, opt_state = optax.adam(lr).update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state
