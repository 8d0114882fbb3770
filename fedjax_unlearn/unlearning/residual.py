"""The `residual` method: all that the leavers added, less what the retained clients need."""

import functools

import jax
import numpy as np
import optax

from fedjax_unlearn import hashing, ogd, trees
from fedjax_unlearn.federated import Clients, Model, ServerState, schedule
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning.protocol import Method, Request

_RIDGE = 1e-4


def residual(steps: int = 40, settle_steps: int = 10, examples: int = 200) -> Method:
    """Subtracts the sum S of all rounds' residuals, as far as the retained clients can spare it.

    From `d = 0` it visits retained clients in turn: `d ← P(d + S / steps)`, and then `d ← P(d)`
    while it settles. P projects off the margin gradients of that client's examples, taken at
    `w − d/2`. The result is `w − d`. Each visit projects the whole of `d` again; projecting each
    slice once wrecks the model on non-IID clients. Only parameter-sized vectors travel.

    Args:
        steps: Visits that each add a slice of S.
        settle_steps: Further visits that only project.
        examples: The most examples of a client that one visit protects.
    """
    if steps < 1 or settle_steps < 0 or examples < 1:
        raise ValueError("steps and examples must be at least 1, and settle_steps 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        total = optax.tree.zeros_like(trees.widen(state.params))
        for one in request.residuals:
            if one.effect is not None:
                total = optax.tree.add(total, one.effect)

        sizes = np.asarray(request.retained.clients.sizes)
        key = jax.random.key_data(request.key).tolist()
        order = np.flatnonzero(sizes)[hashing.permutation(np.count_nonzero(sizes), *key)]
        visits = np.resize(order, steps + settle_steps)
        width = min(examples, 1 << int(sizes.max() - 1).bit_length())
        change = optax.tree.zeros_like(total)
        for visit, client in enumerate(visits):
            share = 1 / steps if visit < steps else 0.0
            words = np.array([key[0], visit], np.uint32)
            change = _visit(
                request.model,
                width,
                state,
                request.retained.clients,
                client,
                words,
                change,
                total,
                share,
            )
        params = optax.apply_updates(state.params, optax.tree.scale(-1, change))
        info = {"example_gradients": int(np.minimum(sizes[visits], width).sum())}
        return state._replace(params=params), info

    return Method(remove, guard="ogd", history="joined", resets_rows=True)


@functools.partial(jax.jit, static_argnames=("model", "width"))
def _visit(
    model: Model,
    width: int,
    state: ServerState,
    clients: Clients,
    client: jax.Array,
    words: jax.Array,
    change: PyTree,
    total: PyTree,
    share: float,
) -> PyTree:
    """Adds a share of the total to the change, and projects it off one client's gradients."""
    positions, mask = schedule.batch_positions(words, clients.sizes[client], 0, width)
    inputs, labels = clients.take(clients.offsets[client] + positions)
    change = optax.tree.add_scale(change, share, total)
    midway = optax.apply_updates(state.params, optax.tree.scale(-0.5, change))
    return ogd.project_off(
        model.bind(state.stats), midway, inputs, labels, change, ridge=_RIDGE, mask=mask
    )
