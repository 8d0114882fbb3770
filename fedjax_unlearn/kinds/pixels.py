"""Two ways in which arrays of the same images differ: the pixels' range, and the axes' order."""

import logging

import numpy as np

from fedjax_unlearn._internal.errors import InputError

log = logging.getLogger(__name__)

BYTES, FRACTIONS, SIGNED, SMALL = "0 to 255", "0 to 1", "-1 to 1", "-16 to 16"

# Flat rows with fewer values than this are more likely measurements than pixels.
_FEWEST_PIXELS = 64
_MOST_CHANNELS = 4
# An image of bytes with nothing brighter than this could be on a smaller scale.
_DARK = 64
_SMALL = 16


def range_of(images: np.ndarray) -> str:
    """Names the usual range that some images' pixels lie in, or gives nothing.

    Args:
        images: `[n, ...]` numbers.

    Examples:
        >>> range_of(240 * np.eye(8)[None]), range_of(-np.eye(8)[None]), range_of(np.eye(3))
        ('0 to 255', '-1 to 1', '')
    """
    if not images.size or (images.ndim < 3 and images[0].size < _FEWEST_PIXELS):
        return ""
    low, high = float(images.min()), float(images.max())
    if high <= 1 and (low >= 0 or -1 <= low < -0.5):
        return FRACTIONS if low >= 0 else SIGNED
    if max(-low, high) <= _SMALL:
        return SMALL
    return BYTES if low >= 0 and _DARK < high <= 255 else ""


def require_range(trained: str, images: np.ndarray, what: str) -> None:
    """Refuses bytes in place of fractions, and the reverse. Warns of a range that has moved.

    Args:
        trained: The `range_of` the training images.
        images: `[n, ...]` numbers. One dark or bright image is no sign of another scale.
        what: The images, as the subject of the message.
    """
    found = range_of(images)
    if not trained or found in ("", trained):
        return
    low, high = float(images.min()), float(images.max())
    are_whole = not (images % 1).any()
    message = (
        f"{what} has values from {low:.3g} to {high:.3g}, and the training data is in the range "
        f"{trained}. Bring all pixels to one scale."
    )
    is_scaled_down = trained == BYTES and not are_whole and (found != SMALL or low < 0)
    is_unscaled = found == BYTES and (are_whole or images.mean() > _SMALL)
    if is_scaled_down or is_unscaled:
        raise InputError(message)
    # Noise may push fractions a little under 0, and a bright image need not reach -1.
    is_centred = trained == FRACTIONS and low < -0.5
    is_shifted = trained == SIGNED and found == FRACTIONS and high - low > 0.98
    if images.ndim > 2 and (is_centred or is_shifted):
        log.warning(message)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's axes are in PyTorch's order, `[channels, height, width]`.

    Args:
        shape: Of one example.

    Examples:
        >>> [has_channels_first(one) for one in [(3, 32, 24), (13, 64, 64), (32, 32, 13), (8, 8)]]
        [True, True, False, False]
    """
    if len(shape) != 3 or shape[2] <= _MOST_CHANNELS:
        return False
    return shape[0] <= _MOST_CHANNELS or shape[0] < shape[1] == shape[2]


def shaped_like(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives images the axes of training, if they differ only in the axis of the channels.

    Args:
        images: `[n, ...]`. They are returned as they are if they differ in any other way.
        shape: Of one example in training.

    Examples:
        >>> shaped_like(np.zeros((5, 8, 6, 3)), (3, 8, 6)).shape
        (5, 3, 8, 6)
    """
    own = images.shape[1:]
    if own == shape or {len(own), len(shape)} - {2, 3}:
        return images
    if [n for n in own if n > 1] == [n for n in shape if n > 1]:
        return images.reshape(-1, *shape)
    if has_channels_first(own) and (*own[1:], own[0]) == shape:
        return np.moveaxis(images, 1, -1)
    if has_channels_first(shape) and (*shape[1:], shape[0]) == own:
        return np.moveaxis(images, -1, 1)
    return images
