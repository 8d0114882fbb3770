"""A data set as it was read: examples, whose they are, and side tables. Nothing is fitted yet."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import identity
from fedjax_unlearn.tables import TextTable
from fedjax_unlearn.tables.table import FIRST_READING, READING


class Cells(NamedTuple):
    """The inputs of a table: its feature columns, and those that are categories in any case.

    With a `label`, an encoder reads the labels from that column, for the task it was fitted to.
    """

    table: TextTable
    names: tuple[str, ...] = ()
    category_columns: tuple[str, ...] = ()
    label: str | None = None


class Rows:
    """Some rows of an array, which are read, and converted, only when they are indexed."""

    def __init__(
        self, array: Any, rows: np.ndarray, convert_fn: Callable[[Any], np.ndarray] = np.asarray
    ) -> None:
        self._array, self._rows, self._convert_fn = array, rows, convert_fn
        self.shape, self.dtype = (len(rows), *array.shape[1:]), self[:0].dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self._convert_fn(self._array[self._rows[index]])


class Examples(NamedTuple):
    """Inputs, as an array, a dictionary of arrays or `Cells`, and labels. Each is `[n, ...]`."""

    inputs: Any
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """The examples at these positions."""
        if isinstance(self.inputs, Cells):
            return Examples(
                self.inputs._replace(table=self.inputs.table.take(rows)), self.labels[rows]
            )
        if isinstance(self.inputs, dict):
            return Examples({k: v[rows] for k, v in self.inputs.items()}, self.labels[rows])
        return Examples(self.inputs[rows], self.labels[rows])


class Item(NamedTuple):
    """What is known of an item apart from its ratings."""

    title: str = ""
    genres: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """The side tables of a ratings data set, whose inputs are positions in `users` and `items`.

    Attributes:
        users: For each user's id, its categorical features by name.
        items: For each item's id, its title and genres.
    """

    users: Mapping[str, Mapping[str, str]]
    items: Mapping[str, Item]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a reader returns.

    Attributes:
        train: Labels that are floats mean regression, and others mean classes.
        owners: Each client's rows of `train`, if the data has its own ids.
        test: Held-out examples that belong to no client.
        validation: The server's examples.
        catalogue: The side tables, for ratings.
        settled: Options that were not given, as the data has decided them. A run stores these,
            so that erasing rows cannot change them.
        reading: The number of the rules that it is read, split and encoded by.
        held_out_owners: For `test` and `validation`, each client's rows, if the data says so.
    """

    train: Examples
    owners: Mapping[str, np.ndarray] | None = None
    test: Examples | None = None
    validation: Examples | None = None
    catalogue: Catalogue | None = None
    settled: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reading: int = READING
    held_out_owners: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def is_text(self) -> bool:
        """Whether each example is a `prompt` and a `text`."""
        return isinstance(self.train.inputs, dict) and self.catalogue is None

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        """`[n]` 64-bit hashes of what each training row holds, wherever it stands in the file."""
        inputs, labels = self.train
        if isinstance(inputs, Cells) and self.reading > FIRST_READING:
            return _sum_of_columns(inputs, identity.of_column)
        if self.is_text:
            pairs = zip(inputs["prompt"], inputs["text"], strict=True)
            return np.array([hashing.hash_of(*pair) for pair in pairs], np.uint64)
        hashes = identity.of_values(labels)
        if isinstance(inputs, Cells):
            return _sum_of_columns(inputs, identity.of_column_as_first_read, hashes)
        if self.catalogue is None:
            return hashing.mix(hashes + identity.of_rows(inputs))
        for field, table in (("user", self.catalogue.users), ("item", self.catalogue.items)):
            entries = np.array([hashing.hash_of(*entry) for entry in table.items()], np.uint64)
            hashes = hashing.mix(hashes + entries[inputs[field]])
        return hashes

    @functools.cached_property
    def draw_hashes(self) -> np.ndarray:
        """`[n]` hashes that key random choices of rows, however a table spells their cells."""
        if isinstance(inputs := self.train.inputs, Cells) and self.reading > FIRST_READING:
            return _sum_of_columns(inputs, identity.of_column_loosely)
        return self.row_hashes


def group_rows(codes: np.ndarray, ids: list[str]) -> dict[str, np.ndarray]:
    """For each id that has rows, those rows in file order. `codes` are positions in `ids`."""
    ends = np.cumsum(np.bincount(codes, minlength=len(ids)))
    groups = np.split(np.argsort(codes, kind="stable"), ends[:-1])
    return {name: rows for name, rows in zip(ids, groups, strict=True) if len(rows)}


def _sum_of_columns(
    cells: Cells, hash_fn: Callable[[TextTable, str], np.ndarray], start: Any = 0
) -> np.ndarray:
    names = filter(None, (*cells.names, cells.label))
    return hashing.mix(sum((hash_fn(cells.table, name) for name in names), start))
