"""The steps that every approximate removal shares, around the method's own."""

from typing import NamedTuple

import jax
import optax

from fedjax_unlearn import trees
from fedjax_unlearn.federated import ServerState, statistics
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import rows, sampling, transforms
from fedjax_unlearn.unlearning.guards import Guard
from fedjax_unlearn.unlearning.protocol import Method, Request

_ROWS_FOR_STATS = 2**16


class Removal(NamedTuple):
    """The state after a removal, the change of the parameters before any noise, and the info."""

    state: ServerState
    change: PyTree
    info: dict[str, float]


def remove(
    method: Method,
    state: ServerState,
    request: Request,
    *,
    guard: Guard,
    noise_scale: float,
    noise_key: jax.Array,
) -> Removal:
    """Applies a method, keeps its correction off earlier guards, and cleans up after it.

    Args:
        method: What moves the parameters.
        state: The trained state.
        request: What the method may use.
        guard: The guard of earlier removals, which this correction must not undo.
        noise_scale: The standard deviation of the noise, which is added last.
        noise_key: Draws the noise.
    """
    model, retained, initial = request.model, request.retained.clients, request.training.initial
    moved, info = method.remove_fn(state, request)
    params = moved.params
    if guard.rank and not method.rebuilds:
        params = trees.add_scaled(state.params, 1.0, guard.project(_minus(params, state.params)))
    if method.resets_rows:
        params = rows.reset_unused_rows(model, params, initial.params, retained)
    change = _minus(params, state.params)
    if noise_scale:
        tx = transforms.noise(noise_scale, noise_key)
        params, _ = jax.jit(tx.update)(params, tx.init(params))

    new = state._replace(params=params)
    if not method.keeps_state:
        # Momentum would put the leavers back, and the statistics are partly theirs.
        new = new._replace(opt_state=initial.opt_state)
        if model.init_stats_fn is not None:
            stats = statistics.estimate_stats(
                model,
                params,
                initial.stats,
                sampling.sample_clients(retained, _ROWS_FOR_STATS),
                request.training.batch_size,
            )
            new = new._replace(stats=stats)
    return Removal(new, change, info)


@jax.jit
def _minus(new: PyTree, old: PyTree) -> PyTree:
    return optax.tree.sub(trees.widen(new), trees.widen(old))
