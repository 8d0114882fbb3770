"""The strong audit, from the confidences of many shadow models on the leavers' examples."""

from typing import Any

import numpy as np

from fedjax_unlearn.audit import attacks

_DELTA = 1e-5
_BIN_WIDTH = 0.5


def log_likelihood_ratio(
    confidences: np.ndarray, unlearned: np.ndarray, never: np.ndarray
) -> np.ndarray:
    """How much likelier `[..., n]` confidences are under each example's `unlearned` Gaussian.

    The Gaussians are fitted to `[models, n]` confidences of trained-then-unlearned models and of
    models that never trained on the examples.
    """

    def log_density(shadows: np.ndarray) -> np.ndarray:
        spread = np.maximum(shadows.std(0, ddof=1), 1e-6)
        return -np.log(spread) - ((confidences - shadows.mean(0)) / spread) ** 2 / 2

    return log_density(unlearned) - log_density(never)


def u_lira(unlearned: np.ndarray, never: np.ndarray) -> dict[str, Any]:
    """U-LiRA (Hayes et al., 2024): each half of the models is attacked by the other half."""
    halves = (slice(0, None, 2), slice(1, None, 2))
    members, others = (
        np.concatenate(
            [
                log_likelihood_ratio(models[attacked], unlearned[fitted], never[fitted]).ravel()
                for attacked, fitted in (halves, halves[::-1])
            ]
        )
        for models in (unlearned, never)
    )
    return attacks.roc(members, others)


def epsilons(unlearned: np.ndarray, never: np.ndarray) -> np.ndarray:
    """`[n]`: for each example, the largest ε that a threshold on its confidence shows.

    A threshold with no error at all shows an infinite ε. One with errors of only one kind says
    nothing, since so few models cannot measure a rate near zero.
    """
    thresholds = np.concatenate([unlearned, never])[:, None]
    fnr, fpr = (unlearned < thresholds).mean(1), (never >= thresholds).mean(1)
    # The attack may also call the low side "unlearned".
    fnr, fpr = np.concatenate([fnr, 1 - fnr]), np.concatenate([fpr, 1 - fpr])
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.maximum((1 - _DELTA - fpr) / fnr, (1 - _DELTA - fnr) / fpr)
    ratios = np.where((fnr == 0) != (fpr == 0), 1, ratios)
    return np.log(np.maximum(ratios.max(0), 1))


def forgetting_quality(unlearned: np.ndarray, never: np.ndarray) -> float:
    """The NeurIPS 2023 measure: 1 point for ε under 0.5, halved with each further 0.5."""
    return float(np.mean(0.5 ** np.floor(epsilons(unlearned, never) / _BIN_WIDTH)))
