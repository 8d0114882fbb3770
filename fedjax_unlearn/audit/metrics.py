"""Measures of a model on a group of examples, and of how far a removal got."""

import math

import numpy as np

RATE_LOSS_ITEMS = 10


def finite_or_none(value: float) -> float | None:
    """A float for strict JSON."""
    return float(value) if math.isfinite(value) else None


def summarize(
    outputs: np.ndarray, losses: np.ndarray, labels: np.ndarray
) -> dict[str, float | None]:
    """The mean `loss`, and `accuracy` for integer labels or `rmse` for floats.

    A negative label is a class that the model has no output for. It counts as wrong, and stays
    out of the loss, which would be infinite.
    """
    if labels.dtype.kind == "f":
        errors = outputs.reshape(labels.shape).astype(np.float64) - labels
        rmse = finite_or_none(math.sqrt(np.mean(errors**2)))
        return {"loss": finite_or_none(losses.mean(dtype=np.float64)), "rmse": rmse}
    known = losses[labels >= 0]
    loss = finite_or_none(known.mean(dtype=np.float64)) if len(known) else None
    return {"loss": loss, "accuracy": float(np.mean(outputs.argmax(-1) == labels))}


def rate_loss(errors: np.ndarray, users: np.ndarray) -> dict[str, float | None]:
    """He's RateLoss, the sum of (true − predicted) over a user's ten ratings, as a mean over users.

    It is signed, so errors cancel; `abs_rate_loss` sums their absolute values.

    Args:
        errors: `[n]`, true minus predicted, for up to ten ratings of each user.
        users: `[n]`, whose each one is.

    Examples:
        >>> rate_loss(np.array([1.0, -1.0, 2.0]), np.array([0, 0, 1]))
        {'rate_loss': 1.0, 'abs_rate_loss': 2.0}
    """
    num_users = len(np.unique(users))
    return {
        "rate_loss": finite_or_none(errors.sum(dtype=np.float64) / num_users),
        "abs_rate_loss": finite_or_none(np.abs(errors).sum(dtype=np.float64) / num_users),
    }


def gap_closed(
    measure: float | None, trained: float | None, retrained: float | None
) -> float | None:
    """How far a measure has moved from the trained model's value (0) to the retrained one's (1).

    Examples:
        >>> gap_closed(2.5, trained=1.0, retrained=3.0)
        0.75
    """
    if measure is None or trained is None or retrained is None or trained == retrained:
        return None
    return (measure - trained) / (retrained - trained)
