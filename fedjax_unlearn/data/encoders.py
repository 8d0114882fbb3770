"""What is fitted to the data before training: classes, scales, categories and vocabularies.

Fitting is training too, so an encoder sees the training rows of retained clients and no others.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from fedjax_unlearn.data import vocabularies
from fedjax_unlearn.data.dataset import Catalogue, Cells, Dataset, Examples, Rows
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.tables import Schema
from fedjax_unlearn.tasks import task_of

UNSEEN_CLASS = -1


@dataclasses.dataclass(frozen=True)
class ArrayEncoder:
    """Passes arrays on as they are, encodes a table, and numbers the classes in sorted order.

    Attributes:
        input_shape: The shape of one example.
        classes: The label behind each output, or `None` for regression.
        schema: A table's fitted columns.
        mean: A regression model's outputs are `mean + scale * network`. Arrays are not scaled.
        scale: See `mean`.
    """

    input_shape: tuple[int, ...]
    classes: tuple[int | str, ...] | None
    schema: Schema | None = None
    mean: float = 0.0
    scale: float = 1.0

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "ArrayEncoder":
        """The encoder for more clients, which is this one: a model's outputs cannot grow."""
        labels = dataset.train.labels[rows]
        if self.classes is not None and len(new := np.setdiff1d(labels, self.classes)):
            raise InputError(
                f"The new clients bring classes that the model has no output for: "
                f"{name_some(new)}. Leave those rows out, or start a new run."
            )
        if self.schema is not None:  # A word in a column of numbers is refused now, not later.
            self.encode(dataset.train.take(rows))
        return self

    def encode(self, examples: Examples, catalogue: Catalogue | None = None) -> Examples:
        """The examples as the model takes them. A class that it lacks is `UNSEEN_CLASS`."""
        inputs = self.encode_inputs(examples.inputs)
        if self.classes is None:
            return Examples(inputs, examples.labels.astype(np.float32))
        index = {label: at for at, label in enumerate(self.classes)}
        labels, codes = np.unique(examples.labels, return_inverse=True)
        outputs = np.array([index.get(label, UNSEEN_CLASS) for label in labels.tolist()], np.int32)
        return Examples(inputs, outputs[codes])

    def encode_inputs(self, inputs: np.ndarray | Rows | Cells) -> Any:
        """`[n, *input_shape]` float32."""
        if isinstance(inputs, Cells) and self.schema is not None:
            return self.schema.encode(inputs.table)
        if self.schema is not None:
            names = name_some(column.name for column in self.schema.columns)
            raise InputError(f"This model was trained on a table. Give it one with {names}.")
        if not isinstance(inputs, np.ndarray | Rows):
            raise InputError("This model was trained on arrays. Give it an .npz file with x.")
        if inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"Rows of x have shape {inputs.shape[1:]}, and the model was trained on "
                f"{self.input_shape}."
            )
        return inputs


@dataclasses.dataclass(frozen=True)
class RatingsEncoder:
    """The preprocessing of He's study: every field becomes ids into a vocabulary.

    Attributes:
        vocabularies: Pairs of a field and its values; see `vocabularies`.
        num_genres: The length of an item's padded list of genres.
        mean: The mean rating, from which the model starts.
        scale: The power of two nearest to the ratings' spread; 1 for five stars.
    """

    vocabularies: tuple[tuple[str, tuple[str, ...]], ...]
    num_genres: int
    mean: float
    scale: float

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "RatingsEncoder":
        """Appends the values that these ratings bring, in text order. Earlier ids stay."""
        known, num_genres = dict(self.vocabularies), self.num_genres
        for side, fields in vocabularies.fields_of(dataset.catalogue).items():
            used = np.unique(dataset.train.inputs[side][rows])
            for field, entries in fields.items():
                old = known.get(field, ())
                new = {value for at in used for value in entries[at]} - set(old)
                # The network has a part for each feature that a founder has, and cannot grow.
                if (
                    field in known
                    or not field.startswith("user_")
                    or (new and not self.vocabularies)
                ):
                    known[field] = (*old, *sorted(new))
                if field == "genres":
                    num_genres = max([num_genres, *(len(entries[at]) for at in used)])
        return RatingsEncoder(tuple(sorted(known.items())), num_genres, self.mean, self.scale)

    def encode(self, examples: Examples, catalogue: Catalogue | None = None) -> Examples:
        """Joins the side tables to the ratings, as the model takes them."""
        fields, inputs = vocabularies.fields_of(catalogue), {}
        widths = {"genres": self.num_genres, "title": vocabularies.TITLE_LENGTH}
        for field, values in self.vocabularies:
            side = "user" if field.startswith("user") else "item"
            entries = fields[side].get(field, [()] * len(fields[side][side]))
            inputs[field] = vocabularies.ids(entries, values, widths.get(field))[
                examples.inputs[side]
            ]
        return Examples(inputs, examples.labels)


Encoder: TypeAlias = ArrayEncoder | RatingsEncoder


def fit_encoder(dataset: Dataset, rows: np.ndarray, later_labels: np.ndarray) -> Encoder:
    """Fits an encoder to these training rows.

    `later_labels` are classes that the model needs outputs for, though these rows may lack them.
    """
    inputs, labels = dataset.train.inputs, dataset.train.labels[rows]
    if dataset.catalogue is not None:
        mean, spread = _moments(labels)
        return RatingsEncoder((), 1, mean, 2.0 ** round(math.log2(spread))).extended(dataset, rows)
    classes = np.union1d(labels, later_labels).tolist() if task_of(labels).has_classes else None
    if not isinstance(inputs, Cells):
        return ArrayEncoder(inputs.shape[1:], classes and tuple(classes))
    schema = Schema.fit(inputs.table.take(rows), inputs.names, inputs.category_columns)
    if classes is None:
        return ArrayEncoder((schema.width,), None, schema, *_moments(labels))
    if all(label.removeprefix("-").isdecimal() for label in classes):
        classes.sort(key=int)
    return ArrayEncoder((schema.width,), tuple(classes), schema)


def encoder_to_json(encoder: Encoder) -> dict[str, Any]:
    """The encoder as plain data."""
    if isinstance(encoder, RatingsEncoder):
        return vars(encoder) | {"kind": "ratings", "vocabularies": dict(encoder.vocabularies)}
    return vars(encoder) | {"kind": "arrays", "schema": encoder.schema and encoder.schema.to_json()}


def encoder_from_json(stored: Mapping[str, Any]) -> Encoder:
    """Undoes `encoder_to_json`."""
    scaling = stored["mean"], stored["scale"]
    if stored["kind"] == "ratings":
        pairs = ((field, tuple(values)) for field, values in stored["vocabularies"].items())
        return RatingsEncoder(tuple(sorted(pairs)), stored["num_genres"], *scaling)
    classes = stored["classes"] and tuple(stored["classes"])
    schema = stored["schema"] and Schema.from_json(stored["schema"])
    return ArrayEncoder(tuple(stored["input_shape"]), classes, schema, *scaling)


def _moments(labels: np.ndarray) -> tuple[float, float]:
    """The mean, and the spread or else 1. Exact sums do not depend on the order of the rows."""
    values = labels.astype(np.float64)
    mean = math.fsum(values.tolist()) / len(values)
    return mean, math.sqrt(math.fsum(((values - mean) ** 2).tolist()) / len(values)) or 1.0
