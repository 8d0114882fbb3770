"""A data set as it was read: examples, whose they are, and side tables. Nothing is fitted yet."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.tables.table import READING


class Columns(NamedTuple):
    """What the columns of a table mean. Each field is the flag of the same name."""

    label_column: str | None = None
    client_column: str | None = None
    item_column: str | None = None
    user_columns: tuple[str, ...] | None = None
    ignore_columns: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()
    task: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    item_columns: tuple[str, ...] | None = None


class Rows:
    """Some rows of an array, which are read and converted only when they are indexed.

    Args:
        array: `[rows, ...]`, which may be mapped from a file.
        rows: `[n]` positions in the array.
        convert_fn: Applied to each block that is read.
    """

    def __init__(
        self, array: Any, rows: np.ndarray, convert_fn: Callable[[Any], np.ndarray] = np.asarray
    ) -> None:
        self._array = array
        self._rows = rows
        self._convert_fn = convert_fn
        empty = self[:0]
        self.shape = (len(rows), *empty.shape[1:])
        self.dtype = empty.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self._convert_fn(self._array[self._rows[index]])


class Examples(NamedTuple):
    """Inputs, and labels, each `[n, ...]`.

    The inputs are an array, a dictionary of arrays, or an object with a method `take_rows`.

    Examples:
        >>> Examples(np.eye(3), np.array([4, 5, 6])).take(np.array([2, 0])).labels.tolist()
        [6, 4]
    """

    inputs: Any
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """Picks some examples.

        Args:
            rows: Positions, a mask or a slice.
        """
        if isinstance(self.inputs, dict):
            return Examples({k: v[rows] for k, v in self.inputs.items()}, self.labels[rows])
        take_fn = getattr(self.inputs, "take_rows", self.inputs.__getitem__)
        return Examples(take_fn(rows), self.labels[rows])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a reader returns. This class holds arrays, and each other kind of data subclasses it.

    Attributes:
        kind: The name of the `kinds.Encoder` that is fitted to this data.
        train: Labels that are floats mean regression, and others mean classes.
        owners: Each client's rows of `train`, if the data has its own ids.
        test: Held-out examples that belong to no client.
        validation: The server's examples.
        settled: Options that were not given, as the data has decided them. A run stores these,
            so that erasing rows cannot change them.
        reading: The number of the rules that it is read, split and encoded by.
        held_out_owners: For `test` and `validation`, each client's rows, if the data says so.

    Examples:
        >>> dataset = Dataset(Examples(np.array([[1.0], [2.0], [1.0]]), np.zeros(3, int)))
        >>> (dataset.row_hashes == dataset.row_hashes[0]).tolist()
        [True, False, True]
    """

    kind: ClassVar[str] = "arrays"
    train: Examples
    owners: Mapping[str, np.ndarray] | None = None
    test: Examples | None = None
    validation: Examples | None = None
    settled: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reading: int = READING
    held_out_owners: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        """`[n]` 64-bit hashes of what each training row holds, wherever it stands in the file.

        A run recognises its clients' rows by these hashes, so they are part of the run format.
        """
        return hashing.mix(hash_values(self.train.labels) + _hash_rows(self.train.inputs))

    @property
    def draw_hashes(self) -> np.ndarray:
        """`[n]` hashes that key random choices of rows. Different rows may share a hash."""
        return self.row_hashes

    def with_held_out(self, use: str, other: "Dataset") -> "Dataset":
        """Gives the data with a test or validation set that was read from files of its own.

        Args:
            use: `test` or `validation`.
            other: Those files, read as though they were for training.
        """
        owners = {**self.held_out_owners, use: other.owners or {}}
        return dataclasses.replace(self, held_out_owners=owners, **{use: other.train})  # type: ignore[arg-type]

    def class_names(self, examples: Examples) -> np.ndarray:
        """Gives `[n]` labels as a request names them.

        Args:
            examples: Some of the data's examples, as they were read.
        """
        return examples.labels.astype(str)


class Encoding(Protocol):
    """The part of a `kinds.Encoder` that sampling and scoring use, which needs no JAX."""

    has_rate_loss: ClassVar[bool]
    classes: tuple[Any, ...] | None

    def encode(self, examples: Examples, dataset: Any = None) -> Examples: ...


def group_rows(codes: np.ndarray, ids: list[str]) -> dict[str, np.ndarray]:
    """Gives the rows of each id that has any, in file order.

    Args:
        codes: `[n]`, each row's position in `ids`.
        ids: The clients' ids.
    """
    ends = np.cumsum(np.bincount(codes, minlength=len(ids)))
    groups = np.split(np.argsort(codes, kind="stable"), ends[:-1])
    return {name: rows for name, rows in zip(ids, groups, strict=True) if len(rows)}


def hash_values(values: np.ndarray) -> np.ndarray:
    """Gives a 64-bit hash of each value.

    Args:
        values: `[n]` numbers or texts.
    """
    if values.dtype.kind in "iuf":
        return hashing.mix(values.astype(np.float64).view(np.uint64))
    texts, codes = np.unique(values, return_inverse=True)
    return np.array([hashing.hash_of(text) for text in texts], np.uint64)[codes]


def _hash_rows(inputs: np.ndarray) -> np.ndarray:
    """A random linear hash of each row's float32 bits, taken in blocks that stay in cache."""
    width = inputs[0].size
    factors = hashing.random_words(width, "row", inputs.shape[1:]) | np.uint64(1)
    step = max(1, 2**16 // width)
    blocks = (
        np.ascontiguousarray(inputs[at : at + step], np.float32).reshape(-1, width).view(np.uint32)
        for at in range(0, len(inputs), step)
    )
    return np.concatenate([bits.astype(np.uint64) @ factors for bits in blocks])
