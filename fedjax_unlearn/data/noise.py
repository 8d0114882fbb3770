"""What experiments plant in clients' data: noise, and backdoors.

Noise is wrong labels, foreign inputs or damaged features, at a rate for each client. A backdoor is
evidence: a model that still obeys the trigger still holds the client's data.
"""

from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data.dataset import Examples

KINDS = ("uniform", "swap", "open_set", "attribute")


class Noise(NamedTuple):
    """A kind of noise, and the share of each client's rows that gets it.

    | Kind | What happens to a row |
    |---|---|
    | `uniform` | Its label becomes any other class, or any value in the client's range. |
    | `swap` | Classes 0 and 1 trade labels, as do 2 and 3, and so on. An odd one out becomes 0. |
    | `open_set` | Its input becomes a foreign one, and its label stays. |
    | `attribute` | Half its features are redrawn, each within its range on that client. |

    Attributes:
        kind: One of `KINDS`.
        rates: Clients `0`, `1`, … take these in turn. Any other id takes one by its hash.
    """

    kind: str
    rates: tuple[float, ...]

    def rate_of(self, client: object) -> float:
        """Gives the share of a client's rows that get noise, which depends on its id alone.

        Args:
            client: A client's id.
        """
        name = str(client)
        turn = int(name) if name.isdecimal() else hashing.hash_of("noise rate", name)
        return self.rates[turn % len(self.rates)]

    def plant(
        self,
        examples: Examples,
        seed: int,
        client: object,
        classes: Any = None,
        foreign: np.ndarray | None = None,
    ) -> tuple[Examples, np.ndarray]:
        """A client's examples with noise in them, and `[n]` bools that mark the rows changed.

        Args:
            examples: Left as they are. Integer labels mean classes, and floats mean regression.
            seed: With the client's id, keys every draw.
            client: The client's id.
            classes: The number of classes, or the label of each. Wrong labels need it, since a
                client may hold only some classes.
            foreign: `[m, ...]` inputs for `open_set` to draw from. Without them, a foreign input
                is the row's own with its features shuffled.

        Examples:
            >>> examples = Examples(np.zeros((4, 2)), np.array([0, 1, 2, 3]))
            >>> noisy, changed = parse_noise("swap:1").plant(examples, 0, "a", classes=4)
            >>> noisy.labels.tolist(), bool(changed.all())
            ([1, 0, 3, 2], True)
        """
        inputs, labels = examples
        size = len(labels)
        key = ("noise", seed, client)
        rows = hashing.permutation(size, *key)[: round(self.rate_of(client) * size)]
        if not len(rows):
            return examples, np.zeros(size, bool)
        if self.kind in ("uniform", "swap"):
            labels = labels.copy()
            labels[rows] = self._wrong_labels(labels, rows, classes, key)
            return Examples(inputs, labels), labels != examples.labels
        if isinstance(inputs, dict):
            raise InputError(
                f"--label_noise={self.kind} changes features, and these inputs are ids. "
                "Use --label_noise=uniform:RATE."
            )
        before = inputs.reshape(size, -1)
        after = before.copy()
        after[rows] = self._wrong_inputs(before, rows, foreign, key)
        changed = np.zeros(size, bool)
        changed[rows] = (after[rows] != before[rows]).any(1)
        return Examples(after.reshape(inputs.shape), labels), changed

    def _wrong_labels(
        self, labels: np.ndarray, rows: np.ndarray, classes: Any, key: tuple[object, ...]
    ) -> np.ndarray:
        draws = _uniform((len(rows),), *key, "labels")
        if not task_of(labels).has_classes:
            if self.kind == "swap":
                raise InputError("--label_noise=swap needs classes; for regression use uniform.")
            return labels.min() + draws * np.ptp(labels)
        if classes is None:
            raise ValueError("Wrong labels need the classes: pass their number or their labels.")
        values = np.arange(classes) if np.ndim(classes) == 0 else np.unique(classes)
        if len(values) < 2:
            raise InputError(f"--label_noise={self.kind} needs at least two classes.")
        codes = np.searchsorted(values, labels[rows])
        if self.kind == "swap":
            return values[(codes ^ 1) % len(values)]
        return values[(codes + 1 + (draws * (len(values) - 1)).astype(int)) % len(values)]

    def _wrong_inputs(
        self, inputs: np.ndarray, rows: np.ndarray, foreign: Any, key: tuple[object, ...]
    ) -> np.ndarray:
        chosen = inputs[rows]
        if self.kind == "open_set" and foreign is not None:
            picks = (_uniform((len(rows),), *key, "foreign") * len(foreign)).astype(int)
            return foreign[picks].reshape(chosen.shape)
        order = np.argsort(_uniform(chosen.shape, *key, "features"), axis=1)
        if self.kind == "open_set":
            return np.take_along_axis(chosen, order, 1)
        redrawn = inputs.min(0) + _uniform(chosen.shape, *key, "values") * np.ptp(inputs, axis=0)
        return np.where(2 * order < inputs.shape[1], redrawn, chosen)


def parse_noise(text: str) -> Noise:
    """Parses a value of `--label_noise`.

    Args:
        text: `KIND:RATE`, or several rates with commas between them.

    Examples:
        >>> noise = parse_noise("uniform:0.1,0.3")
        >>> [noise.rate_of(client) for client in "0123"]
        [0.1, 0.3, 0.1, 0.3]
    """
    kind, _, numbers = text.partition(":")
    kind = kind.strip().replace("-", "_")
    try:
        rates = tuple(float(number) for number in numbers.split(","))
    except ValueError:
        rates = ()
    if kind not in KINDS or not rates or not all(0 <= rate <= 1 for rate in rates):
        raise InputError(
            f"--label_noise={text} is not KIND:RATE, such as swap:0.4 or uniform:0.1,0.3. The "
            f"kinds are {', '.join(KINDS)}, and a rate is from 0 to 1."
        )
    return Noise(kind, rates)


def _uniform(shape: tuple[int, ...], *key: object) -> np.ndarray:
    """Keyed draws in [0, 1)."""
    words = hashing.random_words(int(np.prod(shape)), *key)
    return (words >> np.uint64(11)).reshape(shape) * 2.0**-53


class Backdoor(NamedTuple):
    """Triggered inputs get this `label`, in about this `fraction` of a client's rows."""

    label: int
    fraction: float

    def plant(self, examples: Examples, words: np.ndarray) -> Examples:
        """Returns a copy of the examples in which some have the trigger and its label.

        Args:
            examples: One client's encoded examples.
            words: `[n]` random `uint64`, which choose the examples.
        """
        rows = words / 2.0**64 < self.fraction
        inputs = examples.inputs.copy()
        labels = examples.labels.copy()
        inputs[rows] = _add_trigger(inputs[rows])
        labels[rows] = self.label
        return Examples(inputs, labels)

    def probes(self, held_out: Examples) -> Examples:
        """Adds the trigger to the examples of other classes. Accuracy on them is its success.

        Args:
            held_out: Encoded examples that nobody trained on.
        """
        others = held_out.take(np.flatnonzero(held_out.labels != self.label))
        return Examples(_add_trigger(others.inputs), np.full_like(others.labels, self.label))


def _add_trigger(inputs: np.ndarray) -> np.ndarray:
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
