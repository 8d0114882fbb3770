"""FedProx's proximal term as a client transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class ProximalState(NamedTuple):
    """The parameters with which the optimizer started."""

    anchor: optax.Params


def proximal(strength: float) -> optax.GradientTransformationExtraArgs:
    """Pulls a client towards the model that it started the round with.

    Adds the gradient of `strength / 2 * ‖params - anchor‖²` (Li et al., "Federated Optimization
    in Heterogeneous Networks"). It goes first in the client optimizer's chain.

    Examples:
        >>> client_optimizer = optax.chain(proximal(0.01), optax.sgd(0.1))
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
