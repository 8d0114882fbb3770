"""Membership inference: can an attacker tell the leavers' examples from ones never trained on?

`calibrated_attack` needs only a few retrainings. `u_lira`, `forgetting_quality` and `klom` make
the strong audit, and need the confidences of many shadow models on the leavers' examples.
"""

from typing import Any

import numpy as np
from scipy import special

LOW_FALSE_POSITIVE_RATE = 0.01
NON_MEMBERS = ("forgotten_held_out", "unknown", "held_out")
"""Groups that nobody trained on, from the nearest to the leavers' distribution to the farthest."""
_CURVE_POINTS = 60
_DELTA = 1e-5
_BIN_WIDTH = 0.5
# Of the NeurIPS 2023 score: a spread that counts as collapsed, and how far an interval's ends move.
_COLLAPSED, _LEEWAY = 0.01, 2.0
_KLOM_BINS, _KLOM_FLOOR = 20, 1e-5


def roc(members: np.ndarray, others: np.ndarray) -> dict[str, Any]:
    """Measures how well an attack's scores separate members from non-members.

    Args:
        members: `[n]` scores of examples that were trained on. They should be the higher ones.
        others: `[m]` scores of examples that were not.

    Returns:
        The `auc`, the `tpr` at 1% false positives, and a `curve` of `[fpr, tpr]` pairs that are
        evenly spaced on a log axis.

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
        references: `[models, n]`, the confidences of retrained models.
        num_members: How many of the examples are members.
    """
    scores = confidences - (references.mean(0) if len(references) else 0)
    return roc(scores[:num_members], scores[num_members:])


def auc_error(num_members: int, num_others: int) -> float:
    """The standard deviation of an AUC at chance, from sampling alone.

    Args:
        num_members: How many examples were trained on.
        num_others: How many were not.
    """
    return float(np.sqrt((num_members + num_others + 1) / (12 * num_members * num_others)))


def _log_likelihood_ratio(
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
    """U-LiRA (Hayes et al., 2024): each half of the models is attacked by the other half.

    Args:
        unlearned: `[models, n]`, the confidences of models that trained on the examples and then
            unlearned them.
        never: `[models, n]`, the confidences of models that never trained on them.
    """
    halves = (slice(0, None, 2), slice(1, None, 2))
    members, others = (
        np.concatenate(
            [
                _log_likelihood_ratio(models[attacked], unlearned[fitted], never[fitted]).ravel()
                for attacked, fitted in (halves, halves[::-1])
            ]
        )
        for models in (unlearned, never)
    )
    return roc(members, others)


def epsilons(unlearned: np.ndarray, never: np.ndarray) -> np.ndarray:
    """`[n]`: for each example, the largest ε that a rule on its confidence shows.

    The rules are those of the NeurIPS 2023 competition (Triantafillou et al., "Are we making
    progress in unlearning? Findings from the first NeurIPS unlearning competition"): a threshold,
    or an interval around the narrower of the two sets. The competition's code tries rules on a
    grid of 0.01, and this function tries them all. A rule with no error shows an infinite ε, as
    does a set whose range is under 1% of the other's. A rule with errors of only one kind is
    ignored, since so few models cannot measure a rate near zero.

    Args:
        unlearned: `[models, n]`, the confidences of models that trained on the examples and then
            unlearned them.
        never: `[models, n]`, the confidences of models that never trained on them.
    """
    return np.array([_epsilon(*pair) for pair in zip(unlearned.T, never.T, strict=True)])


def _epsilon(*sets: np.ndarray) -> float:
    narrow, wide = sorted(sets, key=np.ptp)
    if np.ptp(narrow) < _COLLAPSED * np.ptp(wide):
        return np.inf
    # A rule cuts the line in one or two of the gaps between the values.
    values = np.unique(sets)
    starts, ends = np.append(-np.inf, values), np.append(values, np.inf)

    def below(confidences: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(confidences), ends)

    right_from = np.maximum(starts, narrow.max() - _LEEWAY)
    right_to = np.minimum(ends, narrow.max() + _LEEWAY)
    left, right = np.nonzero(
        np.triu(right_from <= right_to)
        & (ends[:, None] >= right_from - np.ptp(narrow) - _LEEWAY)
        & (starts[:, None] < right_to - np.ptp(narrow) + _LEEWAY)
    )
    low, high = sorted(sets, key=np.median)
    count = len(narrow)
    fnr = np.append(below(high), count - below(narrow)[right] + below(narrow)[left]) / count
    fpr = np.append(count - below(low), below(wide)[right] - below(wide)[left]) / count
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.maximum((1 - _DELTA - fpr) / fnr, (1 - _DELTA - fnr) / fpr)
    return float(np.log(np.where((fnr == 0) != (fpr == 0), 1, ratios).max(initial=1)))


def forgetting_quality(unlearned: np.ndarray, never: np.ndarray) -> float:
    """The NeurIPS 2023 measure: 1 point for ε under 0.5, halved with each further 0.5.

    Args:
        unlearned: `[models, n]`, the confidences of models that trained on the examples and then
            unlearned them.
        never: `[models, n]`, the confidences of models that never trained on them.
    """
    return float(np.mean(0.5 ** np.floor(epsilons(unlearned, never) / _BIN_WIDTH)))


def klom(unlearned: np.ndarray, never: np.ndarray) -> np.ndarray:
    """`[n]`: each example's KL divergence of margins, KL(never trained ‖ unlearned).

    From Georgiev et al., "Attribute-to-Delete: Machine Unlearning via Datamodel Matching". The
    `[models, n]` margins go into 20 equal bins over their joint range, and the unlearned models'
    share of a bin is at least 1e-5. Unlike their code, this keeps the largest value.

    Args:
        unlearned: `[models, n]`, the confidences of models that trained on the examples and then
            unlearned them.
        never: `[models, n]`, the confidences of models that never trained on them.

    Examples:
        >>> margins = np.array([[0.0], [1.0]])
        >>> klom(margins, margins).tolist()
        [0.0]
    """
    both = np.concatenate([unlearned, never])
    low, span = both.min(0), np.ptp(both, axis=0)

    def shares(margins: np.ndarray) -> np.ndarray:
        bins = np.minimum((margins - low) / np.where(span, span, 1) * _KLOM_BINS, _KLOM_BINS - 1)
        return np.stack([(bins.astype(int) == one).mean(0) for one in range(_KLOM_BINS)])

    return special.rel_entr(shares(never), np.maximum(shares(unlearned), _KLOM_FLOOR)).sum(0)
