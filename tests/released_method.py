"""A removal method from outside the package: `--method=examples.own_method:subtract_all`."""

import optax

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning import Method, Request


def subtract_all() -> Method:
    """Subtracts all that the leavers ever added to the model, whatever that does to the others."""

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        params, num_rounds = state.params, 0
        for residual in request.residuals:  # One round at a time, from disk.
            if residual.effect is not None:
                params = optax.tree.sub(params, residual.effect)
                num_rounds += 1
        return state._replace(params=params), {"rounds_with_leavers": num_rounds}

    return Method(remove, history="joined")
