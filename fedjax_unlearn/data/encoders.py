"""What is fitted to the data before training: classes, scales, categories and vocabularies.

Fitting is training too, so an encoder sees the training rows of retained clients and no others.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data import labels, scaling, vocabularies
from fedjax_unlearn.data.dataset import Catalogue, Cells, Dataset, Examples, Rows
from fedjax_unlearn.data.text import TextEncoder
from fedjax_unlearn.tables import Schema
from fedjax_unlearn.tables.table import FIRST_READING

UNSEEN_CLASS = -1
_ROWS_SAMPLED, _VALUES_SAMPLED = 512, 2**24


class Fitting(NamedTuple):
    """What an encoder is fitted for.

    Attributes:
        task: The task of a table, unless its labels are to decide.
        is_built_in: Whether the model is one of ours. Any other gets arrays as they are.
        is_strict: Whether a cell that fits no type is an error. When a leaver's rows have gone it
            is too late to correct one, and the column is read as well as it can be.
        text: For text, its encoder before it is fitted.
    """

    task: str | None = None
    is_built_in: bool = True
    is_strict: bool = True
    text: TextEncoder | None = None


@dataclasses.dataclass(frozen=True)
class ArrayEncoder:
    """Scales arrays or encodes a table, and numbers the classes in sorted order.

    Attributes:
        input_shape: The shape of one example.
        classes: The label behind each output, or `None` for regression.
        schema: A table's fitted columns.
        mean: A regression model's outputs are `mean + scale * network`.
        scale: See `mean`.
        dtype: Of the inputs.
        shift: Inputs become `(x - shift) / divisor`, unless these are empty.
        divisor: One number, or one for each feature. A table has at most one, and a `shift` of 0.
        convention: How a table's labels such as `1,250` were read.
    """

    input_shape: tuple[int, ...]
    classes: tuple[int | str, ...] | None
    schema: Schema | None = None
    mean: float = 0.0
    scale: float = 1.0
    dtype: str = "float32"
    shift: tuple[float, ...] = ()
    divisor: tuple[float, ...] = ()
    convention: str = ""

    @property
    def task(self) -> str:
        """`classification` or `regression`."""
        return "regression" if self.classes is None else "classification"

    def extended(
        self, dataset: Dataset, rows: np.ndarray, is_strict: bool = True
    ) -> "ArrayEncoder":
        """The encoder for more rows, which is this one: a model's outputs cannot grow."""
        if not is_strict or not len(rows):
            return self
        examples = dataset.train.take(rows if self.schema else rows[:1])
        self.encode_inputs(examples.inputs)  # A word among numbers is refused now, not later.
        found = self._labels(examples) if self.schema else dataset.train.labels[rows]
        if self.classes is not None and len(new := np.setdiff1d(found, self.classes)):
            raise InputError(
                f"The new rows bring classes that the model has no output for: "
                f"{name_some(new)}. Leave those rows out, or start a new run."
            )
        return self

    def encode(self, examples: Examples, catalogue: Catalogue | None = None) -> Examples:
        """The examples as the model takes them, even those of a leaver that it was not fitted to.

        A class that it lacks is `UNSEEN_CLASS`, and a word in a column of numbers is missing.
        """
        if isinstance(cells := examples.inputs, Cells):
            examples = examples._replace(inputs=cells._replace(table=cells.table.lenient()))
        inputs, found = self.encode_inputs(examples.inputs), self._labels(examples)
        if self.classes is None:
            return Examples(inputs, np.where(np.isnan(found), self.mean, found).astype(np.float32))
        index = {label: at for at, label in enumerate(self.classes)}
        names, codes = np.unique(found, return_inverse=True)
        outputs = np.array([index.get(label, UNSEEN_CLASS) for label in names.tolist()], np.int32)
        return Examples(inputs, outputs[codes])

    def encode_inputs(self, inputs: np.ndarray | Rows | Cells) -> Any:
        """`[n, *input_shape]` of the `dtype`."""
        if isinstance(inputs, Cells) and self.schema is not None:
            encoded = self.schema.encode(inputs.table)
            return np.divide(encoded, self.divisor[0], out=encoded) if self.divisor else encoded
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
        if isinstance(inputs, Rows):
            is_ready = inputs.dtype == self.dtype and not self.divisor
            return inputs if is_ready else Rows(inputs, np.arange(len(inputs)), self._convert)
        return self._convert(inputs)

    def _convert(self, inputs: np.ndarray) -> np.ndarray:
        converted = inputs.astype(self.dtype, copy=False)
        if self.dtype == "int32" and not np.array_equal(converted, inputs):
            raise InputError(
                "This model was trained on whole numbers of 32 bits, and x has others."
            )
        if not self.divisor:
            return converted
        return (converted - np.array(self.shift, np.float32)) / np.array(self.divisor, np.float32)

    def _labels(self, examples: Examples) -> np.ndarray:
        if not isinstance(cells := examples.inputs, Cells) or cells.label is None:
            return examples.labels
        read_fn = labels.values if self.classes is None else labels.class_names
        return read_fn(cells.table, cells.label, self.convention)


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
    task: ClassVar[str] = "regression"

    def extended(
        self, dataset: Dataset, rows: np.ndarray, is_strict: bool = True
    ) -> "RatingsEncoder":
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


