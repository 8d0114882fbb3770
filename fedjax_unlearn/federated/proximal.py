"""FedProx's proximal term as a client transform."""

from typing import NamedTuple

import optax


class ProximalState(NamedTuple):
    """The parameters with which the optimizer started."""

    anchor: optax.Params


def proximal(strength: float) -> optax.GradientTransformation:
    """Pulls a client towards the model that it started the round with.

    Adds the gradient of `strength / 2 * ‖params - anchor‖²` (Li et al., "Federated Optimization
    in Heterogeneous Networks"). It goes first in the client optimizer's chain.

    Examples:
        >>> client_optimizer = optax.chain(proximal(0.01), optax.sgd(0.1))
    """

    def update(
        grads: optax.Updates, state: ProximalState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, ProximalState]:
        if params is None:
            raise ValueError("proximal needs the parameters: call update(grads, state, params).")
        return optax.tree.add_scale(grads, strength, optax.tree.sub(params, state.anchor)), state

    return optax.GradientTransformation(ProximalState, update)
