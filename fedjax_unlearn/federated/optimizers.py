"""What federated training adds to optax: FedProx, learning rates over rounds, and state handling.

A client's optimizer starts afresh in each round. An OGD basis in it must last, and is too large to
copy for each client, so the server holds the bases apart from the rest of that state.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn import ogd
from fedjax_unlearn._internal.trees import PyTree


class ProximalState(NamedTuple):
    """The parameters with which the optimizer started."""

    anchor: optax.Params


def proximal(strength: float) -> optax.GradientTransformationExtraArgs:
    """Pulls a client towards the model that it started the round with.

    FedProx, from Li et al., "Federated Optimization in Heterogeneous Networks". It adds the
    gradient of `strength / 2 * ‖params - anchor‖²`, and goes first in the client optimizer's chain.

    Args:
        strength: The paper's μ.

    Examples:
        >>> tx = optax.chain(proximal(0.5), optax.sgd(1.0))
        >>> state = tx.init(jnp.zeros(1))
        >>> tx.update(jnp.zeros(1), state, params=jnp.array([4.0]))[0].tolist()
        [-2.0]
    """

    def init(params: optax.Params) -> ProximalState:
        # The copy lets a step donate both the parameters and the state.
        return ProximalState(jax.tree.map(jnp.copy, params))

    def update(
        grads: optax.Updates,
        state: ProximalState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ProximalState]:
        del extra_args
        if params is None:
            raise ValueError("proximal needs the parameters: call update(grads, state, params).")
        return optax.tree.add_scale(grads, strength, optax.tree.sub(params, state.anchor)), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.cache
def over_rounds(shape: str, warmup: int, horizon: int) -> optax.Schedule:
    """A schedule of factors for a learning rate, with a linear warm-up to 1.

    Args:
        shape: After the warm-up: `constant`, or a `cosine` or `linear` decay.
        warmup: The rounds of warm-up.
        horizon: The round at which a decay reaches 0.

    Examples:
        >>> [float(over_rounds("linear", 2, 4)(round)) for round in range(6)]
        [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    rest = max(horizon - warmup, 1)
    after = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
        "linear": optax.linear_schedule(1.0, 0.0, rest),
    }[shape]
    if warmup <= 1:
        return lambda round: after(jnp.maximum(round - warmup, 0))
    # It starts above 0, since a whole round at 0 would be wasted.
    rise = optax.linear_schedule(1 / warmup, 1.0, warmup - 1)
    return optax.join_schedules([rise, after], [warmup])


def round_factor(decay: float, schedule: optax.Schedule | None) -> Callable[[Any], Any]:
    """A function that gives the factor of a round's local steps.

    Args:
        decay: Multiplies the factor in each round.
        schedule: `round -> factor`, applied on top of the decay.
    """

    def factor(round: Any) -> Any:
        decayed = 1.0 if decay == 1 else decay ** round.astype(jnp.float32)
        return decayed if schedule is None else decayed * schedule(round)

    return factor


def only_bases(opt_state: optax.OptState) -> list[PyTree]:
    """The OGD bases in an optimizer's state, in order.

    Args:
        opt_state: An optimizer's state.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=ogd.is_basis)
    return [node for node in nodes if ogd.is_basis(node)]


def without_bases(opt_state: optax.OptState) -> list[jax.Array]:
    """The leaves of an optimizer's state that belong to no OGD basis, in order.

    Args:
        opt_state: An optimizer's state.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=ogd.is_basis)
    return [node for node in nodes if not ogd.is_basis(node)]


def with_bases(like: optax.OptState, rest: list[jax.Array], bases: list[PyTree]) -> optax.OptState:
    """Puts an optimizer's state together again.

    Args:
        like: A state of the same structure.
        rest: From `without_bases`.
        bases: From `only_bases`.
    """
    others, found = iter(rest), iter(bases)
    return jax.tree.map(
        lambda node: next(found if ogd.is_basis(node) else others), like, is_leaf=ogd.is_basis
    )


def reset(opt_state: optax.OptState, fresh: optax.OptState) -> optax.OptState:
    """Resets an optimizer's state, but keeps schedules' step counts and OGD bases.

    Those two owe nothing to past updates, so they hold nothing of a leaver.

    Args:
        opt_state: An optimizer's state.
        fresh: The optimizer's initial state.
    """

    def stays(node: PyTree) -> bool:
        return ogd.is_basis(node) or is_step_count(node)

    return jax.tree.map(
        lambda old, new: old if stays(old) else new, opt_state, fresh, is_leaf=stays
    )


def is_step_count(node: PyTree) -> bool:
    """Whether a node is a schedule's step count.

    Args:
        node: A node of an optimizer's state.
    """
    return isinstance(node, optax.ScaleByScheduleState)


def check_client_optimizer(opt_state: optax.OptState) -> None:
    """Warns of a schedule that would never get past a client's first steps.

    Args:
        opt_state: The client optimizer's initial state.
    """

    def has_schedule(node: PyTree) -> bool:
        injected = getattr(node, "hyperparams_states", None)
        return isinstance(node, optax.ScaleByScheduleState) or bool(injected)

    if any(map(has_schedule, jax.tree.leaves(opt_state, is_leaf=has_schedule))):
        warnings.warn(
            "client_optimizer has a schedule, which counts a client's local steps and starts again "
            "in each round. For a schedule over rounds, pass client_lr_schedule.",
            stacklevel=3,
        )
