"""The strong audit, from the confidences of many shadow models on the leavers' examples."""

from typing import Any

import numpy as np
from scipy import special

from fedjax_unlearn.audit import attacks

_DELTA = 1e-5
_BIN_WIDTH = 0.5
# Of the NeurIPS 2023 score: a spread that counts as collapsed, and how far an interval's ends move.
_COLLAPSED, _LEEWAY = 0.01, 2.0
_KLOM_BINS, _KLOM_FLOOR = 20, 1e-5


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
    """`[n]`: for each example, the largest ε that a rule on its confidence shows.

    The rules are those of the NeurIPS 2023 competition (Triantafillou et al., "Are we making
    progress in unlearning? Findings from the first NeurIPS unlearning competition"): a threshold,
    or an interval around the narrower of the two sets. Its code tries them on a grid of 0.01, and
    this tries them all. A rule with no error shows an infinite ε, as does a range under 1% of the
    other's. One with errors of only one kind says nothing: so few models cannot measure a rate
    near zero.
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
    """The NeurIPS 2023 measure: 1 point for ε under 0.5, halved with each further 0.5."""
    return float(np.mean(0.5 ** np.floor(epsilons(unlearned, never) / _BIN_WIDTH)))


def klom(unlearned: np.ndarray, never: np.ndarray) -> np.ndarray:
    """`[n]`: each example's KL divergence of margins, KL(never trained ‖ unlearned).

    From Georgiev et al., "Attribute-to-Delete: Machine Unlearning via Datamodel Matching". The
    `[models, n]` margins go into 20 equal bins over their joint range, and the unlearned models'
    share of a bin is at least 1e-5. Unlike their code, this keeps the largest value.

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
