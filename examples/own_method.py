"""A removal method from outside the package: `--method=examples.own_method:subtract_all`."""

import optax

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning import Method, Request


def subtract_all(share: float = 1.0) -> Method:
    """Subtracts all that the leavers ever added to the model, whatever that does to the others.

    Args:
        share: The part of the residuals that it subtracts. The flag is `--subtract_all_share`.
    """

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        params, num_rounds = state.params, 0
        for residual in request.residuals:  # One round at a time.
            if residual.effect is not None:
                params = optax.tree.add_scale(params, -share, residual.effect)
                num_rounds += 1
        return state._replace(params=params), {"rounds_with_leavers": num_rounds}

    return Method(remove, history="joined")
