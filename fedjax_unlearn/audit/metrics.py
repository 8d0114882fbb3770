"""Measures of a model on a group of examples, and of how far a removal got."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal.tasks import NEXT_TOKEN, Task, task_of, token_scores
from fedjax_unlearn.audit import memorisation

RATE_LOSS_ITEMS = 10
LARGEST = float(np.finfo(np.float32).max)


class Outputs(NamedTuple):
    """What a model makes of a group of examples.

    Attributes:
        values: `[n, classes]` logits, `[n]` or `[n, 1]` values, or the scores of tokens.
        losses: `[n]`.
        labels: `[n]`. A negative integer is a class that the model has no output for.
    """

    values: np.ndarray
    losses: np.ndarray
    labels: np.ndarray

    @property
    def task(self) -> Task:
        """What the labels are."""
        return task_of(self.labels)

    @property
    def known(self) -> np.ndarray:
        """`[n]`, false for a class that the model has no output for."""
        return self.labels >= 0 if self.task.has_classes else np.ones(len(self.labels), bool)

    def take(self, rows: np.ndarray) -> "Outputs":
        """The same on some of the examples."""
        return Outputs(*(one[rows] for one in self))

    def predictions(self) -> np.ndarray:
        """The probability of each true class or token, or each predicted value."""
        return self.task.prediction_fn(self.values, self.labels)

    def confidences(self) -> np.ndarray:
        """`[n]`, high where the model fits: the true class's log-odds, or minus the log error."""
        return self.task.confidence_fn(self.values, self.labels)

    def by_heart(self) -> dict[str, np.ndarray]:
        """For text, the measures of `memorisation`, of each example that has a token to predict."""
        if self.task is not NEXT_TOKEN or not (rows := (self.labels >= 0).any(1)).any():
            return {}
        scores = token_scores(self.values[rows], self.labels[rows])
        is_likeliest, mask = scores[:, 1] >= 0, memorisation.answers(self.labels[rows])
        return {
            "exact_memorisation": memorisation.exact_memorisation(is_likeliest, mask),
            "extraction_strength": memorisation.extraction_strength(is_likeliest, mask),
            "min_k": memorisation.min_k(scores[:, 0], mask),
        }


def aligned(models: Sequence[Outputs]) -> list[Outputs]:
    """Outputs on the same texts, cut to the tokens that the shortest context has room for.

    A model whose longest text was a leaver's has a longer context than its retraining.
    """
    lengths = {one.labels.shape[1:] for one in models}
    if len(lengths) < 2:
        return list(models)
    (length,) = min(lengths)
    cut = [(one.values[..., :length], one.labels[:, :length]) for one in models]
    return [Outputs(values, NEXT_TOKEN.loss_fn(values, labels), labels) for values, labels in cut]


def finite_or_none(value: float) -> float | None:
    """A float for strict JSON."""
    return float(value) if math.isfinite(value) else None


def summarize(found: Outputs) -> dict[str, float | None]:
    """The mean `loss`, and `accuracy` for classes, `rmse` for values, or the measures of text.

    A class that the model lacks counts as wrong, and stays out of the loss, being infinite.
    """
    losses, task = found.losses[found.known], found.task
    return {
        "loss": finite_or_none(losses.mean(dtype=np.float64)) if len(losses) else None,
        task.quality: finite_or_none(task.quality_fn(found.values, found.labels)),
    } | {name: finite_or_none(one.mean()) for name, one in found.by_heart().items()}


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


def distance(one: Outputs, other: Outputs) -> float | None:
    """The root mean square difference of two models' `predictions`, example by example."""
    return finite_or_none(math.sqrt(np.mean((one.predictions() - other.predictions()) ** 2)))


def misfits(models: Sequence[Outputs]) -> tuple[str, list[float]]:
    """The means of `misfits_by_example`."""
    name, found = misfits_by_example(models)
    return name, [float(one.mean()) for one in found]


def misfits_by_example(models: Sequence[Outputs]) -> tuple[str, list[np.ndarray]]:
    """The name of a measure of how badly models fit the same examples, and `[n]` values for each.

    It is the loss, unless a model lacks one of the classes and so has an infinite one.
    """
    if not all(one.known.all() for one in models):
        return "chance of a miss", [1 - one.predictions() for one in models]
    return "loss", [np.nan_to_num(one.losses, nan=LARGEST).astype(np.float64) for one in models]
