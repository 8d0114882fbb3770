"""GradDiff, NPO and SimNPO: descent on `γ·F + L_retained`, for a loss F on the leavers' text.

They follow Dorna et al., "OpenUnlearning: Accelerating LLM Unlearning via Unified Benchmarking of
Methods and Metrics": AdamW with a decay of 0.01, an epoch of warm-up, a linear fall, and one
retained batch beside each of the leavers'. An epoch is a pass over the leavers' examples. They pool
all the examples, as if the server had them. Where an example is no text, it counts as one token.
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
from fedjax_unlearn.federated import Model, ServerState, rates, schedule
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.protocol import Method, Request, factory
from fedjax_unlearn.unlearning.sampling import Batch

# Takes `[n]` summed losses, their numbers of tokens, and a function for the losses at the start.
_ForgetLoss = Callable[..., jax.Array]
_ADAMW = optax.adamw(1.0, weight_decay=0.01)


@factory
def grad_diff(
    lr: float = 1e-3, epochs: int = 10, batch_size: int = 8, gamma: float = 1.0
) -> Method:
    """Maini et al., "TOFU: A Task of Fictitious Unlearning for LLMs": F is minus the token loss.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.

    Examples:
        >>> grad_diff(epochs=5).needs_leavers
        True
    """
    return _descent(_ascent, (), lr, epochs, batch_size, gamma)


@factory
def npo(
    lr: float = 1e-3, epochs: int = 10, batch_size: int = 8, gamma: float = 1.0, beta: float = 0.1
) -> Method:
    """Zhang et al., "Negative Preference Optimization: From Catastrophic Collapse to Effective
    Unlearning": `F = −(2/β)·log σ(β(ℓ − ℓ₀))`, for a text's summed loss now and at the start.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.
        beta: β. The larger it is, the sooner F lets go of a text.

    Examples:
        >>> npo(beta=0.5).settings["npo_beta"]
        0.5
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
    """Fan et al., "Simplicity Prevails: Rethinking Negative Preference Optimization for LLM
    Unlearning": `F = −(2/β)·log σ(β(ℓ/n − δ))`, for a text of n tokens.

    Args:
        lr: The peak learning rate. The default is for adapters; whole models take about 1e-5.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in each of a step's two batches.
        gamma: γ, the weight of F.
        beta: β. The larger it is, the sooner F lets go of a text.
        delta: δ, the loss for each token that F pushes a text beyond.

    Examples:
        >>> simnpo(delta=1).settings["simnpo_delta"]
        1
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
        size = min(batch_size, count := int(groups[1].sizes.sum()))
        epoch = schedule.num_batches(count, size)
        factor_fn = rates.over_rounds("linear", epoch, epochs * epoch)
        retained, leaving = (sampling.batches(one, size, request.key) for one in groups)
        now, gradients = (state.params, _ADAMW.init(state.params)), 0
        for step in range(epochs * epoch):
            pair, settings = (
                (next(retained), next(leaving)),
                (lr * factor_fn(step), gamma, *constants),
            )
            now = _step(forget_fn, request.model, state.params, state.stats, settings, now, pair)
            gradients += sum(int(batch.mask.sum()) for batch in pair)
        info: dict[str, float] = {"steps": epochs * epoch, "example_gradients": gradients}
        return state._replace(params=now[0]), info

    return Method(remove, needs_leavers=True)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    forget_fn: _ForgetLoss,
    model: Model,
    start: PyTree,
    stats: PyTree,
    settings: tuple[float, ...],
    now: tuple[PyTree, optax.OptState],
    pair: tuple[Batch, Batch],
) -> tuple[PyTree, optax.OptState]:
    (rate, gamma, *constants), (params, opt_state), (retained, leaving) = settings, now, pair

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
