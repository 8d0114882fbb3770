"""FedRecovery (Zhang et al., 2023), and He's variant of it."""

from collections.abc import Iterable

import jax
import optax

from fedjax_unlearn import ogd, trees
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import sampling, transforms
from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.protocol import Method, Request

_NUM_SPARED = 200


def fedrecovery(scale: float = 1.0, project: bool = False) -> Method:
    """Subtracts a weighted mean of the rounds' residuals.

    `w ← w − K · Σ_t p_t δ_t`, with `p_t = ‖A_t‖² / Σ_s ‖A_s‖²`. The weights sum to one, so as
    published it removes about one round's worth of the leavers.

    Args:
        scale: K, the number of forgetting rounds; 1 as published.
        project: Project the correction off gradients of retained examples, as He does.
    """
    if not 0 <= scale < float("inf"):
        raise ValueError(f"scale is {scale}; it must be 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        params = state.params
        residual = weighted_residual(request.residuals, params, scale)
        tx, num_spared = transforms.correction(residual), 0
        if project:
            apply_fn = request.model.bind(state.stats)
            tx = optax.chain(tx, ogd.project_examples(apply_fn, capacity=_NUM_SPARED))
        tx_state = tx.init(params)
        if project:
            inputs, labels = sampling.sample_examples(
                request.retained.clients, _NUM_SPARED, request.key
            )
            tx_state = ogd.protect_examples(tx_state, params, inputs, labels)
            num_spared = len(labels)
        updates, _ = jax.jit(tx.update)(trees.zeros(params), tx_state, params)
        params = trees.add_scaled(params, 1.0, updates)
        return state._replace(params=params), {"example_gradients": num_spared}

    return Method(remove, guard="ogd", history="all")


def weighted_residual(residuals: Iterable[Residual], params: PyTree, scale: float) -> PyTree:
    """The rounds' residuals, each weighed by its share of the squared norm of the aggregates."""
    total, weight = trees.zeros(params), 0.0
    for residual in residuals:
        weight += residual.aggregate_norm**2
        if residual.effect is not None:
            total = trees.add_scaled(total, residual.aggregate_norm**2, residual.effect)
    return trees.add_scaled(trees.zeros(params), scale / (weight or 1), total)
