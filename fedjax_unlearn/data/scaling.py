"""Brings arrays to the scale at which the built-in networks train. Most need nothing."""

import math
from collections.abc import Iterator

import numpy as np

from fedjax_unlearn.data.dataset import Rows

# Inputs with a root mean square up to this train well as they are.
_LARGE_INPUTS = 16
_LARGE_LABELS, _SMALL_LABELS = 8, 1 / 64
# A row this many times the median one is damaged, and must not shrink the others to nothing.
_WILD = 1e6
# Half the curvature at which the default rate diverges, for batches of the default size.
_STEEP, _USUAL_BATCH = 10, 20
_BLOCK_VALUES = 2**20

Scaling = tuple[tuple[float, ...], tuple[float, ...]]


def fit_inputs(inputs: Rows) -> Scaling:
    """The shift and divisor of `(x - shift) / divisor`: none, one, or one for each feature.

    Bytes are divided by 255. Other large images are standardised as a whole, and flat rows feature
    by feature, since those may be in any units.
    """
    flat = (block.reshape(len(block), -1) for block in _blocks(inputs))
    extremes = np.concatenate([np.stack([x.min(1), x.max(1)], 1) for x in flat], dtype=np.float64)
    if (peaks := np.abs(extremes).max(1)).max() <= _LARGE_INPUTS:
        return (), ()
    is_sound = peaks <= _WILD * np.quantile(peaks[peaks > 0], 0.5, method="lower")
    inputs = Rows(inputs, np.flatnonzero(is_sound))
    low, high = extremes[is_sound].min(), extremes[is_sound].max()
    if max(-low, high) <= _LARGE_INPUTS:
        return (), ()
    is_flat = len(inputs.shape) <= 2
    # A few columns of small whole numbers are more likely ages and counts than pixels.
    if low >= 0 and high <= 255 and not (is_flat and math.prod(inputs.shape[1:]) < 64):
        are_bytes = all((block % 1 == 0).all() for block in _blocks(inputs))
        if are_bytes or (high > 128 and not is_flat):
            return (0.0,), (255.0,)
    axis = 0 if is_flat else None
    mean = sum(block.sum(axis, np.float64) for block in _blocks(inputs))
    mean /= (count := len(inputs) if is_flat else math.prod(inputs.shape))
    variance = sum(((block - mean) ** 2).sum(axis) for block in _blocks(inputs)) / count
    if np.max(mean**2 + variance) <= _LARGE_INPUTS**2:
        return (), ()
    spread = np.where(variance > 1e-12 * mean**2, np.sqrt(variance), np.maximum(np.abs(mean), 1))
    return tuple(np.ravel(mean).tolist()), tuple(np.ravel(spread).tolist())


def shrinkage(inputs: np.ndarray) -> tuple[float, ...]:
    """A power of two to divide `[n, features]` by, if there are many or they move together.

    Gradient descent on a squared error diverges once its rate exceeds the inverse of the largest
    eigenvalue of a batch's second moments. That is about the data's, plus its trace over the batch.
    """
    gram = inputs.astype(np.float64) @ inputs.T / len(inputs)
    excess = (np.linalg.eigvalsh(gram)[-1] + np.trace(gram) / _USUAL_BATCH) / _STEEP
    return (2.0 ** math.ceil(math.log2(excess) / 2),) if excess > 1 else ()


def needs_scaling(mean: float, spread: float) -> bool:
    """Whether a regression's labels are far from the size of a fresh network's outputs."""
    return math.hypot(mean, spread) > _LARGE_LABELS or spread < _SMALL_LABELS


def _blocks(inputs: Rows) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_VALUES // math.prod(inputs.shape[1:]))
    return (inputs[at : at + step] for at in range(0, len(inputs), step))