Encoder: TypeAlias = ArrayEncoder | RatingsEncoder | TextEncoder


def fit_encoder(
    dataset: Dataset,
    rows: np.ndarray,
    later: np.ndarray | None = None,
    typed_by: np.ndarray | None = None,
    fitting: Fitting = Fitting(),  # noqa: B008
) -> Encoder:
    """Fits an encoder to these training rows.

    Args:
        dataset: The data.
        rows: The rows that scales, categories and vocabularies are fitted to.
        later: Rows whose classes the model needs outputs for too.
        typed_by: `rows` with their clients' held-out rows, which the types must suit as well.
        fitting: What it is for.
    """
    if fitting.text is not None:
        return fitting.text.fitted(dataset.train.take(rows))
    inputs, own = dataset.train.inputs, dataset.train.labels[rows]
    everyone = rows if later is None else np.flatnonzero(np.bincount(np.concatenate([rows, later])))
    if dataset.catalogue is not None:
        mean, spread = _moments(own)
        return RatingsEncoder((), 1, mean, 2.0 ** round(math.log2(spread))).extended(dataset, rows)
    if isinstance(inputs, Cells):
        is_first = dataset.reading == FIRST_READING
        return _fit_table(
            dataset, rows, everyone, rows if is_first or typed_by is None else typed_by, fitting
        )
    has_classes = task_of(own).has_classes
    classes = tuple(np.unique(dataset.train.labels[everyone]).tolist()) if has_classes else None
    encoder = ArrayEncoder(inputs.shape[1:], classes)
    if dataset.reading == FIRST_READING:
        return encoder
    if not fitting.is_built_in:
        fits = inputs.dtype.kind in "iu" and np.abs(inputs[rows], dtype=float).max() < 2**31
        return dataclasses.replace(encoder, dtype="int32") if fits else encoder
    shift, divisor = scaling.fit_inputs(Rows(inputs, rows))
    encoder = dataclasses.replace(encoder, shift=shift, divisor=divisor)
    if has_classes or not scaling.needs_scaling(*(moments := _moments(own))):
        return encoder
    return dataclasses.replace(encoder, mean=moments[0], scale=moments[1])


