"""NegGrad+, GradDiff, NPO and SimNPO: descent on the retained loss plus a loss for forgetting.

These are centralised methods. They pool all the examples, as if the server had them, and each step
takes one batch of retained examples and one of the leavers'.

The last three minimise `γ·F + L_retained`, and differ in the forgetting loss F. They follow Dorna
et al., "OpenUnlearning: Accelerating LLM Unlearning via Unified Benchmarking of Methods and
Metrics": AdamW with a weight decay of 0.01, an epoch of warm-up and then a linear decay. An epoch
is a pass over the leavers' examples. An example that is not a text counts as one token.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, schedule
from fedjax_unlearn.federated.optimizers import over_rounds
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.methods import recovering
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request
from fedjax_unlearn.unlearning.sampling import Batch

# Takes `[n]` summed losses, their numbers of tokens, and a function for the losses at the start.
_ForgetLoss = Callable[..., jax.Array]
_ADAMW = optax.adamw(1.0, weight_decay=0.01)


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
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(neggrad_plus(lr=0.1)))
        C1's loss: 1.11 -> 1.77 (retrained: 2.06)
    """
    if not (0 <= alpha <= 1 and 0 <= l2 < math.inf):
        raise InputError("alpha must be from 0 to 1, and l2 0 or more.")
    if not all(0 < value < math.inf for value in (lr, epochs, batch_size)):
        raise InputError("lr, epochs and batch_size must be above 0.")
    recovering.require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        groups = request.retained.clients, request.leaving_examples()
        steps = math.ceil(epochs * schedule.num_batches(int(groups[0].sizes.sum()), batch_size))
        retained, leaving = (sampling.batches(one, batch_size, request.key) for one in groups)
        params, gradients = state.params, 0
        for _ in range(steps):
            pair = next(retained), next(leaving)
            params = _neggrad_step(
                request.model, state.stats, state.params, (alpha, lr, l2), params, pair
            )
            gradients += sum(int(batch.mask.sum()) for batch in pair)
        if not trees.is_finite(params):
            raise InputError(
                "`method=neggrad_plus` diverged, and its model was not kept. Raise "
                "`neggrad_plus_alpha`, or lower `neggrad_plus_lr` or `neggrad_plus_epochs`.",
                about=["method"],
            )
        state = recovering.recover(state._replace(params=params), request, recovery_rounds)
        return state, {"steps": steps, "example_gradients": gradients}

    return Method(remove, needs_leavers=True)


