"""Measures of a model on a group of examples, and of how far a removal got.

The measures of what a language model has memorised use teacher forcing, as in Dorna et al.,
"OpenUnlearning: Accelerating LLM Unlearning via Unified Benchmarking of Methods and Metrics".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal.tasks import NEXT_TOKEN, Task, task_of, token_scores

RATE_LOSS_ITEMS = 10
LARGEST = float(np.finfo(np.float32).max)
MIN_K = 0.4


class Outputs(NamedTuple):
    """A model's outputs and losses on a group of examples.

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
        """The task that the labels belong to."""
        return task_of(self.labels)

    @property
    def known(self) -> np.ndarray:
        """`[n]`, false for a class that the model has no output for."""
        return self.labels >= 0 if self.task.has_classes else np.ones(len(self.labels), bool)

    def take(self, rows: np.ndarray) -> "Outputs":
        """Returns the outputs on some of the examples.

        Args:
            rows: Their indices, or an `[n]` mask.
        """
        return Outputs(*(one[rows] for one in self))

    def predictions(self) -> np.ndarray:
        """The probability of each true class or token, or each predicted value."""
        return self.task.prediction_fn(self.values, self.labels)

    def confidences(self) -> np.ndarray:
        """`[n]`, high where the model fits: the true class's log-odds, or minus the log error."""
        return self.task.confidence_fn(self.values, self.labels)

    def by_heart(self) -> dict[str, np.ndarray]:
        """For text, the measures of memorisation of each example that has a token to predict."""
        if self.task is not NEXT_TOKEN:
            return {}
        rows = (self.labels >= 0).any(1)
        if not rows.any():
            return {}
        scores = token_scores(self.values[rows], self.labels[rows])
        is_likeliest = scores[:, 1] >= 0
        mask = _answer_mask(self.labels[rows])
        return {
            "exact_memorisation": exact_memorisation(is_likeliest, mask),
            "extraction_strength": extraction_strength(is_likeliest, mask),
            "min_k": min_k(scores[:, 0], mask),
        }


def aligned(models: Sequence[Outputs]) -> list[Outputs]:
    """Outputs on the same texts, cut to the tokens that the shortest context has room for.

    A model whose longest text was a leaver's has a longer context than its retraining.

    Args:
        models: Each model's outputs on the same examples. Only outputs on text are changed.
    """
    lengths = {one.labels.shape[1:] for one in models}
    if len(lengths) < 2:
        return list(models)
    (length,) = min(lengths)
    cut = [(one.values[..., :length], one.labels[:, :length]) for one in models]
    return [Outputs(values, NEXT_TOKEN.loss_fn(values, labels), labels) for values, labels in cut]


def finite_or_none(value: float) -> float | None:
    """Makes a number fit for strict JSON.

    Args:
        value: NaN and infinity become `None`.
    """
    return float(value) if math.isfinite(value) else None


def summarize(found: Outputs) -> dict[str, float | None]:
    """The mean `loss`, and `accuracy` for classes, `rmse` for values, or the measures of text.

    A class that the model lacks counts as wrong, and stays out of the loss, being infinite.

    Args:
        found: One model's outputs on a group of examples.
    """
    losses = found.losses[found.known]
    task = found.task
    return {
        "loss": finite_or_none(losses.mean(dtype=np.float64)) if len(losses) else None,
        task.quality: finite_or_none(task.quality_fn(found.values, found.labels)),
    } | {name: finite_or_none(one.mean()) for name, one in found.by_heart().items()}


def rate_loss(errors: np.ndarray, users: np.ndarray) -> dict[str, float | None]:
    """He's RateLoss, the sum of (true − predicted) over a user's ten ratings, as a mean over users.

    It is signed, so errors cancel; `abs_rate_loss` sums their absolute values.

    Args:
        errors: `[n]`, true minus predicted, for up to ten ratings of each user.
        users: `[n]`, the user of each rating.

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

    Args:
        measure: The value for the model that is judged.
        trained: The value for the unchanged model.
        retrained: The value for the retraining. If it equals `trained`, the result is `None`.

    Examples:
        >>> gap_closed(2.5, trained=1.0, retrained=3.0)
        0.75
    """
    if measure is None or trained is None or retrained is None or trained == retrained:
        return None
    return (measure - trained) / (retrained - trained)


def distance(one: Outputs, other: Outputs) -> float | None:
    """The root mean square difference of two models' `predictions`, example by example.

    Args:
        one: A model's outputs.
        other: Another model's outputs on the same examples.
    """
    return finite_or_none(math.sqrt(np.mean((one.predictions() - other.predictions()) ** 2)))


def misfits(models: Sequence[Outputs]) -> tuple[str, list[float]]:
    """Returns the name and each model's mean of the measure of `misfits_by_example`.

    Args:
        models: Each model's outputs on the same examples.
    """
    name, found = misfits_by_example(models)
    return name, [float(one.mean()) for one in found]


def misfits_by_example(models: Sequence[Outputs]) -> tuple[str, list[np.ndarray]]:
    """Measures how badly models fit each example.

    Args:
        models: Each model's outputs on the same `n` examples.

    Returns:
        The measure's name, and `[n]` values for each model. The measure is the loss, unless a model
        lacks one of the classes, whose loss would be infinite.
    """
    if not all(one.known.all() for one in models):
        return "chance of a miss", [1 - one.predictions() for one in models]
    return "loss", [np.nan_to_num(one.losses, nan=LARGEST).astype(np.float64) for one in models]


def exact_memorisation(is_likeliest: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`[n]`, the share of each text's tokens that the model finds likeliest.

    Args:
        is_likeliest: `[n, length]`, whether each true token is the model's first choice.
        mask: `[n, length]`, the tokens that count.
    """
    return (is_likeliest & mask).sum(1) / mask.sum(1).clip(1)


def extraction_strength(is_likeliest: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`[n]`: `1 - k / length`, for the shortest prefix `k` from which greedy decoding is right.

    The result is at least `1 / length`.

    Args:
        is_likeliest: `[n, length]`, whether each true token is the model's first choice.
        mask: `[n, length]`, the tokens that count.

    Examples:
        >>> right = np.array([[1, 0, 1, 1], [1, 1, 1, 0]], bool)
        >>> extraction_strength(right, np.ones((2, 4), bool)).tolist()
        [0.5, 0.25]
    """
    misses_from_here = np.cumsum((mask & ~is_likeliest)[:, ::-1], 1)[:, ::-1]
    return (mask & (misses_from_here == 0)).sum(1).clip(1) / mask.sum(1).clip(1)


def min_k(log_chances: np.ndarray, mask: np.ndarray, share: float = MIN_K) -> np.ndarray:
    """The mean of the lowest log-probabilities, which is high for a text that was trained on.

    From Shi et al., "Detecting Pretraining Data from Large Language Models".

    Args:
        log_chances: `[n, length]`, the log-probability of each true token.
        mask: `[n, length]`, the tokens that count.
        share: The share of each text's tokens to average over.
    """
    counts = np.floor(share * mask.sum(1)).clip(1)
    lowest = np.sort(np.where(mask, log_chances, 0), 1)
    return lowest.sum(1, where=np.arange(mask.shape[1]) < counts[:, None]) / counts


def _answer_mask(labels: np.ndarray) -> np.ndarray:
    """Marks the tokens that carry a loss, except a text's end token when it has others."""
    mask = labels >= 0
    counted = np.cumsum(mask, 1)
    return mask & ((counted < counted[:, -1:]) | (counted == 1))