def changes(before: Encoder, after: Encoder) -> list[str]:
    """What an encoder that was fitted again reads differently, apart from its scales."""
    if not isinstance(before, ArrayEncoder) or not isinstance(after, ArrayEncoder):
        return []
    found = []
    if before.task != after.task:
        found.append(f"the task is {after.task}, and no longer {before.task}")
    elif gone := [one for one in before.classes or () if one not in (after.classes or ())]:
        found.append(f"the model has no output for class {name_some(gone)}")
    if before.convention and after.convention and before.convention[0] != after.convention[0]:
        found.append(f"the labels' decimal mark is {after.convention[0]!r}")
    if before.schema and after.schema:
        found += after.schema.changes_from(before.schema)
    return found


def encoder_to_json(encoder: Encoder) -> dict[str, Any]:
    """The encoder as plain data."""
    if isinstance(encoder, RatingsEncoder):
        return vars(encoder) | {"kind": "ratings", "vocabularies": dict(encoder.vocabularies)}
    if isinstance(encoder, TextEncoder):
        return encoder.to_json() | {"kind": "text"}
    return vars(encoder) | {"kind": "arrays", "schema": encoder.schema and encoder.schema.to_json()}


def encoder_from_json(stored: Mapping[str, Any]) -> Encoder:
    """Undoes `encoder_to_json`."""
    if stored["kind"] == "text":
        return TextEncoder.from_json(stored)
    if stored["kind"] == "ratings":
        pairs = ((field, tuple(values)) for field, values in stored["vocabularies"].items())
        return RatingsEncoder(
            tuple(sorted(pairs)), stored["num_genres"], stored["mean"], stored["scale"]
        )
    fields: dict[str, Any] = {
        key: tuple(one) if isinstance(one, list) else one
        for key, one in stored.items()
        if key not in ("kind", "schema")
    }
    return ArrayEncoder(schema=stored["schema"] and Schema.from_json(stored["schema"]), **fields)


def _fit_table(
    dataset: Dataset, rows: np.ndarray, everyone: np.ndarray, typed_by: np.ndarray, fitting: Fitting
) -> ArrayEncoder:
    cells, known = dataset.train
    cells = cells if fitting.is_strict else cells._replace(table=cells.table.lenient())
    (table, names, category_columns, label), examples = cells, Examples(cells, known)
    typing = table.take(typed_by)
    schema = Schema.fit(table.take(rows), names, category_columns, typing)
    encoder = ArrayEncoder((schema.width,), (), schema)
    if label is None:
        has_classes = task_of(known).has_classes
    else:
        is_category = label in map(table.find, category_columns)
        task = fitting.task or (
            "classification" if is_category else labels.guess_task(typing, label)
        )
        has_classes = task == "classification"
        encoder = dataclasses.replace(encoder, convention=typing.convention(label))
        if not (is_category and has_classes):
            typing.labels(label)  # Refuses a typo among numbers.
        if not has_classes:
            labels.values(typing, label)
    if not has_classes:
        encoder = dataclasses.replace(encoder, classes=None)
        found = encoder._labels(examples.take(rows))
        mean, scale = _moments(found[~np.isnan(found)])
        if label is not None and fitting.is_built_in:
            count = min(len(rows), _ROWS_SAMPLED, max(2, _VALUES_SAMPLED // schema.width))
            sample = table.take(rows[np.linspace(0, len(rows) - 1, count, dtype=int)])
            if divisor := scaling.shrinkage(schema.encode(sample)):
                encoder = dataclasses.replace(encoder, shift=(0.0,), divisor=divisor)
        return dataclasses.replace(encoder, mean=mean, scale=scale)
    classes = np.unique(encoder._labels(examples.take(everyone))).tolist()
    if all(one.removeprefix("-").isdecimal() for one in classes):
        classes.sort(key=int)
    return dataclasses.replace(encoder, classes=tuple(classes))


def _moments(found: np.ndarray) -> tuple[float, float]:
    """The mean, and the spread or else 1. Exact sums do not depend on the order of the rows."""
    values = found.astype(np.float64)
    mean = math.fsum(values.tolist()) / len(values)
    return mean, math.sqrt(math.fsum(((values - mean) ** 2).tolist()) / len(values)) or 1.0
