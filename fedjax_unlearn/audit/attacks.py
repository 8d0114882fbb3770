"""Membership inference: can an attacker tell the leavers' examples from ones never trained on?"""

from typing import Any

import numpy as np

LOW_FALSE_POSITIVE_RATE = 0.01
NON_MEMBERS = ("forgotten_held_out", "unknown", "held_out")
"""Groups that nobody trained on, from the nearest to the leavers' distribution to the farthest."""
_CURVE_POINTS = 60


def roc(members: np.ndarray, others: np.ndarray) -> dict[str, Any]:
    """The `auc` of scores that should be higher for members, and `tpr` at 1% false positives.

    `curve` holds `[fpr, tpr]` pairs, evenly spaced on a log axis.

    Examples:
        >>> found = roc(np.array([1.0, 3.0]), np.array([0.0, 2.0]))
        >>> found["auc"], found["tpr"]
        (0.75, 0.5)
    """
    from sklearn import metrics  # It is slow to import, and training needs none of it.

    truth = np.repeat([1, 0], [len(members), len(others)])
    scores = np.nan_to_num(np.concatenate([members, others]), posinf=1e30, neginf=-1e30)
    fpr, tpr, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)

    def best_at(rates: Any) -> np.ndarray:
        return tpr[np.searchsorted(fpr, rates, side="right") - 1]

    rates = np.geomspace(max(1 / len(others), 1e-4), 1, _CURVE_POINTS)
    return {
        "auc": float(metrics.auc(fpr, tpr)),
        "tpr": float(best_at(LOW_FALSE_POSITIVE_RATE)),
        "curve": np.stack([rates, best_at(rates)], 1).tolist(),
    }


def calibrated_attack(
    confidences: np.ndarray, references: np.ndarray, num_members: int
) -> dict[str, Any]:
    """Scores each example by how much surer the model is of it than retrained models are.

    That takes out how hard an example is, so a model that never met the members is at chance even
    where they are easier than the others. With no such models, it is the plain loss attack.

    Args:
        confidences: `[n]`, the members first.
        references: `[models, n]`, the same for retrained models.
        num_members: How many of the examples are members.
    """
    scores = confidences - (references.mean(0) if len(references) else 0)
    return roc(scores[:num_members], scores[num_members:])


def auc_error(num_members: int, num_others: int) -> float:
    """The standard deviation of an AUC at chance, from sampling alone."""
    return float(np.sqrt((num_members + num_others + 1) / (12 * num_members * num_others)))
