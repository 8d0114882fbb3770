"""What is fitted to the data before training: classes, vocabularies and the mean rating.

Fitting is training too, so an encoder sees the training rows of retained clients and no others.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedjax_unlearn.data.dataset import Catalogue, Dataset, Examples, Item
from fedjax_unlearn.errors import InputError, name_some

TITLE_LENGTH = 15
UNSEEN_CLASS = -1


@dataclasses.dataclass(frozen=True)
class ArrayEncoder:
    """Passes inputs on as they are, and numbers the classes in sorted order.

    Attributes:
        input_shape: The shape of one example.
        classes: The label behind each output, or `None` for regression.
    """

    input_shape: tuple[int, ...]
    classes: tuple[int, ...] | None

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "ArrayEncoder":
        """The encoder for more clients, which is this one: a model's outputs cannot grow."""
        labels = dataset.train.labels[rows]
        if self.classes is not None and len(new := np.setdiff1d(labels, self.classes)):
            raise InputError(
                f"The new clients bring classes that the model has no output for: "
                f"{name_some(new)}. Leave those rows out, or start a new run."
            )
        return self

    def encode(self, examples: Examples, catalogue: Catalogue | None = None) -> Examples:
        """The examples as the model takes them. A class that it lacks is `UNSEEN_CLASS`."""
        if examples.inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"Rows of x have shape {examples.inputs.shape[1:]}, and the model was trained on "
                f"{self.input_shape}."
            )
        if self.classes is None:
            return Examples(examples.inputs, examples.labels.astype(np.float32))
        classes = np.array(self.classes)
        at = np.searchsorted(classes, examples.labels).clip(max=len(classes) - 1)
        labels = np.where(classes[at] == examples.labels, at, UNSEEN_CLASS)
        return Examples(examples.inputs, labels.astype(np.int32))


@dataclasses.dataclass(frozen=True)
class RatingsEncoder:
    """The preprocessing of He's study: every field becomes ids into a vocabulary.

    Id 0 is "NA": padding, or a value that training never saw. Genres and title words, without
    the year, are padded lists.

    Attributes:
        vocabularies: Pairs of a field and its values, of which the first has id 1. The fields are
            `user`, `item`, `genres`, `title`, and `user_NAME` for each feature of a user.
        mean: The mean rating, from which the model starts.
    """

    vocabularies: tuple[tuple[str, tuple[str, ...]], ...]
    mean: float

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "RatingsEncoder":
        """Appends the values that these ratings bring, in text order. Earlier ids stay."""
        known = dict(self.vocabularies)
        for side, fields in _fields(dataset.catalogue).items():
            used = np.unique(dataset.train.inputs[side][rows])
            for field, entries in fields.items():
                old = known.get(field, ())
                new = {value for at in used for value in entries[at]} - set(old)
                known[field] = (*old, *sorted(new))
        return RatingsEncoder(tuple(sorted(known.items())), self.mean)

    def encode(self, examples: Examples, catalogue: Catalogue | None = None) -> Examples:
        """Joins the side tables to the ratings, as the model takes them."""
        vocabularies = dict(self.vocabularies)
        inputs = {
            field: _ids(entries, vocabularies[field], _width(field, entries))[examples.inputs[side]]
            for side, fields in _fields(catalogue).items()
            for field, entries in fields.items()
        }
        return Examples(inputs, examples.labels)


Encoder: TypeAlias = ArrayEncoder | RatingsEncoder


def fit_encoder(dataset: Dataset, rows: np.ndarray, later_labels: np.ndarray) -> Encoder:
    """Fits an encoder to these training rows.

    `later_labels` are classes that the model needs outputs for, though these rows may lack them.
    """
    labels = dataset.train.labels[rows]
    if dataset.catalogue is not None:
        return RatingsEncoder((), math.fsum(labels.tolist()) / len(labels)).extended(dataset, rows)
    classes = None if labels.dtype.kind == "f" else tuple(np.union1d(labels, later_labels).tolist())
    return ArrayEncoder(dataset.train.inputs.shape[1:], classes)


def encoder_to_json(encoder: Encoder) -> dict[str, Any]:
    """The encoder as plain data."""
    if isinstance(encoder, RatingsEncoder):
        return {"kind": "ratings", "vocabularies": dict(encoder.vocabularies), "mean": encoder.mean}
    return {"kind": "arrays", "input_shape": encoder.input_shape, "classes": encoder.classes}


def encoder_from_json(stored: Mapping[str, Any]) -> Encoder:
    """Undoes `encoder_to_json`."""
    if stored["kind"] == "ratings":
        pairs = ((field, tuple(values)) for field, values in stored["vocabularies"].items())
        return RatingsEncoder(tuple(sorted(pairs)), stored["mean"])
    classes = None if stored["classes"] is None else tuple(stored["classes"])
    return ArrayEncoder(tuple(stored["input_shape"]), classes)


def title_words(item: Item) -> list[str]:
    """The words of a title, without its year.

    Examples:
        >>> title_words(Item("Toy Story (1995)"))
        ['Toy', 'Story']
    """
    return re.sub(r"\(\d{4}\)\s*$", "", item.title).split()[:TITLE_LENGTH]


def _fields(catalogue: Catalogue | None) -> dict[str, dict[str, list[Sequence[str]]]]:
    """For users and for items, each field's values by position in the catalogue."""
    if catalogue is None:
        raise InputError("This run was trained on ratings, and the data holds none.")
    users, items = catalogue.users, catalogue.items
    user_fields: dict[str, list[Sequence[str]]] = {"user": [[user] for user in users]}
    for name in sorted({name for features in users.values() for name in features}):
        user_fields[f"user_{name}"] = [[one[name]] if name in one else [] for one in users.values()]
    item_fields: dict[str, list[Sequence[str]]] = {
        "item": [[item] for item in items],
        "genres": [item.genres for item in items.values()],
        "title": [title_words(item) for item in items.values()],
    }
    return {"user": user_fields, "item": item_fields}


def _width(field: str, entries: Iterable[Sequence[str]]) -> int | None:
    """The length of a field's padded lists, or `None` if it has a single value."""
    if field == "genres":
        return max([1, *map(len, entries)])
    return TITLE_LENGTH if field == "title" else None


def _ids(entries: list[Sequence[str]], vocabulary: Sequence[str], width: int | None) -> np.ndarray:
    index = {value: at + 1 for at, value in enumerate(vocabulary)}
    ids = np.zeros((len(entries), width or 1), np.int32)
    for row, values in zip(ids, entries, strict=True):
        row[: len(values)] = [index.get(value, 0) for value in values]
    return ids if width else ids[:, 0]
