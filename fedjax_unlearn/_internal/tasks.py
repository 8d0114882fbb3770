"""The three kinds of prediction: classes, values and next tokens. Importing this loads no JAX.

Whatever differs between the kinds is a field of `Task`, and only `task_of` looks at a label's type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MAX_LOG_ODDS = 50


class Task(NamedTuple):
    """A kind of prediction. Each function takes `(outputs, labels)`, both `[n, ...]`.

    Attributes:
        name: `classification`, `regression` or `next_token`.
        has_classes: Whether the labels are indices of classes, and the outputs are logits.
        loss_fn: The usual loss of each example, in JAX.
        protected_fn: Returns the output of each example that OGD protects, in JAX, and a change of
            the outputs that raises the protected output by one.
        prediction_fn: The predictions on which a distance between two models is measured, in NumPy.
        confidence_fn: A score for membership inference, in NumPy. The score is high where the model
            fits an example, and is about Gaussian over models.
        quality: The name of the measure that `quality_fn` gives.
        quality_fn: The model's accuracy, RMSE or perplexity over all the examples.
    """

    name: str
    has_classes: bool
    loss_fn: Callable[[Any, Any], Any]
    protected_fn: Callable[[Any, Any], tuple[Any, Any]]
    prediction_fn: Callable[[np.ndarray, np.ndarray], np.ndarray]
    confidence_fn: Callable[[np.ndarray, np.ndarray], np.ndarray]
    quality: str
    quality_fn: Callable[[np.ndarray, np.ndarray], float]


def task_of(labels: Any) -> Task:
    """The task that some labels imply.

    Args:
        labels: An array. Floats mean regression, `[n, length]` integers mean next tokens, and
            anything else means classification.

    Examples:
        >>> task_of(np.array([0.5])).name, task_of(np.array(["cat"])).name
        ('regression', 'classification')
    """
    # NumPy gives bfloat16 the kind `V`.
    if labels.dtype.kind in "fV":
        return REGRESSION
    return NEXT_TOKEN if labels.ndim == 2 and labels.shape[1] > 1 else CLASSIFICATION


def cross_entropy(logits: Any, labels: Any) -> Any:
    """The `[n]` softmax cross-entropy losses of a batch.

    Args:
        logits: `[n, classes]`.
        labels: `[n]` integers. A label beyond the logits gives NaN, so that the mistake shows even
            in compiled code.

    Examples:
        >>> round(float(cross_entropy(np.zeros((1, 2), np.float32), np.array([1]))[0]), 3)
        0.693
    """
    import jax
    import optax

    one_hot = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    is_sound = (labels < logits.shape[-1])[..., None]
    return optax.softmax_cross_entropy(logits, jax.numpy.where(is_sound, one_hot, np.nan))


def squared_error(values: Any, labels: Any) -> Any:
    """The `[n]` squared errors of a batch.

    Args:
        values: `[n]` or `[n, 1]` predictions.
        labels: `[n]` true values.

    Examples:
        >>> squared_error(np.array([[3.0]]), np.array([1.0])).tolist()
        [4.0]
    """
    return (values.reshape(labels.shape) - labels) ** 2


def next_token_loss(scores: Any, labels: Any) -> Any:
    """The `[n]` losses of a batch of texts, each a mean over the text's labelled tokens.

    Args:
        scores: `[n, 2, length]` outputs, as `NEXT_TOKEN` describes them.
        labels: `[n, length]` next tokens, with -1 for a prompt and for padding.
    """
    return -scores[:, 0].sum(1) / (labels >= 0).sum(1).clip(1)


def token_scores(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The `[n, 2, length]` outputs that `NEXT_TOKEN` describes, in float64.

    Args:
        outputs: Such outputs already, or `[n, length, vocabulary]` logits.
        labels: `[n, length]` next tokens, with -1 for a prompt and for padding.
    """
    if outputs.shape == (len(labels), 2, labels.shape[1]):
        return outputs.astype(np.float64)
    true = np.take_along_axis(outputs, labels.clip(0)[..., None], -1)[..., 0].astype(np.float64)
    both = true - np.logaddexp.reduce(outputs, -1), true - outputs.max(-1)
    return np.stack(both, 1) * (labels >= 0)[:, None]


def _perplexity(outputs: np.ndarray, labels: np.ndarray) -> float:
    loss = -token_scores(outputs, labels)[:, 0].sum() / max(np.sum(labels >= 0), 1)
    return float(np.exp(loss.clip(max=700)))


def _margin(logits: Any, labels: Any) -> tuple[Any, Any]:
    import jax

    is_true = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    margin = logits.sum(-1, where=is_true) - jax.nn.logsumexp(logits, -1, where=~is_true)
    return margin[..., None], is_true.astype(logits.dtype)


def _log_odds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    if logits.ndim == labels.ndim:  # One logit for two classes.
        logits = np.stack([0 * logits, logits], -1)
    is_true = labels[..., None] == np.arange(logits.shape[-1])
    true, others = (
        np.logaddexp.reduce(np.where(mask, logits, -np.inf), -1) for mask in (is_true, ~is_true)
    )
    return (true - others).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def _probability(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The true class's probability. A negative label is a class that the model lacks."""
    return np.where(labels < 0, 0, np.exp(-np.logaddexp(0, -_log_odds(logits, labels))))


def _values(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values.reshape(labels.shape).astype(np.float64)


def _minus_log_error(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.abs(_values(values, labels) - labels) + 1e-3 * (labels.std() or 1))


CLASSIFICATION = Task(
    name="classification",
    has_classes=True,
    loss_fn=cross_entropy,
    protected_fn=_margin,
    prediction_fn=_probability,
    confidence_fn=_log_odds,
    quality="accuracy",
    quality_fn=lambda logits, labels: float(np.mean(logits.argmax(-1) == labels)),
)
REGRESSION = Task(
    name="regression",
    has_classes=False,
    loss_fn=squared_error,
    protected_fn=lambda values, labels: (values, 0 * values + 1),
    prediction_fn=_values,
    confidence_fn=_minus_log_error,
    quality="rmse",
    quality_fn=lambda values, labels: (
        float(np.mean((_values(values, labels) - labels) ** 2)) ** 0.5
    ),
)
TASKS = {task.name: task for task in (CLASSIFICATION, REGRESSION)}
NEXT_TOKEN = Task(
    name="next_token",
    has_classes=False,
    loss_fn=next_token_loss,
    protected_fn=lambda scores, labels: (scores[:, 0].sum(1), None),
    prediction_fn=lambda outputs, labels: np.exp(token_scores(outputs, labels)[:, 0][labels >= 0]),
    confidence_fn=lambda outputs, labels: (
        -np.log(next_token_loss(token_scores(outputs, labels), labels) + 1e-4)
    ),
    quality="perplexity",
    quality_fn=_perplexity,
)
"""Text. Labels are the `[n, length]` next tokens, with -1 for a prompt and for padding.

Inputs are the `[n, length + 1]` `tokens`, and the `mask` of the labels that count. Logits would be
too large to keep, so outputs are `[n, 2, length]`: each label's log-probability, and its logit
minus the largest logit. Both are 0 outside the mask.
"""