@jax.jit
def _neggrad_step(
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


@factory
def grad_diff(
    lr: float = 1e-3, epochs: int = 10, batch_size: int = 8, gamma: float = 1.0
) -> Method:
    """Descends the retained examples' loss minus the leavers' loss.

    Maini et al., "TOFU: A Task of Fictitious Unlearning for LLMs": `F = −Σℓ / Σn`, where ℓ is a
    text's summed loss and n its number of tokens. We use OpenUnlearning's optimizer, AdamW with an
    epoch of warm-up and a linear decay, and a default rate that suits adapters.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(grad_diff(lr=0.03)))
        C1's loss: 1.11 -> 2.30 (retrained: 2.06)
    """
    return _descent(_ascent, (), lr, epochs, batch_size, gamma)


@factory
def npo(
    lr: float = 1e-3, epochs: int = 10, batch_size: int = 8, gamma: float = 1.0, beta: float = 0.1
) -> Method:
    """Raises the leavers' loss, ever more gently as a text becomes less likely than it was.

    Zhang et al., "Negative Preference Optimization: From Catastrophic Collapse to Effective
    Unlearning": `F = −(2/β)·log σ(β(ℓ − ℓ₀))`, for a text's summed loss ℓ now and ℓ₀ at the start.
    We add the retained examples' loss, and optimise as in `grad_diff`.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.
        beta: β. The larger it is, the sooner F lets go of a text.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(npo(lr=0.03)))
        C1's loss: 1.11 -> 2.29 (retrained: 2.06)
    """
    return _descent(_preference, (beta,), lr, epochs, batch_size, gamma)


@factory
def simnpo(
    lr: float = 1e-3,
    epochs: int = 10,
    batch_size: int = 8,
    gamma: float = 0.125,
    beta: float = 4.5,
    delta: float = 0.0,
) -> Method:
    """Like `npo`, with a loss for each token in place of a reference model.

    Fan et al., "Simplicity Prevails: Rethinking Negative Preference Optimization for LLM
    Unlearning": `F = −(2/β)·log σ(β(ℓ/n − δ))`, for a text of n tokens and summed loss ℓ. We add
    the retained examples' loss, and optimise as in `grad_diff`.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.
        beta: β. The larger it is, the sooner F lets go of a text.
        delta: δ, the loss for each token that F pushes a text beyond.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(simnpo(lr=0.03)))
        C1's loss: 1.11 -> 1.55 (retrained: 2.06)
    """
    return _descent(_simple_preference, (beta, delta), lr, epochs, batch_size, gamma)


def _ascent(total: jax.Array, count: jax.Array, start_fn: Callable[[], jax.Array]) -> jax.Array:
    return -total.sum() / jnp.maximum(count.sum(), 1)


def _preference(
    total: jax.Array, count: jax.Array, start_fn: Callable[[], jax.Array], beta: float
) -> jax.Array:
    return _bounded(total - start_fn(), count, beta)


def _simple_preference(
    total: jax.Array, count: jax.Array, start_fn: Callable[[], jax.Array], beta: float, delta: float
) -> jax.Array:
    return _bounded(total / jnp.maximum(count, 1) - delta, count, beta)


def _bounded(rise: jax.Array, count: jax.Array, beta: float) -> jax.Array:
    terms = -2 / beta * jax.nn.log_sigmoid(beta * rise)
    return terms.sum(where=count > 0) / jnp.maximum(jnp.sum(count > 0), 1)


def _descent(
    forget_fn: _ForgetLoss,
    constants: tuple[float, ...],
    lr: float,
    epochs: int,
    batch_size: int,
    gamma: float,
) -> Method:
    if not all(0 < one < math.inf for one in (lr, epochs, batch_size, gamma, *constants[:1])):
        raise InputError("lr, epochs, batch_size, gamma and any beta must be above 0.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        groups = request.retained.clients, request.leaving_examples()
        count = int(groups[1].sizes.sum())
        size = min(batch_size, count)
        epoch = schedule.num_batches(count, size)
        factor_fn = over_rounds("linear", epoch, epochs * epoch)
        retained, leaving = (sampling.batches(one, size, request.key) for one in groups)
        now = (state.params, _ADAMW.init(state.params))
        gradients = 0
        for step in range(epochs * epoch):
            pair = (next(retained), next(leaving))
            settings = (lr * factor_fn(step), gamma, *constants)
            now = _adamw_step(
                forget_fn, request.model, state.params, state.stats, settings, now, pair
            )
            gradients += sum(int(batch.mask.sum()) for batch in pair)
        info: dict[str, float] = {"steps": epochs * epoch, "example_gradients": gradients}
        return state._replace(params=now[0]), info

    return Method(remove, needs_leavers=True)


@functools.partial(jax.jit, static_argnums=0)
def _adamw_step(
    forget_fn: _ForgetLoss,
    model: Model,
    start: PyTree,
    stats: PyTree,
    settings: tuple[float, ...],
    now: tuple[PyTree, optax.OptState],
    pair: tuple[Batch, Batch],
) -> tuple[PyTree, optax.OptState]:
    (rate, gamma, *constants) = settings
    (params, opt_state) = now
    (retained, leaving) = pair

    def summed(params: PyTree, batch: Batch) -> tuple[jax.Array, jax.Array]:
        inputs, labels, mask = batch
        is_text = labels.ndim > 1 and labels.dtype.kind == "i"
        count = mask * ((labels >= 0).sum(1) if is_text else 1)
        return count * model.loss_fn(model.bind(stats)(params, inputs), labels), count

    def loss(params: PyTree) -> jax.Array:
        total, count = summed(params, retained)
        own = forget_fn(*summed(params, leaving), lambda: summed(start, leaving)[0], *constants)
        return gamma * own + total.sum() / jnp.maximum(count.sum(), 1)

    updates, opt_state = _ADAMW.update(jax.grad(loss)(params), opt_state, params)
    return trees.add_scaled(params, rate, updates), opt_state
