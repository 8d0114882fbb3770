"""FedRecovery (Zhang et al., 2023), and He's variant of it."""

from collections.abc import Iterable

from fedjax_unlearn import ogd
from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.forget_set import Leavers, split
from fedjax_unlearn.unlearning.protocol import Method, factory, obstacle
from fedjax_unlearn.unlearning.replay import Residual
from fedjax_unlearn.unlearning.request import Request

_NUM_SPARED = 200


@factory
def fedrecovery(scale: float = 1.0, project: bool = False) -> Method:
    """Subtracts a weighted mean of the rounds' residuals.

    Zhang et al., "FedRecovery: Differentially Private Machine Unlearning for Federated Learning
    Frameworks": `w ← w − K · Σ_t p_t δ_t`, with `p_t = ‖A_t‖² / Σ_s ‖A_s‖²`. The weights sum to
    one, so as published it removes about one round's worth of the leavers. K and the projection are
    from He, "The Study of Orthogonal Gradient Descent in Unlearning Algorithms". The paper's noise
    is an option of `forget`.

    Args:
        scale: K, the number of forgetting rounds; 1 as published.
        project: Project the correction off gradients of retained examples, as He does.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(fedrecovery(scale=5)))
        C1's loss: 1.11 -> 1.91 (retrained: 2.06)
    """
    if not 0 <= scale < float("inf"):
        raise InputError(f"scale is {scale}; it must be 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        params = state.params
        residual = _weighted(request.residuals, params, scale)
        updates = trees.add_scaled(trees.zeros(params), -1.0, residual)
        num_spared = 0
        if project:
            inputs, labels = sampling.sample_examples(
                request.retained.clients, _NUM_SPARED, request.key
            )
            tx = ogd.project_examples(request.model.bind(state.stats), capacity=_NUM_SPARED)
            spared = ogd.protect_examples(tx.init(params), params, inputs, labels)
            updates = tx.update(updates, spared, params)[0]
            num_spared = len(labels)
        params = trees.add_scaled(params, 1.0, updates)
        return state._replace(params=params), {"example_gradients": num_spared}

    return Method(remove, guard="ogd", history="all", asks_nobody=not project)


def fedrecovery_residual(
    federation: Federation, state: ServerState, history: History, leavers: Leavers, scale: float = 1
) -> PyTree:
    """`K · Σ_t p_t δ_t` of `fedrecovery`, a tree like the parameters, as `correction` takes it.

    Args:
        federation: The federation that trained the model.
        state: The trained state.
        history: The history that came with the state.
        leavers: Who or what goes, as for `forget`.
        scale: K, the number of forgetting rounds.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation, state, history = samples.trained()
        >>> residual = fedrecovery_residual(federation, state, history, ["C1"], scale=5)
        >>> corrected = samples.forget_c1(fedrecovery(scale=5)).state.params
        >>> bool(abs(state.params - residual - corrected).max() < 1e-6)
        True
    """
    request = Request(split(federation, leavers), state, history)
    cause = obstacle(fedrecovery(), request)
    if cause:
        raise InputError(f"FedRecovery's residual {cause}.")
    return _weighted(request.residuals, state.params, scale)


def _weighted(residuals: Iterable[Residual], params: PyTree, scale: float) -> PyTree:
    """The rounds' residuals, each weighed by its share of the squared norm of the aggregates."""
    total, weight = trees.zeros(params), 0.0
    for residual in residuals:
        weight += residual.aggregate_norm**2
        if residual.effect is not None:
            total = trees.add_scaled(total, residual.aggregate_norm**2, residual.effect)
    return trees.add_scaled(trees.zeros(params), scale / (weight or 1), total)
