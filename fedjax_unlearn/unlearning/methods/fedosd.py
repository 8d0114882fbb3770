"""FedOSD: the leavers unlearn, orthogonally to the retained clients' updates."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.protocol import Method, Request, factory

LossFn = Callable[[jax.Array, jax.Array], jax.Array]

# Updates are float32, so a singular value below this share of the largest is rounding.
_RANK_TOLERANCE = 1e-6


@factory
def fedosd(rounds: int = 10, lr: float = 1.0) -> Method:
    """The leavers descend `−log(1 − p/2)`, in a direction orthogonal to the others' updates.

    Pan et al., "Federated Unlearning with Gradient Descent and Conflict Mitigation". We take `p` as
    `exp(−loss)`: the probability of the true class, and a likelihood for regression. Their
    post-training is ordinary rounds under the `fedosd` guard. They unlearn for 100 rounds, and cut
    singular values at an absolute 1e-6, where our cut is relative.

    Args:
        rounds: Rounds of unlearning, in each of which a cohort of retained clients trains too.
        lr: Scales each round's step.

    Examples:
        >>> fedosd(rounds=3).guard
        'fedosd'
    """
    if rounds < 1 or not 0 < lr < float("inf"):
        raise InputError("rounds must be at least 1, and lr above 0.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers, retained = request.leavers, request.retained
        assert leavers is not None
        loss_fn, key = (
            unlearning_loss(request.model.loss_fn),
            jax.random.key_data(request.key).tolist(),
        )
        for index in range(rounds):
            now = state._replace(seed=sampling.seed_of(request.key, index))
            own = leavers.train(now, leavers.indices, loss_fn=loss_fn)
            if not len(own.cohort):
                break
            cohort = retained.indices[hashing.permutation(len(retained.indices), *key, index)]
            others = retained.train(now, cohort[: request.training.clients_per_round])
            step = orthogonal_step(records.as_matrix(own).mean(0), records.as_matrix(others))
            state = state._replace(
                params=trees.add_scaled(state.params, lr, trees.unravel(step, state.params))
            )
        return state, {}

    return Method(remove, guard="fedosd", needs_leavers=True)


@functools.lru_cache(maxsize=16)
def unlearning_loss(loss_fn: LossFn) -> LossFn:
    """A loss that falls as the model's rises, and is bounded below."""
    return lambda outputs, labels: -jnp.log1p(-jnp.exp(-loss_fn(outputs, labels)) / 2)


def orthogonal_step(update: np.ndarray, others: np.ndarray) -> np.ndarray:
    """An update without its part in the span of `[n, size]` others, at its old norm.

    If it lies in that span, the step is zero.

    Examples:
        >>> orthogonal_step(np.array([3.0, 4.0]), np.array([[1e-9, 0.0]])).round(6).tolist()
        [0.0, 5.0]
    """
    others, norm = others.astype(np.float64), np.linalg.norm(update)
    others /= np.maximum(np.linalg.norm(others, axis=1, keepdims=True), np.finfo(float).tiny)
    inverse = np.linalg.pinv(others @ others.T, _RANK_TOLERANCE**2, hermitian=True)
    rest = update - inverse @ (others @ update) @ others
    left = np.linalg.norm(rest)
    return (rest * (norm / left if left > _RANK_TOLERANCE * norm else 0)).astype(update.dtype)
