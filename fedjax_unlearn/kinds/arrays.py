"""Arrays and images: rows of numbers of one shape, each with a class or a value."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data import sources
from fedjax_unlearn.data.dataset import Dataset, Examples, Rows
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.federated import Model
from fedjax_unlearn.kinds import exporting, pixels
from fedjax_unlearn.kinds.encoder import Encoder, Fitting, ModelOptions, Served
from fedjax_unlearn.models import ModelSpec, registry
from fedjax_unlearn.models.refitting import Affine
from fedjax_unlearn.tables import TextTable
from fedjax_unlearn.tables import labels as checks
from fedjax_unlearn.tables.table import FIRST_READING, SECOND_READING

log = logging.getLogger(__name__)

UNSEEN_CLASS = -1
"""The label of an example whose class the model has no output for."""

# Inputs with a root mean square up to this train well as they are.
_LARGE_INPUTS = 16
_LARGE_LABELS = 8
_SMALL_LABELS = 1 / 64
# A row this many times the median one is damaged, and must not shrink the others to nothing.
_WILD = 1e6
_BLOCK_VALUES = 2**20
_CONVOLUTIONAL = ("cnn", "resnet18")
# So many images show the scale of the pixels: of all clients, and of one.
_IMAGES_SAMPLED = 1024
_IMAGES_COMPARED = 64
# Floats that are no more than this many whole numbers may be meant as classes.
_FEW_VALUES = 100


@dataclasses.dataclass(frozen=True)
class ArrayEncoder(Encoder):
    """Scales arrays, and numbers the classes in sorted order.

    Attributes:
        input_shape: The shape of one example.
        dtype: The type of the model's inputs.
        shift: Inputs become `(x - shift) / divisor`, unless these are empty.
        divisor: One number, or one for each feature.
        pixel_range: The usual range that training's pixels lie in, if they are images. It only
            checks later inputs, so encoders that differ in it alone are equal.
        channels_first: Whether the first axis of an example is moved to the end for the model.
    """

    kind: ClassVar[str] = "arrays"
    input_shape: tuple[int, ...]
    classes: tuple[int | str, ...] | None
    mean: float = 0.0
    scale: float = 1.0
    dtype: str = "float32"
    shift: tuple[float, ...] = ()
    divisor: tuple[float, ...] = ()
    pixel_range: str = dataclasses.field(default="", compare=False)
    channels_first: bool = False

    @classmethod
    def read(cls, source: sources.Source) -> Dataset | None:
        # This kind is asked last. It passes on a named data set, which knows its own kind.
        given = [flag for flag, value in source.columns._asdict().items() if value]
        if given:
            raise InputError(f"--{given[0]} is for a table, and {source} is none. Leave it out.")
        return source.content

    @classmethod
    def fit(cls, dataset: Dataset, rows: np.ndarray, fitting: Fitting) -> "ArrayEncoder":
        inputs, labels = dataset.train
        classes = None
        if task_of(labels).has_classes:
            classes = in_class_order(labels[rows_with_classes(rows, fitting)])
        some = inputs[rows[:: -(-len(rows) // _IMAGES_SAMPLED)]]
        encoder = cls(inputs.shape[1:], classes, pixel_range=pixels.range_of(some))
        if dataset.reading == FIRST_READING:
            return encoder
        if dataset.reading > SECOND_READING:
            if fitting.is_strict and classes:
                remedy = "If it is a class of its own, give it another name or number."
                checks.require_classes(classes, "The data", remedy)
            if fitting.options.model in _CONVOLUTIONAL:
                is_first = pixels.has_channels_first(encoder.input_shape)
                encoder = dataclasses.replace(encoder, channels_first=is_first)
        if not isinstance(fitting.options.model, str):  # A user's model gets arrays as they are.
            fits = inputs.dtype.kind in "iu" and np.abs(inputs[rows], dtype=float).max() < 2**31
            return dataclasses.replace(encoder, dtype="int32") if fits else encoder
        shift, divisor = _fit_scaling(Rows(inputs, rows))
        encoder = dataclasses.replace(encoder, shift=shift, divisor=divisor)
        if classes is None:
            mean, spread = moments(labels[rows])
            # Labels far from the size of a fresh network's outputs would train badly.
            if math.hypot(mean, spread) > _LARGE_LABELS or spread < _SMALL_LABELS:
                return dataclasses.replace(encoder, mean=mean, scale=spread)
        return encoder

    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        inputs = self._inputs(examples.inputs)
        labels = self._labels(examples)
        if self.classes is None:
            return Examples(
                inputs, np.where(np.isnan(labels), self.mean, labels).astype(np.float32)
            )
        index = {label: at for at, label in enumerate(self.classes)}
        names, codes = np.unique(labels, return_inverse=True)
        outputs = np.array([index.get(label, UNSEEN_CLASS) for label in names.tolist()], np.int32)
        return Examples(inputs, outputs[codes])

    def require_fit(self, dataset: Dataset, rows: np.ndarray, remedy: str = "") -> None:
        if not len(rows):
            return
        labels = self._checked_labels(dataset, rows)
        new = () if self.classes is None else np.setdiff1d(labels, self.classes)
        if len(new):
            cause = f"The rows bring classes that the model has no output for: {name_some(new)}."
            raise InputError(f"{cause} {remedy}".strip())

    def to_json(self) -> dict[str, Any]:
        return {"schema": None, "convention": ""} | super().to_json()

    def network(self, options: ModelOptions) -> Model:
        shape = self.input_shape
        shape = (*shape[1:], shape[0]) if self.channels_first else shape
        spec = ModelSpec(shape, self.num_outputs, self.task)
        return registry.build_model(options.model, spec, options.hidden, self.dtype)

    def example_size(self, dataset: Dataset) -> int:
        return math.prod(self.input_shape)

    def describe(self, population: Population, clients: Sequence[str]) -> list[str]:
        if self.divisor:
            scaling = "divided by 255" if self.divisor == (255,) else "standardised"
            log.info(f"The inputs are large, and are {scaling}.")
        if self.channels_first:
            log.info(f"Images of shape {self.input_shape} are read with their channels first.")
        dataset = population.dataset
        self.review(dataset, population.rows_of(clients, "all"))
        for use in ("test", "validation"):
            examples = getattr(dataset, use)
            if examples:
                some = examples.inputs[:_IMAGES_COMPARED]
                pixels.require_range(self.pixel_range, some, f"The {use} set")
        distinct = np.unique(dataset.train.labels)
        if self.classes is None and len(distinct) <= _FEW_VALUES and not (distinct % 1).any():
            return [
                f"The labels are {len(distinct)} whole numbers stored as floats, so the task is "
                "regression. If they are classes, save them as integers."
            ]
        return self._about_classes(dataset)

    def review(self, dataset: Dataset, rows: np.ndarray) -> list[str]:
        is_new = np.zeros(len(dataset.train.labels), bool)
        is_new[rows] = True
        for name, own in (dataset.owners or {}).items() if self.pixel_range else ():
            some = dataset.train.inputs[own[is_new[own]][:_IMAGES_COMPARED]]
            pixels.require_range(self.pixel_range, some, f"Client '{name}'")
        return []

    def changes_from(self, before: Self) -> list[str]:
        if before.task != self.task:
            return [f"the task is {self.task}, and no longer {before.task}"]
        gone = [label for label in before.classes or () if label not in (self.classes or ())]
        return [f"the model has no output for class {name_some(gone)}"] if gone else []

    def input_map(self, before: Self, raw: Examples) -> Affine | None:
        if (before.shift, before.divisor) == (self.shift, self.divisor):
            return None
        divisor = np.array(before.divisor or [1.0])
        ones = np.ones(math.prod(before.input_shape))
        matrix = sparse.diags_array(ones * np.array(self.divisor or [1.0]) / divisor, format="csr")
        moved = np.array(self.shift or [0.0]) - np.array(before.shift or [0.0])
        return Affine(matrix, ones * moved / divisor)

    def encode_inputs(self, inputs: Any, reading: int) -> np.ndarray:
        inputs = sources.read_inputs(inputs, reading)
        encoded = self._given_inputs(inputs)
        if len(encoded) == 0 or not np.isfinite(encoded).all():
            raise InputError("The inputs must be at least one row of finite numbers.")
        return encoded

    def export(self, served: Served, folder: Path) -> None:
        def scaled(inputs: jax.Array) -> jax.Array:
            inputs = jnp.moveaxis(inputs, 0, -1) if self.channels_first else inputs
            if not self.divisor:
                return inputs
            # As a constant, it would become a product with its reciprocal, which rounds otherwise.
            divisor = jax.lax.optimization_barrier(jnp.array(self.divisor, jnp.float32))
            return (inputs - np.array(self.shift, np.float32)) / divisor

        about = {"classes": self.classes, "encoder": self.to_json()}
        example = jax.ShapeDtypeStruct(self.input_shape, self.dtype)
        exporting.write(folder, served, scaled, example, about)

    @classmethod
    def predict_exported(
        cls, about: Mapping[str, Any], call_fn: Callable[[Any], np.ndarray], inputs: Any
    ) -> np.ndarray:
        # The exported program does the scaling, and moves the channels.
        stored = cls.from_json(about["encoder"])
        unscaled = dataclasses.replace(stored, shift=(), divisor=(), channels_first=False)
        return call_fn(unscaled.encode_inputs(inputs, about["reading"]))

    def _given_inputs(self, inputs: Any) -> np.ndarray:
        """Encodes inputs from a user, who may give nested lists."""
        if not isinstance(inputs, TextTable | Mapping):
            # float32 would round a large integer.
            dtype = np.float64 if self.dtype == "int32" else np.float32
            inputs = np.atleast_1d(np.asarray(inputs, dtype))
            inputs = pixels.shaped_like(inputs, self.input_shape)
            if inputs.shape[1:] == self.input_shape:
                pixels.require_range(self.pixel_range, inputs, "The input")
        return self._inputs(inputs)

    def _about_classes(self, dataset: Dataset) -> list[str]:
        """Warnings on a class that may be none, and on test labels that the model lacks."""
        found = checks.doubts(self.classes or ())
        if self.classes and dataset.test:
            names = dataset.class_names(dataset.test)
            unseen = names[~np.isin(names, np.array(self.classes).astype(str))]
            if len(unseen):
                found.append(
                    f"{len(unseen):,} of {len(names):,} test rows have a label that training "
                    f"lacks, and count as wrong: {name_some(np.unique(unseen), 3)}."
                )
        return found

    def _inputs(self, inputs: Any) -> Any:
        """`[n, *input_shape]` of the `dtype`. Lazy `Rows` stay lazy."""
        if not isinstance(inputs, np.ndarray | Rows):
            raise InputError("This model was trained on arrays. Give it an .npy or .npz file.")
        if inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"Rows of x have shape {inputs.shape[1:]}, and the model was trained on "
                f"{self.input_shape}."
            )
        if isinstance(inputs, Rows):
            is_ready = inputs.dtype == self.dtype and not self.divisor and not self.channels_first
            return inputs if is_ready else Rows(inputs, np.arange(len(inputs)), self._convert)
        return self._convert(inputs)

    def _convert(self, inputs: np.ndarray) -> np.ndarray:
        converted = inputs.astype(self.dtype, copy=False)
        if self.dtype == "int32" and not np.array_equal(converted, inputs):
            raise InputError(
                "This model was trained on whole numbers of 32 bits, and x has others."
            )
        converted = np.moveaxis(converted, 1, -1) if self.channels_first else converted
        if not self.divisor:
            return converted
        return (converted - np.array(self.shift, np.float32)) / np.array(self.divisor, np.float32)

    def _labels(self, examples: Examples) -> np.ndarray:
        return examples.labels

    def _checked_labels(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        """The labels of some rows, once their inputs are known to fit."""
        self._inputs(dataset.train.take(rows[:1]).inputs)
        return dataset.train.labels[rows]


def rows_with_classes(rows: np.ndarray, fitting: Fitting) -> np.ndarray:
    """Gives the rows for whose classes a model needs outputs, which cannot be added later.

    Args:
        rows: `[n]` positions among the data's training examples.
        fitting: What the encoder is for.
    """
    if fitting.later_rows is None:
        return rows
    return np.flatnonzero(np.bincount(np.concatenate([rows, fitting.later_rows])))


def in_class_order(labels: np.ndarray) -> tuple[Any, ...]:
    """Gives the distinct labels in sorted order, in which text that is all numbers counts as such.

    Args:
        labels: `[n]` integers or texts.
    """
    classes = np.unique(labels).tolist()
    if all(str(one).removeprefix("-").isdecimal() for one in classes):
        classes.sort(key=int)
    return tuple(classes)


def moments(labels: np.ndarray) -> tuple[float, float]:
    """Gives the mean, and the spread or else 1, by exact sums that ignore the rows' order.

    Args:
        labels: `[n]` values.
    """
    values = labels.astype(np.float64)
    mean = math.fsum(values.tolist()) / len(values)
    return mean, math.sqrt(math.fsum(((values - mean) ** 2).tolist()) / len(values)) or 1.0


def _fit_scaling(inputs: Rows) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The shift and divisor of `(x - shift) / divisor`: none, one, or one for each feature.

    Bytes are divided by 255. Other large images are standardised as a whole, and flat rows feature
    by feature, since those may be in any units.
    """
    flat = (block.reshape(len(block), -1) for block in _blocks(inputs))
    extremes = np.concatenate([np.stack([x.min(1), x.max(1)], 1) for x in flat], dtype=np.float64)
    peaks = np.abs(extremes).max(1)
    if peaks.max() <= _LARGE_INPUTS:
        return (), ()
    is_sound = peaks <= _WILD * np.quantile(peaks[peaks > 0], 0.5, method="lower")
    inputs = Rows(inputs, np.flatnonzero(is_sound))
    low = extremes[is_sound].min()
    high = extremes[is_sound].max()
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
    count = len(inputs) if is_flat else math.prod(inputs.shape)
    mean /= count
    variance = sum(((block - mean) ** 2).sum(axis) for block in _blocks(inputs)) / count
    if np.max(mean**2 + variance) <= _LARGE_INPUTS**2:
        return (), ()
    spread = np.where(variance > 1e-12 * mean**2, np.sqrt(variance), np.maximum(np.abs(mean), 1))
    return tuple(np.ravel(mean).tolist()), tuple(np.ravel(spread).tolist())


def _blocks(inputs: Rows) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_VALUES // math.prod(inputs.shape[1:]))
    return (inputs[at : at + step] for at in range(0, len(inputs), step))
