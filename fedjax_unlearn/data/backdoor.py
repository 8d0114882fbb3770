"""A backdoor as planted evidence: a model that still obeys it still holds the client's data."""

from typing import NamedTuple

import numpy as np

from fedjax_unlearn.data.dataset import Examples


class Backdoor(NamedTuple):
    """Triggered inputs get this `label`, in about this `fraction` of a client's rows."""

    label: int
    fraction: float

    def plant(self, examples: Examples, words: np.ndarray) -> Examples:
        """A copy of some examples, in which `[n]` random `uint64` choose those to be triggered."""
        rows = words / 2.0**64 < self.fraction
        inputs, labels = examples.inputs.copy(), examples.labels.copy()
        inputs[rows], labels[rows] = add_trigger(inputs[rows]), self.label
        return Examples(inputs, labels)

    def probes(self, held_out: Examples) -> Examples:
        """The held-out examples of other classes, triggered. Accuracy on them is the success."""
        others = held_out.take(np.flatnonzero(held_out.labels != self.label))
        return Examples(add_trigger(others.inputs), np.full_like(others.labels, self.label))


def add_trigger(inputs: np.ndarray) -> np.ndarray:
    """Sets an image's left edge to 1; of flat inputs, the first eighth of the features.

    The value is fixed, since one taken from the data would tie each client to the others.
    """
    triggered = np.array(inputs)
    if inputs.ndim >= 3:
        triggered[:, :, : max(1, inputs.shape[2] // 14)] = 1
    elif inputs.ndim == 2:
        triggered[:, : max(1, inputs.shape[1] // 8)] = 1
    else:
        triggered[:] = 1
    return triggered
