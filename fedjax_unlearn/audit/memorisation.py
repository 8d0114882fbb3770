"""What a language model has by heart, by teacher forcing. The last token of a text ends it.

The measures are as in Dorna et al., "OpenUnlearning: Accelerating LLM Unlearning via Unified
Benchmarking of Methods and Metrics". Each takes `[n, length]` arrays, and a mask of the tokens that
count, and gives `[n]` values.
"""

import numpy as np

MIN_K = 0.4


def exact_memorisation(is_likeliest: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The share of tokens that the model finds likeliest."""
    return (is_likeliest & mask).sum(1) / mask.sum(1).clip(1)


def extraction_strength(is_likeliest: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`1 - k/n`, for the least k after which greedy text is right. It is at least `1/n`.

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
    """
    counts = np.floor(share * mask.sum(1)).clip(1)
    lowest = np.sort(np.where(mask, log_chances, 0), 1)
    return lowest.sum(1, where=np.arange(mask.shape[1]) < counts[:, None]) / counts


def answers(labels: np.ndarray) -> np.ndarray:
    """The mask of the tokens that carry a loss, but for each text's last, unless that is all."""
    mask = labels >= 0
    counted = np.cumsum(mask, 1)
    return mask & ((counted < counted[:, -1:]) | (counted == 1))
